"""Finds idle GPUs through NVML, which unlike CUDA creates no context and takes no memory."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass

from screener.core.errors import UsageError

# An unused card shows a few megabytes in use; the smallest CUDA context takes some hundreds.
_IDLE_MEMORY_BYTES = 200 * 10**6
_IDLE_UTILIZATION_PERCENT = 5


@dataclass(frozen=True)
class Gpu:
    uuid: str
    model: str
    idle: bool


def check_device(device: str) -> None:
    if not re.fullmatch(r"auto|cpu|mps|cuda(:[0-9]+)?", device):
        raise UsageError(f"{device!r} is not a device. Use auto, cpu, mps, cuda or cuda:N.")


def visible_gpus(device: str) -> str | None:
    """CUDA_VISIBLE_DEVICES for a process that is to use this device. None leaves it as it is."""
    if device.startswith("cuda"):
        return None
    return ",".join(idle_gpus()) if device == "auto" else ""


def idle_gpus() -> list[str]:
    """UUIDs of the GPUs that this process may use and that nothing else is using."""
    allowed = os.environ.get("CUDA_VISIBLE_DEVICES")
    if allowed == "":
        return []
    return [gpu.uuid for gpu in permitted(_survey(), allowed) if gpu.idle]


def permitted(gpus: Sequence[Gpu], allowed: str | None) -> list[Gpu]:
    """Apply a value of CUDA_VISIBLE_DEVICES. As in CUDA, the first bad entry ends the list."""
    if allowed is None:
        return list(gpus)
    # NVML numbers cards by bus and CUDA by speed, so among unlike cards a number is ambiguous.
    numbers_agree = (
        len({gpu.model for gpu in gpus}) == 1 or os.environ.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID"
    )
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
    import pynvml  # Slow to import, and most commands never look.

    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:
        return []
    try:
        handles = map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount()))
        return [
            Gpu(pynvml.nvmlDeviceGetUUID(handle), pynvml.nvmlDeviceGetName(handle), _idle(handle))
            for handle in handles
        ]
    except pynvml.NVMLError:
        return []
    finally:
        pynvml.nvmlShutdown()


def _idle(handle: object) -> bool:
    """Memory is checked too, because a container does not see other containers' processes."""
    import pynvml

    try:
        processes = pynvml.nvmlDeviceGetComputeRunningProcesses(handle)
        used = pynvml.nvmlDeviceGetMemoryInfo(handle, version=pynvml.nvmlMemory_v2).used
        busy = pynvml.nvmlDeviceGetUtilizationRates(handle).gpu
    except pynvml.NVMLError:  # A card that will not say, as under MIG, is not known to be idle.
        return False
    return not processes and used < _IDLE_MEMORY_BYTES and busy < _IDLE_UTILIZATION_PERCENT
