"""Decides which device holds a model, and how much of it when one is too small."""

from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil
import torch

from screener.core.errors import UsageError
from screener.core.resources import Resources
from screener.measure.probe.gpus import check_device, idle_gpus

# Of a device's room, the weights get this much. The rest is for activations and logits.
_WEIGHTS_SHARE = 0.7
_CGROUP = Path("/sys/fs/cgroup")


def placement(resources: Resources, weight_bytes: int, offload_folder: Path) -> dict[str, Any]:
    """Options for ``from_pretrained``: one device if it has room, else GPUs, host and disk."""
    rooms = _accelerator_rooms(resources.device) | {"cpu": _host_room(resources.memory_bytes)}
    budgets = {device: int(room * _WEIGHTS_SHARE) for device, room in rooms.items()}
    first = next(iter(budgets))
    if weight_bytes <= budgets[first]:
        return {"device_map": {"": first}}
    if "mps" in budgets:  # It shares the host's memory, which must not be counted twice.
        del budgets["cpu"]
    return {"device_map": "sequential", "max_memory": budgets, "offload_folder": offload_folder}


def _accelerator_rooms(device: str) -> dict[int | str, int]:
    """Free bytes, by CUDA index or ``mps``."""
    check_device(device)
    if device in ("auto", "mps") and torch.backends.mps.is_available():
        return {"mps": min(torch.mps.recommended_max_memory(), _host_room(None))}
    if device == "mps":
        raise UsageError("This machine's torch has no mps device. Use --device auto or cpu.")
    indices = _cuda_indices(device)
    if indices:
        torch.cuda.set_device(indices[0])  # Or a stray call would make a context on GPU 0.
    return {index: torch.cuda.mem_get_info(index)[0] for index in indices}


def _cuda_indices(device: str) -> list[int]:
    if device == "cpu":
        return []
    if device == "auto":
        idle = idle_gpus()
        present = range(torch.cuda.device_count() if idle and torch.cuda.is_available() else 0)
        return [i for i in present if f"GPU-{torch.cuda.get_device_properties(i).uuid}" in idle]
    count = torch.cuda.device_count()
    number = device.partition(":")[2]
    if int(number or 0) >= count:
        raise UsageError(
            f"There is no {device}: torch {torch.__version__} sees {count} GPUs. "
            "Use --device auto or cpu."
        )
    return [int(number)] if number else list(range(count))


def _host_room(cap: int | None) -> int:
    """What the machine, the container and the cap each leave; the least of them."""
    rooms = [psutil.virtual_memory().available]
    with suppress(OSError, ValueError, KeyError):  # There is no cgroup v2, or it says "max".
        usage = dict(line.split() for line in (_CGROUP / "memory.stat").read_text().splitlines())
        rooms.append(int((_CGROUP / "memory.max").read_text()) - int(usage["anon"]))
    if cap:
        rooms.append(cap - psutil.Process().memory_info().rss)
    return max(0, min(rooms))
