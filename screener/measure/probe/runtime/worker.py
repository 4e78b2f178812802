"""The probe's worker process: runs tasks for its parent until it is killed or orphaned."""

import ctypes
import gc
import logging
import threading
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import torch

from screener.core.errors import ScreenerError
from screener.measure.probe.contents import Contents
from screener.measure.probe.prober import TaskReply, TaskRequest
from screener.measure.probe.runtime.batches import as_probe_failure
from screener.measure.probe.runtime.loading import load
from screener.measure.probe.runtime.model import LanguageModel
from screener.measure.probe.runtime.placement import place
from screener.measure.probe.tasks.table import TASKS
from screener.measure.worker import Channel

log = logging.getLogger(__name__)

_MODEST = 0.6e9  # With this many bytes of weights, all processes together stay under 1.5 GB.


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


class _OpenModels:
    """The models of the last task, which the next may use again."""

    def __init__(self, parent: _Parent) -> None:
        self._parent = parent
        self._models: list[tuple[Contents, LanguageModel]] = []

    def run(self, request: TaskRequest) -> object:
        task = TASKS[request.task]
        self.keep(request.models)
        # The user's limit on memory is also their leave to use it.
        host_bytes = (request.resources.memory_bytes or _MODEST) if task.makes_many_passes else 0
        try:
            models = [self._open(contents, request) for contents in request.models]
            for model in models:
                place(model, request.resources, host_bytes)
            return task.run(*models, **request.options)
        finally:
            for _, model in self._models:
                model.stream.feed.drain()  # The parent answers reads only until it has the reply.
            # Weights that are resident on the host would hold on to its memory.
            self._models = [
                (c, m) for c, m in self._models if m.device.type == "cuda" or not m.resident
            ]

    def keep(self, wanted: Sequence[Contents]) -> None:
        """Close all the others."""
        kept = [each for each in self._models if each[0] in wanted]
        if len(kept) < len(self._models):
            self._models = kept
            _free_memory()

    def _open(self, contents: Contents, request: TaskRequest) -> LanguageModel:
        fetch = partial(self._parent.call, "read", request.models.index(contents))
        model = next((model for known, model in self._models if known == contents), None)
        if model is None:
            model = load(contents, fetch, request.resources)
            self._models.append((contents, model))
        else:
            log.debug("the model is still open")
        model.stream.feed.fetch = fetch
        return model


def serve(channel: Channel) -> None:
    """Each message is a TaskRequest, or None to close the open models."""
    parent, root = _Parent(channel), logging.getLogger("screener")
    root.addHandler(parent)
    root.setLevel(logging.DEBUG)
    models = _OpenModels(parent)
    while True:
        request, outcome = channel.receive(), None
        try:
            if request:
                outcome = models.run(request)
            else:
                models.keep(())
        except ScreenerError as error:
            outcome = error
        except Exception as error:
            outcome = as_probe_failure("The probe", error)
        used_mps = torch.backends.mps.is_available() and torch.mps.driver_allocated_memory() > 0
        channel.send(TaskReply(outcome, used_gpu=torch.cuda.is_initialized() or used_mps))
        if request:
            del outcome, request
            _free_memory()


def _free_memory() -> None:
    gc.collect()
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()
    with suppress(AttributeError):  # glibc keeps freed pages unless it is asked.
        ctypes.CDLL(None).malloc_trim(0)
