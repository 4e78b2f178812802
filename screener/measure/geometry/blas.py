"""Keeps BLAS to one thread a call, so that screener can share out the work itself.

BLAS's own threads spin while they wait for each other. Beside a busy training job, that made the
same products cost three times the CPU.
"""

import threading
from contextlib import ExitStack

from threadpoolctl import threadpool_limits


class _SingleThreadedBlas:
    """The limit is process-wide, so the first thread to enter sets it and the last one lifts it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._users = 0
        self._limit = ExitStack()

    def __enter__(self) -> None:
        with self._lock:
            if not self._users:
                self._limit.enter_context(threadpool_limits(1, user_api="blas"))
            self._users += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self._limit.close()


single_threaded_blas = _SingleThreadedBlas()
