"""Decides which device runs a model, and how much memory it has to spare."""

import logging

import psutil
import torch

from screener.core import cgroups
from screener.core.errors import UsageError
from screener.core.resources import Resources
from screener.measure.probe.gpus import check_device, idle_gpu

log = logging.getLogger(__name__)


def choose_device(name: str) -> torch.device:
    """No CUDA context is made on any other card."""
    check_device(name)
    if name in ("auto", "mps") and torch.backends.mps.is_available():
        return torch.device("mps")
    if name == "mps":
        raise UsageError("This machine's torch has no mps device. Use --device auto or cpu.")
    if name == "auto" and torch.cuda.is_initialized():  # Our own context has made it look busy.
        return torch.device("cuda", torch.cuda.current_device())
    uuid = idle_gpu() if name == "auto" else None
    if name in ("auto", "cpu") and uuid is None:
        return torch.device("cpu")
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    index = _index_of(uuid, count) if uuid else int(name.partition(":")[2] or 0)
    if index < count:
        torch.cuda.set_device(index)  # Or a stray call would make a context on GPU 0.
        return torch.device("cuda", index)
    built = f"is built for CUDA {torch.version.cuda}" if torch.version.cuda else "has no CUDA"
    why = f"torch {torch.__version__} {built} and can use {count} GPUs"
    if uuid is None:
        raise UsageError(f"There is no {name}: {why}. Use --device auto or cpu.")
    log.warning("A GPU is idle, but %s, so the CPU is used. Install a torch for its driver.", why)
    return torch.device("cpu")


def room(device: torch.device, resources: Resources) -> int:
    """Free bytes. A Mac's GPU shares the host's."""
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0]
    rooms = [psutil.virtual_memory().available, *cgroups.memory_rooms()]
    if resources.memory_bytes:
        rooms.append(resources.memory_bytes - psutil.Process().memory_info().rss)
    return max(0, min(rooms))


def _index_of(uuid: str, count: int) -> int:
    """``count`` if torch has no such card. It may know a MIG slice, its only one, by another id."""
    known = (i for i in range(count) if str(torch.cuda.get_device_properties(i).uuid) in uuid)
    return next(known, 0 if count == 1 and uuid.startswith("MIG-") else count)
