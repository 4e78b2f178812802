"""Gives stored tensors the names and arrangement that transformers expects."""

from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from itertools import pairwise, takewhile
from typing import Any

import numpy as np
from numpy.typing import NDArray

from screener.checkpoints.checkpoint import Checkpoint, WeightSet
from screener.checkpoints.formats.peft import apply_adapter
from screener.checkpoints.matrices import unwrapped
from screener.checkpoints.tensor import Tensor
from screener.core.errors import UnsupportedError
from screener.measure.probe import dialects
from screener.measure.probe.dequantization import can_expand, expand, quantization
from screener.measure.probe.eligibility import why_not, why_unmerged

# DistributedDataParallel, PEFT and TRL's value-head model put these before every name.
_LEADING_WRAPPERS = ("module.", "base_model.model.", "pretrained_model.")
_HEADS = ("lm_head", "embed_out")
_DECODED_AT_ONCE = 1 << 21
_MOST_THREADS = 8


@dataclass(frozen=True)
class Conversion:
    tensors: Mapping[str, Tensor]
    overrides: Mapping[str, Any]
    """Config values that the weights settle, since the config may have been written for others."""

    def read(self, name: str, start: int, stop: int, threads: int = 1) -> NDArray[Any]:
        """Floats come as float32. Threads share the decoding and the merging."""
        tensor = self.tensors[name]
        values = np.empty(stop - start, np.float32 if tensor.is_float else tensor.read(0, 0).dtype)

        def fill(span: tuple[int, int]) -> None:
            values[span[0] - start : span[1] - start] = tensor.read(*span)

        spans = pairwise([*range(start, stop, _DECODED_AT_ONCE), stop])
        if stop - start <= _DECODED_AT_ONCE:
            fill((start, stop))
        else:
            with ThreadPoolExecutor(min(threads, _MOST_THREADS)) as pool:
                list(pool.map(fill, spans))
        return values


def convert(checkpoint: Checkpoint) -> Conversion:
    if reason := why_not(checkpoint):
        raise UnsupportedError(reason)
    return translate(checkpoint)


def translate(checkpoint: Checkpoint) -> Conversion:
    """Whether or not the model could be run."""
    weights, source = _in_floats(checkpoint), checkpoint.embeddings.input
    tensors = {_bare(name): tensor for name, tensor in weights.tensors.items()}
    overrides: dict[str, Any] = {}
    if source and source is checkpoint.embeddings.output:
        overrides["tie_word_embeddings"] = True
    if weights.loads_by_name and not weights.adapter:
        return Conversion(tensors, overrides)

    if source and (head := checkpoint.embeddings.output):
        overrides = {"tie_word_embeddings": source is head}
        if source.shape == head.shape:
            overrides["vocab_size"] = source.shape[0]
        tensors = _without_owner(tensors, _bare(source.name))
    if dialects.is_llama_dialect(tensors):
        tensors = dialects.from_llama_dialect(tensors, checkpoint.config)
    elif weights.layout == "nanogpt":
        tensors = dialects.from_nanogpt(tensors)
        overrides["activation_function"] = "gelu"  # GPT-2 itself uses an approximation.
    return Conversion(tensors, overrides)


def _in_floats(checkpoint: Checkpoint) -> WeightSet:
    weights, config = checkpoint.weights, checkpoint.config
    if not can_expand(config):
        return weights
    adapter, stated = weights.adapter, quantization(config)
    if adapter is None or adapter.base is None:
        return replace(weights, tensors=expand(weights.tensors, stated))
    base = replace(adapter.base, tensors=expand(adapter.base.tensors, stated))
    own = replace(weights, tensors=adapter.tensors)
    merged = apply_adapter(own, adapter.config, base, config, "")
    if reason := why_unmerged(merged):
        raise UnsupportedError(reason)
    return merged


def _bare(name: str) -> str:
    name = unwrapped(name)
    for wrapper in _LEADING_WRAPPERS:
        name = name.removeprefix(wrapper)
    return name


def _without_owner(tensors: dict[str, Tensor], input_name: str) -> dict[str, Tensor]:
    """Strip the attribute under which a training module, such as Lightning's, held the model."""
    root = input_name.partition(".")[0]
    paths = [name.split(".")[:-2] for name in tensors if name.startswith(f"{root}.")]
    levels = takewhile(lambda parts: len(set(parts)) == 1, zip(*paths, strict=False))
    shared = [parts[0] for parts in levels]
    inner = _under(tensors, shared)
    # With no head beside it, the last shared part is the model's own name for its body.
    if dialects.is_llama_dialect(inner) or any(n.partition(".")[0] in _HEADS for n in inner):
        return inner
    return _under(tensors, shared[:-1])


def _under(tensors: dict[str, Tensor], path: list[str]) -> dict[str, Tensor]:
    prefix = "".join(f"{part}." for part in path)
    return {name.removeprefix(prefix): t for name, t in tensors.items() if name.startswith(prefix)}
