"""A child process for work that may crash, hang or exhaust memory. It ends with its parent."""

import gc
import importlib
import io
import os
import pickle
import selectors
import signal
import socket
import subprocess
import sys
import threading
import time
import weakref
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import IO, Any

from screener.core.collector import collector_paused
from screener.core.errors import TransientError

_WATCH_SECONDS = 0.1
_PARENT_POLL_SECONDS = 0.5
# Looks are counted, and not seconds, so that a pause of the whole job, as by Slurm, is no fault.
_LOOKS_PER_STATUS, _MOST_STOPPED = 10, 5


class WorkerDiedError(TransientError):
    """The process that was measuring a checkpoint ended, perhaps because of that checkpoint."""


class WorkerStoppedError(WorkerDiedError):
    """A signal such as SIGSTOP had halted the process, so it was ended."""


class Channel:
    """One end of the socket between a parent and its worker. They send messages in turn."""

    def __init__(self, end: socket.socket) -> None:
        self._end, self._stream = end, end.makefile("rwb")
        weakref.finalize(self, _close, self._stream, end)

    def send(self, message: object) -> None:
        pickle.dump(message, self._stream, protocol=5)  # Protocol 5 does not copy arrays.
        self._stream.flush()

    def receive(self, watch: Callable[[], None] | None = None) -> Any:
        """``watch`` is called all through the wait, and may raise to end it."""
        if watch:
            with selectors.DefaultSelector() as selector:
                selector.register(self._end, selectors.EVENT_READ)
                watch()
                while not selector.select(_WATCH_SECONDS):
                    watch()
        try:
            return pickle.load(self._stream)
        except pickle.UnpicklingError as error:  # The other side died while it was sending.
            raise EOFError from error


class Worker:
    """Runs a module's ``serve(parent: Channel)``.

    It is started through subprocess: a fork would inherit the database's locks, and a daemonic
    process such as Dask's may not use multiprocessing.
    """

    def __init__(
        self,
        module: str,
        environment: Mapping[str, str] | None = None,
        output: IO[bytes] | None = None,
        hidden: Sequence[str] = (),
    ) -> None:
        """The ``hidden`` packages cannot be imported in the child, even if they are installed."""
        ours, theirs = socket.socketpair()
        self._channel = Channel(ours)
        # -P keeps the working directory, which may be a checkpoint with .py files, off the path.
        command = [sys.executable, "-P", "-m", __name__, module]
        with theirs:
            self.process = subprocess.Popen(
                [*command, str(theirs.fileno()), str(os.getpid()), *hidden],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                pass_fds=[theirs.fileno()],
                env=environment,
                process_group=0,  # Ctrl-C is the parent's to handle.
            )

    @property
    def alive(self) -> bool:
        return self.process.poll() is None

    def ask(self, request: object, watch: Callable[[], None] | None = None) -> Any:
        """Raises WorkerDiedError, whose message completes "The process ..."."""
        # A thread sends it, since a stuck worker would block the send once the socket is full.
        threading.Thread(target=self._send, args=[request], daemon=True).start()
        looks, stopped = count(1), 0

        def look() -> None:
            nonlocal stopped
            if watch:
                watch()
            if next(looks) % _LOOKS_PER_STATUS == 0:
                stopped = stopped + 1 if self._is_stopped() else 0
            if stopped >= _MOST_STOPPED:
                self.stop()
                raise WorkerStoppedError("was halted by a signal, and is being replaced")

        try:
            return self._channel.receive(look)
        except (EOFError, OSError) as error:
            code = self.process.wait()
            fate = f"was ended by signal {-code}" if code < 0 else f"exited with code {code}"
            raise WorkerDiedError(fate) from error

    def _is_stopped(self) -> bool:
        import psutil  # Kept off the start of every worker.

        with suppress(psutil.Error):
            return psutil.Process(self.process.pid).status() == psutil.STATUS_STOPPED
        return False

    def _send(self, request: object) -> None:
        try:
            self._channel.send(request)
        except OSError:
            pass  # It has died, which its missing answer will show.
        except BaseException:
            self.stop()
            raise

    def stop(self) -> None:
        """Kill the process. This is safe from any thread."""
        self.process.kill()
        with suppress(subprocess.TimeoutExpired):  # A read from a dead mount outlasts any signal.
            self.process.wait(5)


def _close(stream: io.BufferedIOBase, end: socket.socket) -> None:
    with end, suppress(OSError):
        stream.close()


def _exit_with(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(_PARENT_POLL_SECONDS)
    os._exit(1)


def _main(module: str, descriptor: str, parent: str, *hidden: str) -> None:
    sys.modules.update(dict.fromkeys(hidden))  # type: ignore[arg-type]
    # systemd and Slurm signal every process at once, which must not pass for a crash.
    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    threading.Thread(target=_exit_with, args=[int(parent)], daemon=True).start()
    with suppress(OSError):  # When memory runs out, Linux is to kill this and not the trainer.
        Path("/proc/self/oom_score_adj").write_text("1000")
    with collector_paused():
        serve = importlib.import_module(module).serve
        gc.freeze()  # Or each collection would walk all of torch and transformers.
    with suppress(EOFError, ConnectionError):
        serve(Channel(socket.socket(fileno=int(descriptor))))


if __name__ == "__main__":
    _main(*sys.argv[1:])
