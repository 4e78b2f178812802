"""Moves the embeddings' matrix products to a GPU, where one is free and it pays."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from itertools import count
from typing import Any

from screener.core.resources import Resources
from screener.measure.geometry.gram import CpuGram, NewGram
from screener.measure.geometry.rows import Rows, Vector
from screener.measure.probe.gpus import visible_gpus
from screener.measure.probe.process import WorkerProcess

# Round estimates, not measured on a GPU: one core's float32 products, a pipe, and torch's start.
_CORE_FLOPS = 50e9
_PIPE_BYTES_PER_SECOND = 1e9
_START_SECONDS = 6
_PASSES = 2  # Raw and centered.


@contextmanager
def gram_maker(resources: Resources, rows: int, width: int) -> Iterator[NewGram]:
    """Its matrices raise ProbeFailedError if the GPU fails; the CPU can then start over."""
    threads = resources.thread_count
    worthwhile = resources.device != "cpu" and _gpu_pays(rows, width, threads)
    if worthwhile and (gpus := visible_gpus(resources.device)) != "":
        device = "cuda" if resources.device == "auto" else resources.device
        with worker_grams(resources, device, gpus) as new_gram:
            yield new_gram
    else:
        yield partial(CpuGram, threads=threads)


@contextmanager
def worker_grams(resources: Resources, device: str, gpus: str | None) -> Iterator[NewGram]:
    """Matrices held by torch in another process, whose exit gives the GPU back."""
    worker = WorkerProcess("screener.measure.probe.products_worker", resources, gpus)
    keys, turn = count(), threading.Lock()
    try:
        yield lambda width: _WorkerGram(worker, turn, (next(keys), width, device))
    finally:
        worker.stop()


def _gpu_pays(rows: int, width: int, threads: int) -> bool:
    on_cpu = _PASSES * rows * width**2 / (_CORE_FLOPS * threads)
    return on_cpu > _START_SECONDS + _PASSES * rows * width * 4 / _PIPE_BYTES_PER_SECOND


class _WorkerGram:
    def __init__(
        self, worker: WorkerProcess, turn: threading.Lock, identity: tuple[int, int, str]
    ) -> None:
        self._worker, self._turn, self._identity = worker, turn, identity

    def add(self, rows: Rows) -> None:
        self._ask("add", rows)

    def summarize(self, vector: Vector) -> tuple[float, Vector]:
        squared_norm, product = self._ask("summarize", vector)
        return squared_norm, product

    def _ask(self, verb: str, values: Rows | Vector) -> Any:
        with self._turn:
            return self._worker.ask((self._identity, verb, values))
