"""Repos on the Hub, as a Source."""

import posixpath
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from huggingface_hub import constants, try_to_load_from_cache

from screener.core.errors import GoneError, NotFoundError
from screener.core.location import Location
from screener.core.text import did_you_mean
from screener.sources.conventions import checkpoints_in
from screener.sources.discovery import Scan
from screener.sources.files import Folder
from screener.sources.hub.api import head_of
from screener.sources.hub.names import parse_url
from screener.sources.hub.orgs import Commit, CommitScanner
from screener.sources.local.directories import locate
from screener.sources.local.disk import LocalFolder


def find(target: str, whole_run: bool) -> list[Location]:
    """The model at this place in a repo or, if there is none, all those below it."""
    if constants.HF_HUB_OFFLINE and (cached := _in_cache(target)):
        return [cached]
    commit, inside = _pinned(target)
    above, _, name = inside.rpartition("/")
    if (holder := commit.root.find(above)) and name in holder.files:
        return [commit.locate(holder, name)]
    if (folder := commit.root.find(inside)) is None:
        hint = did_you_mean(name, [*holder.folders, *holder.files]) if holder else ""
        raise NotFoundError(f"{commit.root.name} has no {inside}.{hint or ' Check the name.'}")
    found = [] if None in checkpoints_in(folder) else CommitScanner(commit, folder).scan().locations
    return found or [commit.locate(folder, None)]


def scanner(target: str, include: Sequence[str], exclude: Sequence[str]) -> Callable[..., Scan]:
    def scan(**how: Any) -> Scan:
        commit, inside = _pinned(target)
        folder = commit.root.find(inside)
        return CommitScanner(commit, folder, include, exclude).scan(**how) if folder else Scan(())

    return scan


def open_folder(location: Location) -> AbstractContextManager[Folder]:
    gone = f"{location.name} was deleted or made private after it was found."
    try:
        commit = location.commit or head_of(location.root, location.ref).commit
        folder = Commit(location.root, location.ref, commit).root.find(location.subfolder)
    except NotFoundError as error:
        raise GoneError(f"{gone} {error}") from error
    if folder is None:
        raise GoneError(gone)
    return nullcontext(folder)


def _in_cache(target: str) -> Location | None:
    """The copy that transformers would load on a node with no network."""
    repo, ref, inside = _parts(target)
    config = try_to_load_from_cache(repo, posixpath.join(inside, "config.json"), revision=ref)
    if not isinstance(config, str):
        return None
    folder = LocalFolder(Path(config).parent, target.removeprefix("hf://"))
    return locate(folder, None) if None in checkpoints_in(folder) else None


def _pinned(target: str) -> tuple[Commit, str]:
    repo, ref, inside = _parts(target)
    head = head_of(repo, ref)
    return Commit(head.id, ref, head.commit), inside


def _parts(target: str) -> tuple[str, str | None, str]:
    if (parts := parse_url(target)) is None:
        raise NotFoundError(f"{target} is no place on the Hub. Write hf://org/name.")
    ref = unquote(parts["ref"]) if parts["ref"] else None
    return parts["repo"], ref, (parts["inside"] or "").strip("/")
