"""The probe's worker process: answers jobs from its parent until it is killed or orphaned."""

import ctypes
import gc
import logging
import math
import sys
import threading
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

from screener.core.errors import ProbeFailedError, ScreenerError
from screener.measure.probe.prober import Job, Pair, Reply
from screener.measure.readings import Readings
from screener.measure.worker import Channel

# transformers calls these whenever they are installed. They need weights in memory, and use TF32.
_KERNELS = ("causal_conv1d", "fla", "kernels", "mamba_ssm")
_LARGEST_KEPT = 4e8  # Parameters: 1.6 GB, or about what a large model's pass takes.


class _Parent(logging.Handler):
    """The parent reads weights for this process, and logs for it."""

    def __init__(self, channel: Channel) -> None:
        super().__init__()
        self._channel, self._turn = channel, threading.Lock()

    def call(self, *request: object) -> Any:
        with self._turn:
            self._channel.send(request)
            return self._channel.receive()

    def emit(self, record: logging.LogRecord) -> None:
        self.call("log", record.levelno, record.getMessage())


def serve(channel: Channel) -> None:
    sys.modules.update(dict.fromkeys(_KERNELS))  # type: ignore[arg-type]
    import torch

    import screener.measure.probe.loading  # noqa: F401

    parent, log = _Parent(channel), logging.getLogger("screener")
    log.addHandler(parent)
    log.setLevel(logging.INFO)
    gc.freeze()  # Or each collection would walk all of torch and transformers.
    while True:
        outcome = _attempt(channel.receive(), parent)
        used_mps = torch.backends.mps.is_available() and torch.mps.driver_allocated_memory() > 0
        channel.send(Reply(outcome, used_gpu=torch.cuda.is_initialized() or used_mps))
        del outcome
        gc.collect()
        with suppress(AttributeError):  # glibc keeps freed pages unless it is asked.
            ctypes.CDLL(None).malloc_trim(0)


def _attempt(jobs: list[Job], parent: _Parent) -> Readings | Pair | ScreenerError:
    from screener.measure.probe.batches import out_of_memory
    from screener.measure.probe.divergence import measure_pair
    from screener.measure.probe.generation import generate
    from screener.measure.probe.loading import load
    from screener.measure.probe.measuring import measure

    try:
        with ExitStack() as stack:
            models = []
            for number, job in enumerate(jobs):
                fetch = partial(parent.call, "read", number)
                size = sum(math.prod(weight.shape) for weight in job.contents.weights)
                keep = job.generates and size <= _LARGEST_KEPT
                loading = load(job.contents, fetch, job.resources, keep=keep)
                models.append(stack.enter_context(loading))
            if job.generates:
                return generate(models[0])
            if len(models) == 2:
                return measure_pair(models[0], models[1], jobs)
            return measure(models[0], job.reference, job.tokenizer_family, job.tokens)
    except ScreenerError as error:
        return error
    except Exception as error:
        if out_of_memory(error):
            return ProbeFailedError("The probe ran out of memory. Free some, or change the device.")
        return ProbeFailedError(f"The probe failed with {type(error).__name__}: {error!s:.300}")
