"""Measures in a child process.

A checkpoint that crashes a library or exhausts memory then ends the child and not the daemon, the
daemon stays small, only the measuring is niced, and stopping never has to wait for it.
"""

import multiprocessing
import os
import signal
import threading
from contextlib import suppress
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Any

from screener.core.errors import ScreenerError
from screener.core.location import Location
from screener.core.resources import Resources
from screener.daemon import logs
from screener.measure.cluster import WorkerDiedError
from screener.measure.measurement import Measurement
from screener.measure.measurer import Measurer
from screener.measure.recipe import Recipe


class IsolatedMeasurer:
    """One checkpoint at a time. ``close`` may come from any thread, and ends the work at once."""

    def __init__(self, resources: Resources, nice: int, log_format: str, *, warm: bool) -> None:
        """With ``warm``, the probe's worker is started ahead of each checkpoint."""
        self._settings = (resources, nice, log_format, warm)
        self._child: tuple[BaseProcess, Connection[Any, Any]] | None = None
        self._warm = warm
        self._starting = threading.Lock()
        self._closed = False

    def warm_up(self) -> None:
        if self._warm:
            with suppress(EOFError, OSError):  # It is tried again when there is work.
                self._started()

    @property
    def slots(self) -> int:
        """Starts the child if need be, so that no checkpoint is claimed before it can be read."""
        try:
            self._started()
        except (EOFError, OSError):
            return 0
        return 1

    def measure(
        self, location: Location, recipe: Recipe, base: Location | None = None
    ) -> Measurement:
        process = None
        try:
            process, pipe = self._started()
            pipe.send((location, recipe, base))
            reply: Measurement | ScreenerError = pipe.recv()
        except (EOFError, OSError) as error:
            raise WorkerDiedError(
                f"The process that measured {location.name} {_fate(process)}. "
                "Check the machine's memory, and try `screener check` on it."
            ) from error
        if isinstance(reply, ScreenerError):
            raise reply
        return reply

    def close(self) -> None:
        self._closed = True
        if self._child:
            self._child[0].kill()
            self._child[0].join(1)

    def _started(self) -> tuple[BaseProcess, "Connection[Any, Any]"]:
        with self._starting:
            if self._child is None or not self._child[0].is_alive():
                if self._closed:
                    raise EOFError
                # A fork would inherit the database's locks.
                context = multiprocessing.get_context("spawn")
                ours, theirs = context.Pipe()
                process = context.Process(target=_serve, args=(theirs, *self._settings))
                process.daemon = True
                with theirs:
                    process.start()
                self._child = (process, ours)
                if self._closed:
                    process.kill()
                ours.recv()
            return self._child


def _fate(process: BaseProcess | None) -> str:
    if process is None:
        return "could not start"
    process.join(1)
    code = process.exitcode or 0
    return f"was ended by signal {-code}" if code < 0 else f"exited with code {code}"


def _serve(
    pipe: "Connection[Any, Any]", resources: Resources, nice: int, log_format: str, warm: bool
) -> None:
    # Ctrl-C and service managers signal the whole group. The daemon decides when this one ends.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: None)
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    os.nice(nice)
    logs.configure(log_format)
    with Measurer(resources) as measurer, suppress(EOFError, ConnectionError):
        pipe.send("ready")
        while True:
            if warm:
                measurer.warm_up()
            request = pipe.recv()
            try:
                pipe.send(measurer.measure(*request))
            except ScreenerError as error:
                pipe.send(error)


def _exit_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(0)
