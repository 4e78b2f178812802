"""Buckets, as a Source."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress

from screener.core.errors import GoneError, NotFoundError, UnreadableError
from screener.core.location import Location
from screener.core.text import did_you_mean
from screener.sources.buckets.objects import BucketFolder
from screener.sources.buckets.scanning import BucketScanner, locate
from screener.sources.buckets.urls import split_url
from screener.sources.conventions import checkpoints_in
from screener.sources.discovery import Scan
from screener.sources.files import Folder


def find(target: str, whole_run: bool) -> list[Location]:
    folder = BucketFolder(*split_url(target))
    if not folder.names:
        above = BucketFolder(folder.bucket, folder.path.parent)
        hint = ""
        with suppress(UnreadableError):
            if folder.leaf in above.files:
                return [locate(above, folder.leaf)]
            hint = did_you_mean(folder.leaf, above.names)
        raise NotFoundError(f"There is nothing at {folder.name}.{hint or ' Check the path.'}")
    if not whole_run and None in checkpoints_in(folder):
        return [locate(folder, None)]
    scan = BucketScanner(target).scan()
    # What could not be searched is kept, so that it is reported as unreadable and not passed over.
    unsearched = [locate(BucketFolder(*split_url(name)), None) for name in scan.skipped]
    return scan.locations + unsearched or [locate(folder, None)]


def scanner(target: str, include: Sequence[str], exclude: Sequence[str]) -> Callable[..., Scan]:
    return BucketScanner(target, include, exclude).scan


def open_folder(location: Location) -> AbstractContextManager[Folder]:
    folder = BucketFolder(*split_url(location.root))
    if not (location.file in folder.files if location.file else folder.names):
        raise GoneError(f"{location.name} was deleted after it was found.")
    return nullcontext(folder)
