"""Puts Hub files on disk for the probe."""

from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager

from screener.core.resources import Resources
from screener.sources.files import File


@contextmanager
def keep_local(
    files: Iterable[File], resources: Resources, again: Collection[File] = ()
) -> Iterator[None]:
    """While held, each file has a ``path`` and reads from disk. Costs nothing for local files.

    Downloads are deleted afterwards, except those wanted ``again``. These stay until ``discard``,
    or until another download needs their room or finds them a day unused.

    Raises UnsupportedError if the files alone are past the cap, and SourceUnavailableError if
    there is no room just now.
    """
    remote = [file for file in dict.fromkeys(files) if file.path is None]
    if not remote:
        yield
        return
    from screener.sources.hub.download_cache import downloaded  # Slow to import.

    with downloaded(remote, resources, again):
        yield


def discard(files: Collection[File], resources: Resources) -> None:
    """Delete these files' downloads, unless they are in use."""
    if files:
        from screener.sources.hub.download_cache import remove

        remove(files, resources)
