"""The probe's worker process: answers jobs from its parent until it is killed or orphaned."""

import ctypes
import gc
from contextlib import suppress

from screener.core.errors import ProbeFailedError, ScreenerError
from screener.measure.probe.jobs import Job, Reply
from screener.measure.readings import Readings
from screener.measure.worker import Channel


def serve(parent: Channel) -> None:
    import torch

    import screener.measure.probe.loading  # noqa: F401

    gc.freeze()  # Or each collection would walk all of torch and transformers.
    while True:
        outcome = _attempt(parent.receive())
        used_mps = torch.backends.mps.is_available() and torch.mps.driver_allocated_memory() > 0
        parent.send(Reply(outcome, used_gpu=torch.cuda.is_initialized() or used_mps))
        del outcome
        _release_memory()


def _attempt(job: Job) -> Readings | ScreenerError:
    from screener.measure.probe.batches import out_of_memory
    from screener.measure.probe.loading import load
    from screener.measure.probe.measuring import measure

    try:
        return measure(*load(job.staged, job.resources), job.reference, job.tokenizer_family)
    except ScreenerError as error:
        return error
    except Exception as error:
        if out_of_memory(error):
            return ProbeFailedError(
                "The probe ran out of memory. Set a memory cap, so that it offloads the model."
            )
        return ProbeFailedError(f"The probe failed with {type(error).__name__}: {error!s:.300}")


def _release_memory() -> None:
    """glibc keeps freed pages unless it is asked, which would hold a model's worth for months."""
    gc.collect()
    with suppress(AttributeError):
        ctypes.CDLL(None).malloc_trim(0)
