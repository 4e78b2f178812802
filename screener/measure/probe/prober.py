"""Runs the forward pass in a worker process, so that its crash fails one checkpoint only."""

import threading
from collections.abc import Mapping
from contextlib import suppress

from screener.checkpoints.checkpoint import Checkpoint
from screener.core.errors import ProbeFailedError, ScreenerError, TransientError
from screener.core.resources import Resources
from screener.measure.probe.eligibility import why_not
from screener.measure.probe.gpus import check_device, visible_gpus
from screener.measure.probe.jobs import Job, Reply
from screener.measure.probe.process import ProbeProcess
from screener.measure.probe.reference import ReferenceText
from screener.measure.probe.scratch import scratch_folder
from screener.measure.probe.staging import stage
from screener.measure.readings import Readings

__all__ = ["Prober", "why_not"]


class Prober:
    """Probes one checkpoint at a time. The calling process never imports torch."""

    def __init__(self, resources: Resources) -> None:
        check_device(resources.device)
        self._resources = resources
        self._worker: ProbeProcess | None = None
        self._closed = threading.Event()
        self._turn = threading.Lock()

    def run(self, checkpoint: Checkpoint, reference: Mapping[str, ReferenceText]) -> Readings:
        """The checkpoint's weights files must be on this machine for the length of the call."""
        family = checkpoint.vocabulary.family if checkpoint.vocabulary else ""
        try:
            with self._turn, scratch_folder() as scratch:
                staged = stage(checkpoint, scratch, cancelled=self._closed)
                outcome = self._ask(Job(staged, dict(reference), family, self._resources))
        except ProbeFailedError as error:
            if self._closed.is_set():  # It says nothing of the checkpoint, so must not be stored.
                raise TransientError("The probe was stopped before it had finished.") from error
            raise
        except OSError as error:
            raise ProbeFailedError(
                f"The probe could not start: {error}. Check that TMPDIR is writable and has room."
            ) from error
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

    def _ready_worker(self) -> ProbeProcess:
        gpus = visible_gpus(self._resources.device)
        if self._worker and not (self._worker.alive and self._worker.gpus == gpus):
            self._worker.stop()
            self._worker = None
        self._worker = self._worker or ProbeProcess(self._resources, gpus)
        return self._worker

    def _ask(self, job: Job) -> Readings | ScreenerError:
        worker = self._ready_worker()
        reusable = False
        try:
            if self._closed.is_set():  # close() may have come too early to see this worker.
                worker.stop()
            reply: Reply = worker.run(job)
            # Only a process's exit frees its CUDA context, and a failure may have left it unsound.
            reusable = not reply.used_gpu and not isinstance(reply.outcome, ProbeFailedError)
            return reply.outcome
        finally:
            if not reusable:
                worker.stop()
