"""Bytes written for each checkpoint that is stored: python -m benchmarks.writes [RESULTS...]

Linux only. The store starts with that many results of a model with 300 tensors.
"""

import os
import subprocess
import sys
from collections.abc import Callable
from contextlib import chdir
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.harness import SCREENER, print_table
from benchmarks.rules import Watched
from tests.support.daemons import write_checkpoint, write_config

SAVES = 62  # Row groups are merged at every 31st write, so that cost is counted in full.


def written(pid: int | str) -> int:
    """Through every call to write: the file, its log, its journal, and also pipes."""
    return int(Path(f"/proc/{pid}/io").read_text().partition("wchar: ")[2].split()[0])


def by_the_daemon(store: Path, steps: range) -> int:
    for step in steps:
        write_checkpoint("runs/a", step)
    command = [SCREENER, "watch", "--once", "--db", store]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL, stdout=subprocess.DEVNULL) as daemon:
        os.waitid(os.P_PID, daemon.pid, os.WEXITED | os.WNOWAIT)
        total = written(daemon.pid)
    if daemon.returncode:
        raise subprocess.CalledProcessError(daemon.returncode, command)
    return total


def by_this_process(work: Callable[[], object]) -> int:
    before = written("self")
    work()
    return written("self") - before


def row(results: int) -> list[str]:
    with TemporaryDirectory() as scratch, chdir(scratch):
        watched = Watched(results, scratch)
        store = watched.database.path
        size = store.stat().st_size
        large = [by_this_process(watched.next_seconds) for _ in range(SAVES)]
        write_config()
        once = partial(by_the_daemon, store)
        once(range(1, 2))  # It makes the hour's backup.
        small = once(range(2, 2 + SAVES))
    kilobytes = (small / SAVES, sum(large) / SAVES, max(large))
    return [f"{results:,}", f"{size / 1e6:.0f} MB", *(f"{n / 1e3:,.0f} kB" for n in kilobytes)]


if __name__ == "__main__":
    for variable in [name for name in os.environ if name.startswith(("SLACK_", "SCREENER_"))]:
        del os.environ[variable]
    print_table(
        ["Results", "File", "The daemon, tiny model", "Storing 300 tensors", "Its largest"],
        map(row, map(int, sys.argv[1:] or [100, 10_000])),
    )
