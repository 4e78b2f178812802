"""A worker process as its parent sees it."""

import os
import signal
import subprocess
import sys
import tempfile
import time
import weakref
from contextlib import suppress
from typing import Any

from screener.core.errors import ProbeFailedError
from screener.core.resources import Resources

_POLL_SECONDS = 0.1
_LOG_TAIL_BYTES = 2000
_ENVIRONMENT = {
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "USE_HUB_KERNELS": "0",
    "TOKENIZERS_PARALLELISM": "false",
    "NVIDIA_TF32_OVERRIDE": "0",
}


class WorkerProcess:
    """Started through subprocess, because a daemonic process such as Dask's may not fork."""

    def __init__(self, module: str, resources: Resources, gpus: str | None) -> None:
        from multiprocessing import Pipe  # Like psutil, kept off the start of shallower depths.

        self._resources = resources
        self.gpus = gpus
        self._connection, theirs = Pipe()
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._log.close)
        # -P keeps the working directory, which may be a checkpoint with .py files, off the path.
        command = [sys.executable, "-P", "-m", module]
        with theirs:
            self._process = subprocess.Popen(
                [*command, str(theirs.fileno()), str(os.getpid())],
                stdin=subprocess.DEVNULL,
                stdout=self._log,
                stderr=self._log,
                pass_fds=[theirs.fileno()],
                env=_environment(resources.threads, gpus),
                start_new_session=True,  # Ctrl-C is the parent's to handle.
            )

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def ask(self, request: object) -> Any:
        deadline = time.monotonic() + self._resources.probe_timeout
        self._log.seek(0)
        self._log.truncate()
        try:
            self._connection.send(request)
            while not self._connection.poll(_POLL_SECONDS):
                self._enforce(self._resources, deadline)
            return self._connection.recv()
        except (EOFError, OSError) as error:
            raise ProbeFailedError(self._cause_of_death()) from error

    def stop(self) -> None:
        self._process.kill()
        self._process.wait()

    def _enforce(self, resources: Resources, deadline: float) -> None:
        if time.monotonic() > deadline:
            raise ProbeFailedError(
                f"The probe took over {resources.probe_timeout:g} s. "
                "Allow it more time or threads, or use --depth weights."
            )
        if resources.memory_bytes and self._private_bytes() > resources.memory_bytes:
            raise ProbeFailedError(
                f"The probe ran out of memory at its cap of {resources.memory_bytes / 1e9:.1f} GB. "
                "Raise the cap, or use --depth weights."
            )

    def _private_bytes(self) -> int:
        """Pages mapped from files are left out: the kernel takes those back as it needs."""
        import psutil

        with suppress(psutil.Error):
            memory = psutil.Process(self._process.pid).memory_info()
            return int(memory.rss - getattr(memory, "shared", 0))
        return 0

    def _cause_of_death(self) -> str:
        code = self._process.wait()
        if code == -signal.SIGKILL:
            return "The probe was killed, as happens when memory runs out. Set a memory cap."
        self._log.seek(max(0, self._log.seek(0, os.SEEK_END) - _LOG_TAIL_BYTES))
        last_words = self._log.read().decode(errors="replace").strip().rpartition("\n")[2]
        how = signal.strsignal(-code) if code < 0 else f"exit code {code}"
        return f"The probe crashed ({how}). {last_words}"


def _environment(threads: int | None, gpus: str | None) -> dict[str, str]:
    # By default idle threads spin, which beside a training job nearly doubles a probe's time.
    environment = {"OMP_WAIT_POLICY": "PASSIVE"} | dict(os.environ) | _ENVIRONMENT
    environment.pop("HF_TOKEN", None)
    if gpus is not None:
        environment["CUDA_VISIBLE_DEVICES"] = gpus
    if threads:
        for pool in ("OMP", "MKL", "OPENBLAS", "RAYON"):
            environment[f"{pool}_NUM_THREADS"] = str(threads)
    return environment
