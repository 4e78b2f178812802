"""Decides where a model runs, and whether its weights stay in memory or are streamed."""

import logging
from collections.abc import Mapping

import psutil
import torch
from accelerate import dispatch_model, infer_auto_device_map
from transformers import PreTrainedModel

from screener.core.errors import UsageError
from screener.core.resources import Resources, memory_rooms
from screener.measure.probe.gpus import check_device, idle_gpus
from screener.measure.probe.runtime.lazy import Lazy
from screener.measure.probe.runtime.model import LanguageModel

log = logging.getLogger(__name__)

DeviceMap = Mapping[str, torch.device]
"""The device of each module, by its name. "" names the whole model."""


def place(model: LanguageModel, resources: Resources, host_bytes: float) -> None:
    """Make the weights resident if they fit and that pays. Otherwise they go on being streamed.

    On a GPU it always pays. On the host, one streamed pass is as fast and much smaller, so the
    caller says how much memory its work is worth. Half of all room is left for activations.
    """
    if not model.resident:
        if model.device.type == "cuda":
            # Asking a card for its free memory would make a context on it. The others are idle.
            rooms = {model.device: room(model.device, resources) // 2} | {
                other: torch.cuda.get_device_properties(other).total_memory // 2
                for other in choose_devices(resources.device)
                if other != model.device
            }
            make_resident(model, rooms)
        elif model.network.get_memory_footprint(return_buffers=False) <= host_bytes:
            make_resident(model, {model.device: room(model.device, resources) // 2})
    model.room = room(model.device, resources)


def make_resident(model: LanguageModel, rooms: Mapping[torch.device, int]) -> None:
    """Fill these devices in turn, each up to so many bytes, unless the weights overflow them."""
    network = model.network
    named = {device.type if device.index is None else device.index: device for device in rooms}
    layout = infer_auto_device_map(
        network,
        max_memory={name: rooms[device] for name, device in named.items()},
        no_split_module_classes=list(network._no_split_modules or ()),
    )
    if "disk" not in layout.values():
        device_map = {module: named[name] for module, name in layout.items()}
        # The map leaves out the buffers of a module that it splits.
        move_weights(network, {"": next(iter(rooms))} | device_map, stream=False)
        dispatch_model(network, device_map, skip_keys=network._skip_keys_device_placement)
        model.resident, model.device = True, network.device


def move_weights(network: PreTrainedModel, device_map: DeviceMap, *, stream: bool) -> None:
    """Read each tensor straight onto its device. With ``stream``, matrices stay in their files."""
    moved: dict[torch.Tensor, torch.Tensor] = {}  # So that tied weights stay tied.

    def move(name: str, tensor: torch.Tensor, streams: bool) -> torch.Tensor:
        while name and name not in device_map:
            name = name.rpartition(".")[0]
        if not isinstance(tensor, Lazy):
            return tensor.detach().to(device_map[name])
        return tensor.on(device_map[name]) if streams else tensor.on(device_map[name]).load()

    for name, old in list(network.named_parameters(remove_duplicate=False)):
        if old not in moved:
            new = move(name, old, streams=stream and old.ndim > 1)
            moved[old] = torch.nn.Parameter(new, old.requires_grad)
        replace_tensor(network, name, moved[old])
    for name, buffer in list(network.named_buffers(remove_duplicate=False)):
        replace_tensor(network, name, move(name, buffer, streams=False))


def replace_tensor(network: PreTrainedModel, name: str, tensor: torch.Tensor) -> None:
    owner, _, leaf = name.rpartition(".")
    setattr(network.get_submodule(owner), leaf, tensor)


def choose_devices(name: str) -> list[torch.device]:
    """The device to run on, and then any other idle GPUs. No CUDA context is made on those."""
    check_device(name)
    if name in ("auto", "mps") and torch.backends.mps.is_available():
        return [torch.device("mps")]
    if name == "mps":
        raise UsageError("This machine's torch has no mps device. Use --device auto or cpu.")
    uuids = idle_gpus() if name == "auto" else []
    in_use = name == "auto" and torch.cuda.is_initialized()  # Our own context makes it look busy.
    if name in ("auto", "cpu") and not (uuids or in_use):
        return [torch.device("cpu")]
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    wanted = [torch.cuda.current_device()] if in_use else []
    wanted += [_index_of(uuid, count) for uuid in uuids]
    indices = [i for i in wanted or [int(name.partition(":")[2] or 0)] if i < count]
    if indices:
        torch.cuda.set_device(indices[0])  # Or a stray call would make a context on GPU 0.
        return [torch.device("cuda", index) for index in dict.fromkeys(indices)]
    built = f"is built for CUDA {torch.version.cuda}" if torch.version.cuda else "has no CUDA"
    why = f"torch {torch.__version__} {built} and can use {count} GPUs"
    if not uuids:
        raise UsageError(f"There is no {name}: {why}. Use --device auto or cpu.")
    log.warning("A GPU is idle, but %s, so the CPU is used. Install a torch for its driver.", why)
    return [torch.device("cpu")]


def room(device: torch.device, resources: Resources) -> int:
    """Free bytes. A Mac's GPU shares the host's."""
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0]
    rooms = [psutil.virtual_memory().available, *memory_rooms()]
    if resources.memory_bytes:
        rooms.append(resources.memory_bytes - psutil.Process().memory_info().rss)
    return max(0, min(rooms))


def _index_of(uuid: str, count: int) -> int:
    """``count`` if torch has no such card. It may know a MIG slice, its only one, by another id."""
    known = (i for i in range(count) if str(torch.cuda.get_device_properties(i).uuid) in uuid)
    return next(known, 0 if count == 1 and uuid.startswith("MIG-") else count)
