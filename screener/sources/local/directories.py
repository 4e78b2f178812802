"""Finds the checkpoints under a folder, once or again and again."""

import os
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path, PurePosixPath

from screener.core.errors import GoneError, NotFoundError, ScreenerError
from screener.core.location import Location
from screener.sources.conventions import (
    checkpoints_in,
    folders_to_search,
    has_every_shard,
    is_part,
    last_written,
    weights_of,
)
from screener.sources.discovery import (
    Scan,
    Sighting,
    in_run_order,
    is_wanted,
    names_in,
    recorded_step,
)
from screener.sources.files import File
from screener.sources.identity import companions_of, fingerprint, is_self_contained, own_files
from screener.sources.local.disk import LocalFolder, explain
from screener.sources.steps import is_save, parse_step, place

_DEEPEST = 12  # Lightning under a dated sweep folder, the deepest layout known, needs 8.
# A second write within one tick of a file system's clock (2 s at worst) leaves times unchanged.
_CLOCK_TICK_NS = 2 * 10**9


def local_folder(path: Path | str) -> LocalFolder:
    typed = os.path.normpath(os.path.expanduser(path))  # noqa: PTH111
    # Links stay unresolved: a Hub cache's files are links to blobs that have no useful names.
    return LocalFolder(Path(os.path.abspath(typed)), typed)  # noqa: PTH100


def is_training_output(path: Path | str) -> bool:
    """Whether a folder is a checkpoint, or holds the numbered saves of a run."""
    folder = local_folder(path)
    saves = (name for name in folder.folders if is_save(name) and parse_step(name)[1] is not None)
    return any(saves) or None in checkpoints_in(folder, folder.path.name)


def locate(folder: LocalFolder, file: str | None) -> Location:
    run, stage, step = place(PurePosixPath(folder.path), file)
    if step is None and file is None:
        step = recorded_step(folder)
    return Location(
        source="dir",
        root=str(folder.path),
        name=_as_typed(folder, str(folder.path / (file or ""))),
        run=_as_typed(folder, str(run)),
        run_key=str(run),
        file=file,
        stage=stage,
        step=step,
    )


def _as_typed(folder: LocalFolder, path: str) -> str:
    """Relative if the user's path was, unless that would leave only dots."""
    shown = os.path.normpath(f"{folder.name}/{os.path.relpath(path, folder.path)}")
    return shown if shown.strip("./") else path


@dataclass(frozen=True, slots=True)
class _Survey:
    """What one folder held, good for as long as the paths that it rests on stay the same."""

    sightings: tuple[Sighting, ...]
    subfolders: tuple[str, ...]
    links: frozenset[str]
    evidence: tuple[str, ...]
    signature: int | None


@dataclass
class _Pass:
    surveys: dict[str, _Survey] = field(default_factory=dict)
    skipped: dict[str, str] = field(default_factory=dict)
    followed: set[Path] = field(default_factory=set)


