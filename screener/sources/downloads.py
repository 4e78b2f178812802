"""Downloads shared between processes: resumed, verified, capped, and deleted after use.

Each file has a folder, in which a shared lock on ``held`` marks it as in use. The kernel drops
the locks of a killed process, so what that leaves behind can be resumed or cleared away.
``kept`` marks a file that is wanted again, which only outlasts its use while there is room.
"""

import fcntl
import hashlib
import logging
import os
import shutil
import time
from collections.abc import Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from screener.core.errors import SourceUnavailableError, UnsupportedError
from screener.core.resources import Resources
from screener.sources.files import File

WINDOW = 64 << 20  # Fetched in parallel and then appended, so a file's length is its progress.
_RESUMABLE_FOR = 24 * 3600.0  # Longer than any backoff between tries.
_RETRY_AFTER = 60.0  # About as long as a probe holds its files.
_SUFFIX = ".screener-download"  # Nothing else in the folder is ever touched.

log = logging.getLogger(__name__)


@contextmanager
def keep_local(
    files: Iterable[File], resources: Resources, again: Collection[File] = ()
) -> Iterator[None]:
    """While held, each file has a ``path`` and reads from disk. Costs nothing for local files.

    Those wanted ``again`` stay until ``discard``. Raises UnsupportedError if the files alone are
    past the cap, and SourceUnavailableError if there is no room just now.
    """
    paths = {file: _verified_copy(file) for file in dict.fromkeys(files) if file.path is None}
    if not paths:
        yield
        return
    root = _root(resources)
    entries = {file: root / _entry_name(file) for file, path in paths.items() if path is None}
    spent: list[Path] = []
    holds = ExitStack()
    try:
        try:
            _reserve(root, set(entries.values()), resources.download_cap_bytes, holds)
            paths |= {file: _download(file, entry) for file, entry in entries.items()}
            for file in entries.keys() & again:
                (entries[file] / "kept").touch()
        except OSError as error:
            raise SourceUnavailableError(
                f"Cannot download into {root}: {error.strerror}. "
                "Free space, or set XDG_CACHE_HOME or download_dir in screener.yaml."
            ) from error
        spent = list(entries.values())
        for file, path in paths.items():
            file.path = path
        yield
    finally:
        for file in paths:
            file.path = None
        holds.close()
        _remove_idle(root, (entry for entry in spent if not (entry / "kept").exists()))


def discard(files: Collection[File], resources: Resources) -> None:
    """Delete these files' downloads, unless they are in use."""
    if files:
        root = _root(resources)
        _remove_idle(root, (root / _entry_name(file) for file in files))


def _root(resources: Resources) -> Path:
    if resources.download_dir:
        return resources.download_dir.absolute()
    caches = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return (caches / "screener" / "downloads").absolute()


def _remove_idle(root: Path, entries: Iterable[Path]) -> None:
    with suppress(OSError), _locked(root / ".lock", fcntl.LOCK_EX):
        for entry in entries:
            _remove_if_idle(entry)


def _entry_name(file: File) -> str:
    return f"{file.size}-{hashlib.sha256(file.stamp.encode()).hexdigest()[:32]}{_SUFFIX}"


def _reserved(entries: set[Path]) -> int:
    return sum(int(entry.name.partition("-")[0]) for entry in entries)


def _reserve(root: Path, wanted: set[Path], cap: int, holds: ExitStack) -> None:
    if not wanted:
        return
    if _reserved(wanted) > cap:
        raise UnsupportedError(
            f"The weights are {_reserved(wanted):,} bytes, past the download cap of {cap:,}. "
            "Download the model and screen its folder, or raise download_cap in screener.yaml."
        )
    root.mkdir(parents=True, exist_ok=True, mode=0o700)  # The weights may be private.
    with _locked(root / ".lock", fcntl.LOCK_EX):
        present = set(root.glob(f"[0-9]*{_SUFFIX}")) | wanted
        for entry in sorted(present - wanted, key=lambda each: each.stat().st_mtime):
            stale = time.time() - entry.stat().st_mtime > _RESUMABLE_FOR
            if (stale or not _fits(root, present, cap)) and _remove_if_idle(entry):
                present.remove(entry)
        if not _fits(root, present, cap):
            raise SourceUnavailableError(
                f"{root} has no room for {_reserved(wanted):,} more bytes. "
                "Wait for other downloads, free disk space, or raise the download cap.",
                _RETRY_AFTER,
            )
        for entry in wanted:
            entry.mkdir(exist_ok=True)
            os.utime(entry)  # Its age counts from its last use.
            holds.enter_context(_locked(entry / "held", fcntl.LOCK_SH))


def _fits(root: Path, entries: set[Path], cap: int) -> bool:
    written = sum(path.stat().st_size for entry in entries for path in entry.glob("content"))
    return _reserved(entries) <= min(cap, written + shutil.disk_usage(root).free)


def _remove_if_idle(entry: Path) -> bool:
    try:
        with _locked(entry / "held", fcntl.LOCK_EX | fcntl.LOCK_NB):
            pass
    except BlockingIOError:
        return False
    except FileNotFoundError:
        pass
    shutil.rmtree(entry, ignore_errors=True)
    return True


def _download(file: File, entry: Path) -> Path:
    path = entry / "content"
    with _locked(entry / "writing", fcntl.LOCK_EX), path.open("a+b") as content:
        content.seek(0)
        digest = hashlib.file_digest(content, "sha256")
        if (missing := file.size - content.tell()) > WINDOW:
            log.info("Downloading %s (%.1f GB)", file.name, missing / 1e9)
        for start in range(content.tell(), file.size, WINDOW):
            window = file.read(start, min(start + WINDOW, file.size))
            content.write(window)
            digest.update(window)
        if file.sha256 not in (None, digest.hexdigest()):
            content.truncate(0)
            raise SourceUnavailableError(
                f"The download of {file.name} does not match its SHA-256. Try again."
            )
    return path


def _verified_copy(file: File) -> Path | None:
    """A copy that is only read. Its hash is checked here, as huggingface_hub checks none."""
    if copy := file.copy_elsewhere():
        with suppress(OSError), copy.open("rb") as content:
            if hashlib.file_digest(content, "sha256").hexdigest() == file.sha256:
                return copy
    return None


@contextmanager
def _locked(path: Path, mode: int) -> Iterator[None]:
    with path.open("a+b") as lock:
        fcntl.flock(lock, mode)
        yield
