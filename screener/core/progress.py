"""Progress of long work, on stderr."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from screener.core.text import printable

_SECONDS_BETWEEN_LINES = 10


@contextmanager
def progress(task: str, total: int | None = None) -> Iterator[Callable[[int], None]]:
    """Yield a function that takes how many more items are done.

    A terminal gets a bar; a log gets a line now and then.
    """
    if not sys.stderr.isatty():
        yield _ProgressLines(printable(task), total).advance
        return

    from rich.console import Console
    from rich.markup import escape
    from rich.progress import MofNCompleteColumn, Progress

    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    console = Console(stderr=True)
    with Progress(*columns, console=console, transient=True, redirect_stdout=False) as bar:
        handle = bar.add_task(escape(printable(task)), total=total)
        yield lambda count: bar.advance(handle, count)


class _ProgressLines:
    def __init__(self, task: str, total: int | None) -> None:
        self._task = task
        self._of_total = "" if total is None else f" of {total:,}"
        self._done = 0
        self._last_line = time.monotonic()

    def advance(self, count: int) -> None:
        self._done += count
        if time.monotonic() - self._last_line >= _SECONDS_BETWEEN_LINES:
            self._last_line = time.monotonic()
            print(f"{self._task}: {self._done:,}{self._of_total}", file=sys.stderr)