class DirectoryScanner:
    """Scans one folder repeatedly, listing only the subfolders in which something has changed."""

    def __init__(
        self, path: Path | str, include: Sequence[str] = (), exclude: Sequence[str] = ()
    ) -> None:
        self._top = local_folder(path)
        self._include = [pattern.rstrip("/") for pattern in include]
        self._exclude = [pattern.rstrip("/") for pattern in exclude]
        self._surveys: dict[str, _Survey] = {}

    def scan(self) -> Scan:
        top = LocalFolder(self._top.path, self._top.name)
        current = _Pass(followed={Path(os.path.realpath(top.path))})
        try:
            top.path.stat()
            self._visit(top, current, 0)
        except (FileNotFoundError, GoneError) as error:
            raise NotFoundError(
                f"There is no folder {top.name}. Check the path, and that its disk is mounted."
            ) from error
        except OSError as error:
            raise explain(error, top.name) from error
        self._surveys = current.surveys
        found = (each for survey in current.surveys.values() for each in survey.sightings)
        return Scan(in_run_order(found), current.skipped)

    def _visit(self, folder: LocalFolder, current: _Pass, depth: int) -> None:
        path = str(folder.path)
        survey = self._still_valid(path) or self._survey(folder)
        current.surveys[path] = survey
        for name in survey.subfolders:
            if name in survey.links and not _is_new_ground(folder.path / name, current.followed):
                continue
            inner = f"{path}/{name}"
            known = self._surveys.get(inner)
            if known and not known.subfolders and self._still_valid(inner):
                current.surveys[inner] = known  # The usual case, kept free of allocations.
            else:
                self._descend(folder.child(name), current, depth + 1)

    def _descend(self, folder: LocalFolder, current: _Pass, depth: int) -> None:
        if depth > _DEEPEST:
            current.skipped[folder.name] = f"It lies more than {_DEEPEST} folders down."
            return
        try:
            self._visit(folder, current, depth)
        except GoneError:
            pass
        except ScreenerError as error:
            current.skipped[folder.name] = str(error)

    def _still_valid(self, path: str) -> _Survey | None:
        known = self._surveys.get(path)
        if known is None or known.signature is None:
            return None
        return known if hash(_change_times(known.evidence)) == known.signature else None

    def _survey(self, folder: LocalFolder) -> _Survey:
        started = time.time_ns()
        held = checkpoints_in(folder, folder.path.name)
        evidence = {str(folder.path)}
        sightings = []
        for file in held:
            if is_wanted(self._names(folder.path / (file or "")), self._include, self._exclude):
                sighting, rests_on = _sight(folder, file)
                sightings.append(sighting)
                evidence.update(rests_on)
        subfolders = tuple(
            name
            for name in folders_to_search(folder, folder.path.name, None in held)
            if not self._exclude or is_wanted(self._names(folder.path / name), (), self._exclude)
        )
        links = frozenset(name for name in subfolders if (folder.path / name).is_symlink())
        times = _change_times(tuple(evidence))
        settled = times and max(times) < started - _CLOCK_TICK_NS
        signature = hash(times) if settled else None
        return _Survey(tuple(sightings), subfolders, links or _NO_LINKS, tuple(evidence), signature)

    def _names(self, path: Path) -> list[str]:
        if not self._include and not self._exclude:
            return []
        return names_in("/".join(path.relative_to(self._top.path).parts) or path.name)


_NO_LINKS: frozenset[str] = frozenset()


def _change_times(paths: tuple[str, ...]) -> tuple[int, ...]:
    """The kernel moves these at every write, rename and chmod, and no program can set them."""
    try:
        return tuple([os.stat(path).st_ctime_ns for path in paths])  # noqa: PTH116
    except OSError:
        return ()


def _is_new_ground(link: Path, followed: set[Path]) -> bool:
    """False for ``latest -> checkpoint-900`` and for loops, which lead to what is found anyway."""
    target = Path(os.path.realpath(link))
    if any(target.is_relative_to(seen) or seen.is_relative_to(target) for seen in followed):
        return False
    followed.add(target)
    return True


def _sight(folder: LocalFolder, file: str | None) -> tuple[Sighting, set[str]]:
    weights, companions = weights_of(folder, file), companions_of(folder)
    markers = [] if file else list(last_written(folder, folder.path.name))
    own = own_files(folder, companions)
    saved_at = max(_times([*weights.values(), *own]), default=datetime.now(UTC))
    # An older marker was left by an earlier save into the same folder.
    weights_at = max(_times(list(weights.values())), default=saved_at)
    marked = any(at >= weights_at for at in _times([each for each in markers if each.size]))
    sighting = Sighting(
        location=locate(folder, file),
        fingerprint=fingerprint(folder, file),
        modified_at=saved_at,
        complete=marked and has_every_shard(list(weights)),
        size_bytes=sum(each.size for each in weights.values()),
    )
    paths = [each.path for each in (*weights.values(), *companions, *markers) if each.path]
    return sighting, {*map(str, paths), *_folders_consulted(folder, own)}


def _times(files: list[File]) -> Iterator[datetime]:
    return (file.modified_at for file in files if file.modified_at)


def _folders_consulted(folder: LocalFolder, own: list[File]) -> Iterator[str]:
    """Those in which a new file would change the checkpoint: its parts, and what it inherits."""
    yield from (str(folder.path / name) for name in folder.folders if is_part(name))
    if not is_self_contained(own):
        for _, path in zip(
            folder.with_parents(), (folder.path, *folder.path.parents), strict=False
        ):
            yield str(path)
