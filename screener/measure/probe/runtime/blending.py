"""Moves a model along the line through its base, with no copy of either's weights."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch

from screener.core.errors import UnsupportedError
from screener.measure.probe.runtime.lazy import blend
from screener.measure.probe.runtime.model import LanguageModel
from screener.measure.probe.runtime.placement import replace_tensor


@contextmanager
def blended(tune: LanguageModel, base: LanguageModel, scale: float) -> Iterator[None]:
    """In this block, the tune has the weights base + scale × (tune − base)."""
    origins = dict(base.network.named_parameters(remove_duplicate=False))
    with ExitStack() as restore:
        # A small update is less than bfloat16's rounding.
        restore.enter_context(tune.stream.exactly())
        for name, own in list(tune.network.named_parameters(remove_duplicate=False)):
            origin = origins.get(name)
            if origin is None or origin.shape[1:] != own.shape[1:]:
                raise UnsupportedError(f"the base has no {name} of the same shape")
            if own.is_floating_point() and scale != 1:
                moved = blend(origin, own, scale, tune.stream)
                restore.callback(replace_tensor, tune.network, name, own)
                replace_tensor(tune.network, name, torch.nn.Parameter(moved, requires_grad=False))
        yield
