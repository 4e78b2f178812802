"""Opens a location's folder, wherever it is."""

from collections.abc import Iterable
from contextlib import AbstractContextManager

from screener.core.location import Location
from screener.sources.files import File, Folder
from screener.sources.table import source_named


def open_folder(location: Location) -> AbstractContextManager[Folder]:
    return source_named(location.source).open_folder(location)


def verify_unchanged(files: Iterable[File]) -> None:
    """Raise GoneError or ChangedError unless what was read is still what is there."""
    for file in files:
        file.verify_unchanged()
