"""Runs the forward pass in a worker process, so that its crash fails one checkpoint only."""

import logging
import os
import signal
import tempfile
import threading
import time
import weakref
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from screener.checkpoints.checkpoint import Checkpoint
from screener.core.errors import ProbeFailedError, ScreenerError, TransientError
from screener.core.resources import Resources
from screener.measure.probe.contents import Contents, contents_of
from screener.measure.probe.conversion import Conversion, convert
from screener.measure.probe.eligibility import why_not
from screener.measure.probe.gpus import check_device, visible_gpus
from screener.measure.probe.reference import ReferenceText
from screener.measure.readings import Readings
from screener.measure.worker import Worker, WorkerDiedError
from screener.sources.folders import verify_unchanged

__all__ = ["Prober", "why_not"]

_LOG_TAIL_BYTES = 2000
_DEFAULTS = {
    # Idle threads would spin, which beside a training job nearly doubles a probe's time.
    "OMP_WAIT_POLICY": "PASSIVE",
    # glibc would hand each large block back to the kernel, and fault it in again a layer later.
    "GLIBC_TUNABLES": ":".join(
        f"glibc.malloc.{setting}"
        for setting in ("mmap_max=0", f"trim_threshold={1 << 30}", "arena_max=1", "hugetlb=1")
    ),
}
_SETTINGS = {
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "USE_HUB_KERNELS": "0",
    "TOKENIZERS_PARALLELISM": "false",
    "NVIDIA_TF32_OVERRIDE": "0",
}

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Job:
    contents: Contents
    reference: dict[str, ReferenceText]
    tokens: int | None
    tokenizer_family: str
    resources: Resources
    generates: bool = False
    """In place of measuring."""


@dataclass(frozen=True)
class Divergence:
    kl: float
    top1_agreement: float
    share: float
    """Of the text, which the two models split into the same tokens."""


@dataclass(frozen=True)
class Pair:
    readings: Sequence[Readings]
    divergence: Divergence | str
    """Or why there is none."""


@dataclass(frozen=True)
class Reply:
    outcome: Readings | Pair | ScreenerError
    used_gpu: bool


