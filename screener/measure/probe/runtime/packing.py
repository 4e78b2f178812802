"""Runs many sequences as one row of tokens, in which a shared prefix stands once.

Only attention needs to know which tokens belong together. So each token attends to its ancestors in
the tree of prefixes, and all else in the model runs unchanged, with no padding.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from itertools import count
from typing import Any

import numpy as np
import torch
from torch.overrides import wrap_torch_function
from transformers import AttentionInterface, PreTrainedConfig

from screener.core.errors import UnsupportedError

_NAME = "screener_tree"
# Queries are taken this many at a time, each block with only the keys that it can see.
_BLOCK = {"cpu": 64, "cuda": 512}
_EXTRAS = ("position_bias", "softcap", "s_aux")

Memory = dict[int, tuple[torch.Tensor, torch.Tensor]]
"""The keys and values of earlier passes, by the call's turn, since a layer may attend twice."""


class Tree:
    def __init__(
        self, parents: Sequence[int], known: int = 0, memory: Memory | None = None
    ) -> None:
        """A root's parent is −1. The first ``known`` tokens are in ``memory``, and are not run."""
        self.memory, self._known = memory, known
        self.turns = count()
        self._sees = np.eye(len(parents), dtype=bool)
        for node, parent in enumerate(parents):
            if parent >= 0:
                self._sees[node] |= self._sees[parent]
        self._blocks: dict[torch.device, list[tuple[slice, torch.Tensor, torch.Tensor]]] = {}

    def blocks(self, device: torch.device) -> list[tuple[slice, torch.Tensor, torch.Tensor]]:
        """Each block's queries, the keys that any of them sees, and its mask."""
        if device not in self._blocks:
            size, new = _BLOCK.get(device.type, _BLOCK["cpu"]), self._sees[self._known :]
            self._blocks[device] = []
            for queries in (slice(first, first + size) for first in range(0, len(new), size)):
                keys = np.flatnonzero(new[queries].any(axis=0))
                mask = np.where(new[queries, keys], 0, -np.inf).astype(np.float32)
                on_device = (torch.from_numpy(each).to(device) for each in (keys, mask))
                self._blocks[device].append((queries, next(on_device), next(on_device)))
        return self._blocks[device]


_running: ContextVar[Tree] = ContextVar("tree")


@contextmanager
def attending_along(tree: Tree, body: torch.nn.Module) -> Iterator[None]:
    """transformers builds no mask for a kind of attention that has none registered."""
    configs = (getattr(module, "config", None) for module in body.modules())
    with ExitStack() as restore:
        restore.callback(_running.reset, _running.set(tree))
        for config in {id(c): c for c in configs if isinstance(c, PreTrainedConfig)}.values():
            if config._attn_implementation == "sdpa":
                restore.callback(setattr, config, "_attn_implementation_internal", "sdpa")
                config._attn_implementation_internal = _NAME
        yield


@wrap_torch_function(lambda query, *_, **__: (query,))
def tree_attention(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, scale: float | None
) -> torch.Tensor:
    """Takes [1, heads, tokens, width], and gives [1, tokens, heads, width]. Modes can watch it."""
    result = query.new_empty(1, query.shape[2], query.shape[1], value.shape[3])
    # A NaN would get past the mask, and spoil the sequences that share its block.
    spoilt = ~(key.sum(dim=(0, 1, 3)) + value.sum(dim=(0, 1, 3))).isfinite()
    if is_spoilt := bool(spoilt.any()):
        key, value = (each.masked_fill(spoilt[:, None], 0) for each in (key, value))
    for queries, keys, mask in _running.get().blocks(query.device):
        seen = (each.transpose(1, 2).index_select(1, keys).transpose(1, 2) for each in (key, value))
        result[:, queries] = torch.nn.functional.scaled_dot_product_attention(
            query[:, :, queries], next(seen), next(seen), mask, scale=scale, enable_gqa=True
        ).transpose(1, 2)
        if is_spoilt:
            result[0, queries][((mask == 0) & spoilt[keys]).any(dim=1)] = torch.nan
    return result


def _attend(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None = None,
    scaling: float | None = None,
    **given: Any,
) -> tuple[torch.Tensor, None]:
    if attention_mask is not None or any(given.get(name) is not None for name in _EXTRAS):
        raise UnsupportedError("its attention needs more than the order of its tokens")
    if (memory := (tree := _running.get()).memory) is not None:
        if earlier := memory.get(turn := next(tree.turns)):
            key, value = torch.cat([earlier[0], key], 2), torch.cat([earlier[1], value], 2)
        memory[turn] = key, value
    return tree_attention(query, key, value, scaling), None


AttentionInterface.register(_NAME, _attend)
