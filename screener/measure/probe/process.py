"""The probe's worker as its parent sees it: its environment, its limits and why it died."""

import os
import signal
import tempfile
import time
import weakref
from contextlib import suppress
from typing import Any

from screener.core.errors import ProbeFailedError
from screener.core.resources import Resources
from screener.measure.worker import Worker, WorkerDiedError

_LOG_TAIL_BYTES = 2000
_ENVIRONMENT = {
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "USE_HUB_KERNELS": "0",
    "TOKENIZERS_PARALLELISM": "false",
    "NVIDIA_TF32_OVERRIDE": "0",
}


class ProbeProcess(Worker):
    def __init__(self, resources: Resources, gpus: str | None) -> None:
        self._resources, self.gpus = resources, gpus
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._log.close)
        environment = _environment(resources.threads, gpus)
        super().__init__("screener.measure.probe.worker", environment, self._log)

    def run(self, job: object) -> Any:
        deadline = time.monotonic() + self._resources.probe_timeout
        self._log.seek(0)
        self._log.truncate()
        try:
            return self.ask(job, lambda: self._enforce(self._resources, deadline))
        except WorkerDiedError as error:
            raise ProbeFailedError(self._cause_of_death(error)) from error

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
        import psutil  # Kept off the start of shallower depths.

        with suppress(psutil.Error):
            memory = psutil.Process(self.process.pid).memory_info()
            return int(memory.rss - getattr(memory, "shared", 0))
        return 0

    def _cause_of_death(self, fate: WorkerDiedError) -> str:
        if self.process.returncode == -signal.SIGKILL:
            return "The probe was killed, as happens when memory runs out. Set a memory cap."
        self._log.seek(max(0, self._log.seek(0, os.SEEK_END) - _LOG_TAIL_BYTES))
        last_words = self._log.read().decode(errors="replace").strip().rpartition("\n")[2]
        return f"The probe crashed: it {fate}. {last_words}"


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
