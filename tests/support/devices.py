"""Stand-ins for GPUs, which refuse to mix tensors from two devices as CUDA does.

They are called cpu:0, cpu:1 and so on. torch accepts those names and ignores the number, so the
number is kept here, on each tensor's storage. Plain ``cpu`` is the host.
"""

from contextlib import contextmanager
from unittest.mock import patch

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from screener.measure.probe.runtime.lazy import Lazy
from screener.measure.probe.runtime.packing import tree_attention

HOST = torch.device("cpu")


def device_of(tensor):
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter) or tensor.is_meta:
        return tensor.device
    return getattr(tensor.untyped_storage(), "stand_in", HOST)


def _tensors(values):
    return [each for each in tree_leaves(values) if isinstance(each, torch.Tensor)]


def _mark(result, device):
    for tensor in _tensors(result):
        if type(tensor) is torch.Tensor and device.type == "cpu":
            tensor.untyped_storage().stand_in = device
    return result


class StandInDevices(TorchFunctionMode):
    @contextmanager
    def following_lazy_weights(self):
        """torch switches a mode off inside each call, which is where lazy weights do their work."""
        real = Lazy.__torch_dispatch__

        def dispatch(_, *arguments):
            with torch._C._EnableTorchFunction(), self:
                return real(*arguments)

        with self, patch.object(Lazy, "__torch_dispatch__", classmethod(dispatch)):
            yield

    def __torch_function__(self, function, _, args=(), kwargs=None):
        kwargs, name = kwargs or {}, getattr(function, "__name__", "")
        if function is tree_attention:
            with self:
                return function.__wrapped__(*args, **kwargs)
        if function == torch.Tensor.device.__get__:
            return device_of(args[0])
        if name in ("to", "cpu"):
            return self._move(function, args, kwargs)
        if name in ("__get__", "__set__", "copy_", "_has_compatible_shallow_copy_type"):
            return function(*args, **kwargs)
        operands = _tensors((args, kwargs))
        if name in ("__getitem__", "__setitem__"):  # Indices may come from the host.
            operands = [args[0], *(each for each in operands if device_of(each) != HOST)]
        # So may scalars.
        devices = {device_of(each) for each in operands if each.ndim or device_of(each) != HOST}
        if len(devices) > 1 or (name == "numpy" and devices - {HOST}):
            raise RuntimeError(f"{name} was given tensors on {sorted(map(str, devices))}")
        device = torch.device(kwargs.get("device") or next(iter(devices), HOST))
        return _mark(function(*args, **kwargs), device)

    def _move(self, function, args, kwargs):
        named = [*args[1:], kwargs.get("device")]
        wanted = [device_of(each) for each in _tensors(named)]
        wanted += [torch.device(each) for each in named if isinstance(each, str | torch.device)]
        source = device_of(args[0])
        target = HOST if function.__name__ == "cpu" else next(iter(wanted), source)
        result = function(*args, **kwargs)
        if target == source and result.dtype == args[0].dtype and not kwargs.get("copy"):
            return args[0]
        return _mark(result.clone(), target)
