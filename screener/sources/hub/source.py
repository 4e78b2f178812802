"""Repos on the Hub, as a Source."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from itertools import compress
from urllib.parse import unquote

from screener.core.errors import GoneError, NotFoundError
from screener.core.location import Location
from screener.core.text import did_you_mean
from screener.sources.conventions import checkpoints_in
from screener.sources.discovery import Scan, in_run_order, is_wanted, names_in
from screener.sources.files import Folder
from screener.sources.hub.api import head_of
from screener.sources.hub.names import parse_url
from screener.sources.hub.orgs import Commit


def find(target: str, whole_run: bool) -> list[Location]:
    """The model at this place in a repo or, if there is none, all those below it."""
    commit, inside = _pinned(target)
    above, _, name = inside.rpartition("/")
    if (holder := commit.root.find(above)) and name in holder.files:
        return [commit.locate(holder, above, name)]
    if (folder := commit.root.find(inside)) is None:
        hint = did_you_mean(name, [*holder.folders, *holder.files]) if holder else ""
        raise NotFoundError(f"{commit.root.name} has no {inside}.{hint or ' Check the name.'}")
    found = [] if None in checkpoints_in(folder, name) else in_run_order(commit.sightings(inside))
    return [each.location for each in found] or [commit.locate(folder, inside, None)]


def scanner(target: str, include: Sequence[str], exclude: Sequence[str]) -> Callable[[], Scan]:
    def scan() -> Scan:
        commit, inside = _pinned(target)
        found = in_run_order(commit.sightings(inside))
        paths = (f"{s.location.subfolder[len(inside) :]}/{s.location.file or ''}" for s in found)
        wanted = (is_wanted(names_in(path), include, exclude) for path in paths)
        return Scan(list(compress(found, wanted)))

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


def _pinned(target: str) -> tuple[Commit, str]:
    if (parts := parse_url(target)) is None:
        raise NotFoundError(f"{target} is no place on the Hub. Write hf://org/name.")
    ref = unquote(parts["ref"]) if parts["ref"] else None
    head = head_of(parts["repo"], ref)
    return Commit(head.id, ref, head.commit), (parts["inside"] or "").strip("/")
