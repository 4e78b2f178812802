"""Temporary folders that do not pile up, even when their owner is killed."""

import fcntl
import os
import shutil
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_PREFIX = "screener-probe-"
_GRACE_SECONDS = 60  # A folder is made a moment before it is locked.


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """An empty folder under TMPDIR. Those that dead processes left there are removed first."""
    for folder in Path(tempfile.gettempdir()).glob(f"{_PREFIX}*"):
        with suppress(OSError), _locked(folder):
            if time.time() - folder.stat().st_mtime > _GRACE_SECONDS:
                shutil.rmtree(folder)
    with tempfile.TemporaryDirectory(prefix=_PREFIX) as name, _locked(Path(name), wait=True):
        yield Path(name)


@contextmanager
def _locked(folder: Path, wait: bool = False) -> Iterator[None]:
    """The kernel drops the lock when its holder dies."""
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        yield
    finally:
        os.close(descriptor)
