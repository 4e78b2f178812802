"""Ties a worker process to its parent. Call it before the slow import of torch."""

import os
import signal
import sys
import threading
import time
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

_PARENT_POLL_SECONDS = 0.5


def attach() -> "Connection[Any, Any]":
    """The connection to the parent, with whose death this process will now end."""
    descriptor, parent = map(int, sys.argv[1:])
    # systemd and Slurm signal every process at once, which must not pass for a crash.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    threading.Thread(target=_exit_with, args=[parent], daemon=True).start()
    with suppress(OSError):  # When memory runs out, Linux is to kill this and not the trainer.
        Path("/proc/self/oom_score_adj").write_text("1000")
    return Connection(descriptor)


def _exit_with(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(_PARENT_POLL_SECONDS)
    os._exit(1)