class Prober:
    """Probes one checkpoint at a time. The calling process never imports torch."""

    def __init__(self, resources: Resources) -> None:
        check_device(resources.device)
        self._resources = resources
        self._worker: _ProbeWorker | None = None
        self._warnings: set[str] = set()
        self._closed = threading.Event()
        self._turn = threading.Lock()

    def run(
        self,
        checkpoint: Checkpoint,
        reference: Mapping[str, ReferenceText],
        tokens: int | None = None,
    ) -> Readings:
        """``tokens`` is the budget of text. Without one, it follows from the model's size."""
        readings: Readings = self._run([checkpoint], reference, tokens)
        return readings

    def generate(self, checkpoint: Checkpoint) -> Readings:
        readings: Readings = self._run([checkpoint], {}, None, generates=True)
        return readings

    def run_pair(
        self, both: Sequence[Checkpoint], reference: Mapping[str, ReferenceText], tokens: int | None
    ) -> Pair:
        """Also compares the two models' predictions."""
        pair: Pair = self._run(both, reference, tokens)
        return pair

    def _run(
        self,
        each: Sequence[Checkpoint],
        reference: Mapping[str, ReferenceText],
        tokens: int | None,
        generates: bool = False,
    ) -> Any:
        conversions, jobs = list(map(convert, each)), []
        for checkpoint, conversion in zip(each, conversions, strict=True):
            family = checkpoint.vocabulary.family if checkpoint.vocabulary else ""
            contents = contents_of(checkpoint, conversion)
            jobs.append(Job(contents, dict(reference), tokens, family, self._resources, generates))
        try:
            with self._turn:
                outcome = self._ask(jobs, conversions, " and ".join(c.folder.name for c in each))
        except ProbeFailedError as error:
            if self._closed.is_set():  # It says nothing of the checkpoint, so must not be stored.
                raise TransientError("The probe was stopped before it had finished.") from error
            raise
        except OSError as error:
            raise ProbeFailedError(
                f"The probe could not start: {error}. Check that TMPDIR is writable."
            ) from error
        for adapter in (checkpoint.weights.adapter for checkpoint in each):
            verify_unchanged(adapter.base.files if adapter and adapter.base else ())
        if isinstance(outcome, ScreenerError):
            raise outcome
        return outcome

    def warm_up(self) -> None:
        """Have the worker import torch now, in the background. That touches no GPU."""
        with self._turn, suppress(OSError):  # The next run will say why it cannot start.
            if not (self._worker and self._worker.alive):
                self._ready_worker()

    def close(self) -> None:
        """End the worker. Safe from another thread, whose ``run`` then raises TransientError."""
        self._closed.set()
        if worker := self._worker:
            worker.stop()

    def _ready_worker(self) -> "_ProbeWorker":
        gpus = visible_gpus(self._resources.device)
        if self._worker and not (self._worker.alive and self._worker.gpus == gpus):
            self._worker.stop()
            self._worker = None
        self._worker = self._worker or _ProbeWorker(self._resources, gpus)
        return self._worker

    def _ask(self, jobs: list[Job], conversions: list[Conversion], name: str) -> object:
        worker, reusable = self._ready_worker(), False
        deadline = time.monotonic() + self._resources.probe_timeout
        try:
            if self._closed.is_set():  # close() may have come too early to see this worker.
                worker.stop()
            heard = worker.tell(jobs, deadline)
            while not isinstance(heard, Reply):
                match heard:
                    case ("read", int(model), str(weight), int(start), int(stop)):
                        threads = self._resources.thread_count
                        values = conversions[model].read(weight, start, stop, threads)
                        heard = worker.tell(values, deadline)
                    case ("log", int(level), str(message)):
                        self._log(level, message, name)
                        heard = worker.tell(None, deadline)
            # Only a process's exit frees its CUDA context, and a failure may have left it unsound.
            reusable = not heard.used_gpu and not isinstance(heard.outcome, ProbeFailedError)
            return heard.outcome
        finally:
            if not reusable:
                worker.stop()

    def _log(self, level: int, message: str, name: str) -> None:
        if level < logging.WARNING:
            log.info("%s: %s", name, message)
        elif message not in self._warnings:
            self._warnings.add(message)
            log.warning("%s", message)


class _ProbeWorker(Worker):
    def __init__(self, resources: Resources, gpus: str | None) -> None:
        self._resources, self.gpus = resources, gpus
        self._output = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._output.close)
        environment = _DEFAULTS | dict(os.environ) | _SETTINGS
        environment.pop("HF_TOKEN", None)
        if gpus is not None:
            environment["CUDA_VISIBLE_DEVICES"] = gpus
        # torchrun and Dask set these to 1 for their own processes.
        for pool in ("OMP", "MKL", "OPENBLAS", "RAYON"):
            environment[f"{pool}_NUM_THREADS"] = str(resources.thread_count)
        super().__init__("screener.measure.probe.worker", environment, self._output)

    def tell(self, message: object, deadline: float) -> object:
        """The worker's next word."""
        try:
            return self.ask(message, lambda: self._enforce(self._resources, deadline))
        except WorkerDiedError as fate:
            if self.process.returncode == -signal.SIGKILL:
                cause = "was killed, as happens when memory runs out. Set a memory cap."
            else:
                self._output.seek(max(0, self._output.seek(0, os.SEEK_END) - _LOG_TAIL_BYTES))
                last_line = self._output.read().decode(errors="replace").strip().rpartition("\n")
                cause = f"crashed: it {fate}. {last_line[2]}"
            raise ProbeFailedError(f"The probe {cause}") from fate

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
