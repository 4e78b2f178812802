"""Spares a batch's padding the matrix products, so that passages of any length can share one."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch

# Modules that take each token by itself. LanguageModel checks that on a trial batch.
_TOKENWISE = re.compile(r".*(Linear|MLP|MoE|Moe|MoeBlock)|Conv1D")


@contextmanager
def skipping_padding(
    body: torch.nn.Module, lengths: Sequence[int], device: torch.device
) -> Iterator[None]:
    """For a batch of these lengths. Padding gets the output of the token before it."""
    kept = (torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]).to(device)
    places = kept.flatten().nonzero()[:, 0]
    sources = kept.flatten().cumsum(0) - 1

    def packed(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if kwargs or len(args) != 1 or getattr(args[0], "shape", ())[:-1] != kept.shape:
            return forward(*args, **kwargs)
        output = forward(args[0].flatten(0, 1).index_select(0, places)[None])
        first, *rest = output if isinstance(output, Sequence) else [output]
        padded = first.flatten(0, -2).index_select(0, sources).unflatten(0, kept.shape)
        return (padded, *rest) if rest else padded

    with ExitStack() as swaps:
        for module in body.modules():
            if _TOKENWISE.fullmatch(type(module).__name__):
                swaps.enter_context(running(module, partial(packed, module.forward)))
        yield


@contextmanager
def running(module: torch.nn.Module, forward: Callable[..., Any]) -> Iterator[None]:
    """Have a module run this in place of its own code."""
    vars(module)["forward"] = forward
    try:
        yield
    finally:
        del vars(module)["forward"]
