"""Turns what a user typed into the checkpoints that it names."""

import os
import re
import stat
from pathlib import Path

from screener.core.errors import NotFoundError, SourceUnavailableError, UnsupportedError, UsageError
from screener.core.location import Location
from screener.core.text import did_you_mean, name_some
from screener.sources.conventions import checkpoints_in
from screener.sources.local.directories import discover, local_folder, locate
from screener.sources.local.disk import explain

NO_BASE = "none"
"""Given as a base, it turns the comparison off. Write ``./none`` for a folder of that name."""

_NAME = r"\w[\w.-]{0,95}"
_REPO = re.compile(rf"(?P<repo>{_NAME}(?:/{_NAME})?)(?:@(?P<ref>[^:]+))?(?::(?P<inside>.*))?", re.A)
_HUB_SCHEME = "hf://"
_HUB_ONLY = re.compile(_HUB_SCHEME + _REPO.pattern, re.A)
_HUB_PAGE = re.compile(
    rf"https://(?:huggingface|hf)\.co/(?P<repo>{_NAME}/{_NAME})"
    r"(?:/(?:tree|blob|resolve)/(?P<ref>[^/]+)(?:/(?P<inside>[^?]*))?)?/?(?:\?.*)?",
    re.A,
)
_PATH_LIKE = re.compile(
    r"[^@:]*(\.(safetensors|bin|pth?|ckpt)|(^|/)(checkpoint[-_]|global_step)\d+)", re.A
)


def resolve(target: str) -> Location:
    """One checkpoint: a folder, a weights file, or ``org/name[@revision][:subfolder]``."""
    found = _find(target, whole_run=False)
    if len(found) > 1:
        raise UsageError(
            f"{target} holds {len(found):,} checkpoints, and one is needed here. "
            f"Name one of {name_some((each.name for each in found), 3)}."
        )
    return found[0]


def expand(target: str) -> list[Location]:
    """As ``resolve``, but a run folder gives all its checkpoints, oldest first."""
    return _find(target, whole_run=True)


def hub_only(target: str) -> str | None:
    """A spelling of it that is never looked for on this machine. None if it is only a path."""
    if _HUB_PAGE.fullmatch(target) or _HUB_ONLY.fullmatch(target):
        return target
    is_repo = _REPO.fullmatch(target) and not _PATH_LIKE.fullmatch(target)
    return _HUB_SCHEME + target if is_repo else None


def _find(target: str, whole_run: bool) -> list[Location]:
    if not target.strip() or "\0" in target:
        raise UsageError("A target is empty. Give a folder, a weights file or a Hub repo.")
    if url := _HUB_PAGE.fullmatch(target) or _HUB_ONLY.fullmatch(target):
        return _on_hub(url)
    path = local_folder(target).path
    try:
        mode = path.stat().st_mode
    except PermissionError as error:
        raise explain(error, target) from error
    except OSError:
        return _elsewhere(target, path)
    if stat.S_ISDIR(mode):
        return _in_folder(target, whole_run)
    if not stat.S_ISREG(mode):
        raise UnsupportedError(f"{target} is a pipe or a device. Give a folder or a weights file.")
    return [locate(local_folder(Path(target).parent), path.name)]


def _in_folder(target: str, whole_run: bool) -> list[Location]:
    folder = local_folder(target)
    if not whole_run and None in checkpoints_in(folder, folder.path.name):
        return [locate(folder, None)]
    scan = discover(target)
    # What could not be searched is kept, so that it is reported as unreadable and not passed over.
    unsearched = [locate(local_folder(name), None) for name in scan.skipped]
    # With nothing recognised, the format readers can best say what the folder lacks.
    return [each.location for each in scan.sightings] + unsearched or [locate(folder, None)]


def _elsewhere(target: str, path: Path) -> list[Location]:
    if "://" in target:
        raise UnsupportedError(
            f"{target} is a URL. Give a Hub repo as org/name, or mount the storage as a folder."
        )
    if path.is_symlink():
        raise NotFoundError(f"{target} is a link that leads nowhere. Point it at a checkpoint.")
    missing = f"There is no file or folder {target}"
    repo = _REPO.fullmatch(target)
    if repo is None or _PATH_LIKE.fullmatch(target):
        raise NotFoundError(f"{missing}.{_nearest(target) or ' Check the path.'}")
    try:
        return _on_hub(repo)
    except NotFoundError as error:
        if repo["ref"] or repo["inside"]:
            raise
        if hint := _nearest(target):
            raise NotFoundError(f"{missing}, nor a Hub repo of that name.{hint}") from error
        raise NotFoundError(f"{missing}. {error}") from error
    except SourceUnavailableError as error:
        # A cluster's nodes often have no network, and there every mistyped path ends up here.
        if error.retry_after or repo["ref"] or repo["inside"]:
            raise
        raise SourceUnavailableError(f"{missing}.{_nearest(target)} {error}") from error


def _on_hub(parts: re.Match[str]) -> list[Location]:
    from screener.sources.hub.orgs import checkpoints_named  # Slow to import.

    return checkpoints_named(parts["repo"], parts["ref"], (parts["inside"] or "").strip("/"))


def _nearest(target: str) -> str:
    """Suggests a correction for the first part of the path that does not exist."""
    wrong = Path(os.path.expanduser(target))  # noqa: PTH111
    try:
        while not wrong.parent.exists() and wrong.parent != wrong:
            wrong = wrong.parent
        return did_you_mean(wrong.name, (each.name for each in wrong.parent.iterdir()))
    except OSError:
        return ""
