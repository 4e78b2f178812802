"""Runs the probe's tasks in a worker process, so that a crash fails one checkpoint only."""

import logging
import os
import signal
import tempfile
import threading
import time
import weakref
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

from screener.checkpoints.checkpoint import Checkpoint
from screener.checkpoints.opening import base_files
from screener.core.errors import ProbeFailedError, ScreenerError, TransientError
from screener.core.resources import Resources
from screener.measure.probe.contents import Contents, Fetch, prepare
from screener.measure.probe.gpus import check_device, is_ours_alone, visible_gpus
from screener.measure.worker import Worker, WorkerDiedError, WorkerStoppedError
from screener.sources.registry import verify_not_rewritten

_LOG_TAIL_BYTES = 2000
_LINGERS_FOR_A_SCAN = 12
_DEFAULTS = {
    # Idle threads would spin, which beside a training job nearly doubles a probe's time.
    "OMP_WAIT_POLICY": "PASSIVE",
    # Large blocks would fragment glibc's heap, which then grows with every layer. Mapped anew each
    # time, in huge pages, they cost little.
    "GLIBC_TUNABLES": "glibc.malloc.mmap_threshold=2097152:glibc.malloc.hugetlb=1",
}
_SETTINGS = {
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "USE_HUB_KERNELS": "0",
    "TOKENIZERS_PARALLELISM": "false",
    "NVIDIA_TF32_OVERRIDE": "0",
}
# transformers calls these whenever they are installed. They need weights in memory, and use TF32.
_KERNELS = ("causal_conv1d", "fla", "kernels", "mamba_ssm")
_SLOW_IMPORTS = ("scipy", "sklearn")  # It imports these too, for no language model's sake.

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class TaskRequest:
    task: str
    """A name in ``tasks/table.py``."""
    models: Sequence[Contents]
    options: Mapping[str, Any]
    resources: Resources


@dataclass(frozen=True)
class TaskReply:
    outcome: object
    """What the task returned, or the ScreenerError that it ended with."""
    used_gpu: bool


@dataclass(frozen=True)
class Divergence:
    """How far one model's predictions are from another's."""

    kl: float
    top1_agreement: float
    share: float
    """The share of the text that the two models split into the same tokens."""


class WorkerPool:
    """Starts the probe's workers, and ends them when a Prober has finished with them."""

    def __init__(self) -> None:
        self._spare: ProbeWorker | None = None
        self._keeping = False
        self._lock = threading.Lock()

    @contextmanager
    def keeping_spare(self) -> Iterator[None]:
        """In this block each Prober leaves its worker to the next, which saves importing torch."""
        self._keeping = True
        try:
            yield
        finally:
            self._keeping = False
            self._swap_spare(None)

    def take(self, threads: int, gpus: str | None) -> "ProbeWorker":
        with self._lock:
            if (spare := self._spare) and spare.suits(threads, gpus):
                self._spare = None
                return spare
        return ProbeWorker(threads, gpus)

    def give_back(self, worker: "ProbeWorker") -> None:
        if self._keeping and worker.alive and not worker.holds_gpu:
            self._swap_spare(worker)
        else:
            worker.stop()

    def _swap_spare(self, worker: "ProbeWorker | None") -> None:
        with self._lock:
            old, self._spare = self._spare, worker
        if old:
            old.stop()


WORKERS = WorkerPool()


