"""Opens a location's folder, on disk or on the Hub."""

import os
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from screener.core.errors import GoneError
from screener.core.location import Location
from screener.sources.files import File, Folder
from screener.sources.identity import files_of
from screener.sources.local.disk import LocalFile, LocalFolder


@contextmanager
def open_folder(location: Location) -> Iterator[Folder]:
    """A local checkpoint's files are opened at once, so that rotation cannot take them mid-read."""
    folder = _list(location)
    if location.file is not None and location.file not in folder.files:
        raise GoneError(f"{location.name} was deleted after it was found.")
    with ExitStack() as handles:
        for file in files_of(folder, location.file):
            if isinstance(file, LocalFile):
                handles.callback(file.release)
                file.hold()
        yield folder


def verify_unchanged(files: Iterable[File]) -> None:
    """Raise GoneError or ChangedError unless what was read is still what is there."""
    for file in files:
        file.verify_unchanged()


def _list(location: Location) -> Folder:
    if location.source == "hub":
        from screener.sources.hub.repo_files import hub_folder  # Slow to import.

        return hub_folder(location)
    name = os.path.dirname(location.name) if location.file else location.name  # noqa: PTH120
    return LocalFolder(Path(location.root), name or ".")
