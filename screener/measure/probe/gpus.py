"""Finds idle GPUs through NVML, which unlike CUDA creates no context and takes no memory."""

import os
import re
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import Any

from screener.core.errors import UsageError

# An unused card shows a few megabytes in use; the smallest CUDA context takes some hundreds.
_IDLE_MEMORY_BYTES = 200 * 10**6
_IDLE_UTILIZATION_PERCENT = 5
_CONTEXT_BYTES = 1200 * 10**6  # With cuBLAS and its kernels loaded.


@dataclass(frozen=True)
class Gpu:
    uuid: str
    model: str
    idle: bool
    barely_used: bool = False
    """At most one process is on it, and holds no more than its context."""


def check_device(device: str) -> None:
    if not re.fullmatch(r"auto|cpu|mps|cuda(:[0-9]+)?", device):
        raise UsageError(f"{device!r} is not a device. Use auto, cpu, mps, cuda or cuda:N.")


def visible_gpus(device: str) -> str | None:
    """CUDA_VISIBLE_DEVICES for a process that is to use this device. None leaves it as it is."""
    if device.startswith("cuda"):
        return None
    return ",".join(idle_gpus()) if device == "auto" else ""


def is_ours_alone(device: str, held: str | None) -> bool:
    """Whether a worker that has closed its models on the ``held`` GPUs may go on using them."""
    if device != "auto":
        return True
    ours = permitted(_survey(), held or "")
    return bool(ours) and all(gpu.barely_used for gpu in ours)


def idle_gpus() -> list[str]:
    """The UUIDs of the GPUs that this process may use and that nothing else is using."""
    allowed = os.environ.get("CUDA_VISIBLE_DEVICES")
    gpus = [] if allowed == "" else permitted(_survey(), allowed)
    idle = [gpu.uuid for gpu in gpus if gpu.idle]
    # A process can use one MIG slice only, and no whole card beside it.
    return idle[:1] if any(uuid.startswith("MIG-") for uuid in idle) else idle


def permitted(gpus: Sequence[Gpu], allowed: str | None) -> list[Gpu]:
    """Apply a value of CUDA_VISIBLE_DEVICES. As in CUDA, the first bad entry ends the list."""
    if allowed is None:
        return list(gpus)
    # NVML numbers cards by bus and CUDA by speed, so among unlike cards a number is ambiguous.
    alike = len({gpu.model for gpu in gpus}) == 1
    sliced = len(gpus) > 1 and any(gpu.uuid.startswith("MIG-") for gpu in gpus)
    numbers_agree = not sliced and (alike or os.environ.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID")
    chosen = []
    for entry in map(str.strip, allowed.split(",")):
        if entry.isdecimal():
            named = list(gpus[int(entry) : int(entry) + 1]) if numbers_agree else []
        else:
            named = [gpu for gpu in gpus if entry and gpu.uuid.startswith(entry)]
        if len(named) != 1:
            break
        chosen += named
    return chosen


def _survey() -> list[Gpu]:
    import pynvml as nvml  # Slow to import, and most commands never look.

    found = []
    with suppress(nvml.NVMLError), ExitStack() as session:
        nvml.nvmlInit()
        session.callback(nvml.nvmlShutdown)
        for index in range(nvml.nvmlDeviceGetCount()):
            with suppress(nvml.NVMLError):  # A card that we may not open. CUDA leaves it out too.
                card = nvml.nvmlDeviceGetHandleByIndex(index)
                for unit in _slices(nvml, card) or [card]:
                    uuid, model = nvml.nvmlDeviceGetUUID(unit), nvml.nvmlDeviceGetName(unit)
                    found.append(Gpu(uuid, model, *_use(nvml, unit, whole=unit is card)))
    return found


def _slices(nvml: Any, card: object) -> list[object]:
    """Under MIG, work runs on these and not on the card."""
    slices = []
    with suppress(nvml.NVMLError):
        for index in range(nvml.nvmlDeviceGetMaxMigDeviceCount(card)):
            with suppress(nvml.NVMLError):  # An empty place, or another job's slice.
                slices.append(nvml.nvmlDeviceGetMigDeviceHandleByIndex(card, index))
    return slices


def _use(nvml: Any, unit: object, whole: bool) -> tuple[bool, bool]:
    """Memory is checked too, because a container does not see other containers' processes."""
    try:
        processes = nvml.nvmlDeviceGetComputeRunningProcesses(unit)
        used = nvml.nvmlDeviceGetMemoryInfo(unit, version=nvml.nvmlMemory_v2).used
        busy = nvml.nvmlDeviceGetUtilizationRates(unit).gpu if whole else 0  # A slice has none.
    except nvml.NVMLError:  # One that will not say is not known to be idle.
        return False, False
    idle = not processes and used < _IDLE_MEMORY_BYTES and busy < _IDLE_UTILIZATION_PERCENT
    return idle, len(processes) <= 1 and used < _CONTEXT_BYTES