class Prober:
    """Runs one task at a time. The calling process never imports torch.

    The worker keeps a task's models open for ``linger`` seconds, for any task that follows up on
    them. After that it frees them, and a worker that has used a GPU is ended to free that too. In a
    backlog, it keeps the GPU for as long as nobody else comes onto it.
    """

    def __init__(
        self, resources: Resources, pool: WorkerPool = WORKERS, linger: float = 10
    ) -> None:
        check_device(resources.device)
        self._resources, self._pool, self._linger = resources, pool, linger
        self._worker: ProbeWorker | None = None
        self._open: Sequence[Contents] = ()
        self._timer: threading.Timer | None = None
        self._stays_warm = False
        self._warnings: set[str] = set()
        self._closed = threading.Event()
        self._turn = threading.Lock()

    def run(self, task: str, *checkpoints: Checkpoint, **options: object) -> Any:
        """Call the named task with these checkpoints' models and these options."""
        threads = self._resources.thread_count
        models, fetches = zip(*(prepare(each, threads) for each in checkpoints), strict=True)
        request = TaskRequest(task, models, options, self._resources)
        try:
            with self._turn:
                name = " and ".join(each.folder.name for each in checkpoints)
                outcome = self._ask(request, fetches, name)
        except ProbeFailedError as error:
            if self._closed.is_set():  # It says nothing of the checkpoint, so must not be stored.
                raise TransientError("The probe was stopped before it had finished.") from error
            raise
        except OSError as error:
            raise ProbeFailedError(
                f"The probe could not start: {error}. Check that TMPDIR is writable."
            ) from error
        for checkpoint in checkpoints:
            verify_not_rewritten(base_files(checkpoint))
        if isinstance(outcome, ScreenerError):
            raise outcome
        return outcome

    def warm_up(self) -> None:
        """Have the worker import torch now, in the background. That touches no GPU."""
        with self._turn, suppress(OSError):  # The next run will say why it cannot start.
            self._stays_warm = True
            if not (self._worker and self._worker.alive):
                self._ready_worker(())

    def release(self, *, wait: bool = False) -> None:
        """Free the open models, and any GPU. A task that is running is waited for, or left be."""
        with self._idle(wait=wait) as worker:
            if worker and worker.holds_gpu:
                worker.stop()
                if self._stays_warm:
                    self._ready_worker(())

    def move_on(self) -> None:
        """Free the open models for another checkpoint. A GPU is kept while one is scanned."""
        follows_a_task = bool(self._open)
        with self._idle(wait=False) as worker:
            if not (worker and worker.holds_gpu):
                return
            if follows_a_task and is_ours_alone(self._resources.device, worker.gpus):
                self._release_after(_LINGERS_FOR_A_SCAN * self._linger)
                return
        self.release()

    @contextmanager
    def _idle(self, *, wait: bool) -> Iterator["ProbeWorker | None"]:
        """The worker, with no model open. None if there is none, or if it is at work."""
        if not self._turn.acquire(blocking=wait):
            yield None
            return
        try:
            with suppress(OSError):  # The next run will say why no worker can start.
                self._free_models()
                yield self._worker if self._worker and self._worker.alive else None
        finally:
            self._turn.release()

    def _release_after(self, seconds: float) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = threading.Timer(seconds, self.release, kwargs={"wait": True})
        self._timer.daemon = True
        self._timer.start()

    def close(self) -> None:
        """End the worker. Safe from another thread, whose ``run`` then raises TransientError."""
        self._closed.set()
        if self._timer:
            self._timer.cancel()
        if self._turn.acquire(blocking=False):
            worker, self._worker = self._worker, None
            self._turn.release()
            if worker:
                self._pool.give_back(worker)
        elif worker := self._worker:
            worker.stop()

    def _free_models(self) -> None:
        worker, was_open, self._open = self._worker, self._open, ()
        if worker and was_open:
            try:
                worker.tell(None, self._resources)
            except (ProbeFailedError, TransientError):
                log.debug("The probe's worker failed while it was idle.", exc_info=True)
                worker.stop()

    def _ready_worker(self, models: Sequence[Contents]) -> "ProbeWorker":
        worker = self._worker
        if worker and worker.alive and any(model in self._open for model in models):
            return worker
        if worker and worker.alive and worker.holds_gpu:
            self._free_models()
            if is_ours_alone(self._resources.device, worker.gpus):
                return worker
            worker.stop()
        threads, gpus = self._resources.thread_count, visible_gpus(self._resources.device)
        if not (worker and worker.suits(threads, gpus)):
            if worker:
                worker.stop()
            self._worker = worker = self._pool.take(threads, gpus)
        if self._closed.is_set():  # close() came too early to see this worker.
            worker.stop()
        return worker

    def _ask(self, request: TaskRequest, fetches: Sequence[Fetch], name: str) -> object:
        if self._timer:
            self._timer.cancel()
        worker = self._ready_worker(request.models)
        self._open = ()
        try:
            heard = worker.tell(request, self._resources)
            while not isinstance(heard, TaskReply):
                answer = None
                match heard:
                    case ("read", int(model), str(weight), list(spans)):
                        answer = fetches[model](weight, spans)
                    case ("log", int(level), str(message)):
                        self._log(level, message, name)
                heard = worker.tell(answer, self._resources)
            worker.holds_gpu = heard.used_gpu
            if not isinstance(heard.outcome, ProbeFailedError):
                self._open = request.models
                self._release_after(self._linger)
            return heard.outcome
        finally:
            if not self._open:  # A failure may have left the process unsound.
                worker.stop()

    def _log(self, level: int, message: str, name: str) -> None:
        if level < logging.WARNING:
            log.log(level, "%s: %s", name, message)
        elif message not in self._warnings:
            self._warnings.add(message)
            log.warning("%s", message)


class ProbeWorker(Worker):
    def __init__(self, threads: int, gpus: str | None) -> None:
        self._threads, self.gpus = threads, gpus
        self.holds_gpu = False
        """Only a process's exit frees its CUDA context."""
        self._output = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._output.close)
        environment = _DEFAULTS | dict(os.environ) | _SETTINGS
        environment.pop("HF_TOKEN", None)
        if gpus is not None:
            environment["CUDA_VISIBLE_DEVICES"] = gpus
        # torchrun and Dask set these to 1 for their own processes.
        for pool in ("OMP", "MKL", "OPENBLAS", "RAYON"):
            environment[f"{pool}_NUM_THREADS"] = str(threads)
        super().__init__(
            "screener.measure.probe.runtime.worker",
            environment,
            self._output,
            _KERNELS + _SLOW_IMPORTS,
        )

    def suits(self, threads: int, gpus: str | None) -> bool:
        return self.alive and (self._threads, self.gpus) == (threads, gpus)

    def tell(self, message: object, resources: Resources) -> object:
        """Send a message, and wait for the worker's next one while holding it to its limits.

        A worker that advances keeps sending messages, so only one that has stalled times out.
        """
        deadline = time.monotonic() + resources.probe_timeout
        try:
            return self.ask(message, lambda: self._enforce(resources, deadline))
        except WorkerStoppedError as fate:  # It says nothing of the checkpoint.
            raise TransientError(f"The probe's process {fate}.") from fate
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
                f"The probe made no progress for {resources.probe_timeout:g} s. "
                "Check the disk and the device, or use --depth weights."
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
