"""Gives stored tensors the names and arrangement that transformers expects."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import Any

import numpy as np
from numpy.typing import NDArray

from screener.checkpoints.checkpoint import Checkpoint, WeightSet
from screener.checkpoints.config import Config, model_type
from screener.checkpoints.dequantization import can_expand, expand, quantization
from screener.checkpoints.dialects.table import LLAMA
from screener.checkpoints.dialects.translation import translate
from screener.checkpoints.formats.peft import apply_adapter
from screener.checkpoints.formats.rearranged import Interleaved, Transposed
from screener.checkpoints.formats.views import View
from screener.checkpoints.matrices import unwrapped
from screener.checkpoints.tensor import Tensor
from screener.core.errors import UnsupportedError
from screener.core.text import name_some
from screener.sources.files import Span

# DistributedDataParallel, PEFT and TRL's value-head model put these before every name.
_LEADING_WRAPPERS = ("module.", "base_model.model.", "pretrained_model.")
_HEADS = ("lm_head", "embed_out")
_ONE_EXPERT = re.compile(r"(.*\.experts)\.(\d{1,4})\.(gate|up|down)_proj\.weight")
_NANOGPT_LINEAR = re.compile(r".*\.(c_attn|c_proj|c_fc)\.weight")


@dataclass(frozen=True)
class Conversion:
    tensors: Mapping[str, Tensor]
    overrides: Mapping[str, Any]
    """Config values that the weights settle, since the config may have been written for others."""


def convert(checkpoint: Checkpoint) -> Conversion:
    """Adapters are merged and quantized layers expanded, lazily. No value is read yet."""
    weights, source = _in_floats(checkpoint), checkpoint.embeddings.input
    tensors = {_bare(name): tensor for name, tensor in weights.tensors.items()}
    overrides: dict[str, Any] = {}
    if source and source is checkpoint.embeddings.output:
        overrides["tie_word_embeddings"] = True
    if model_type(checkpoint.config).startswith("llama4"):
        tensors = _with_fused_experts(tensors)
    if weights.loads_by_name and not weights.adapter:
        return Conversion(tensors, overrides)

    if source and (head := checkpoint.embeddings.output):
        overrides = {"tie_word_embeddings": source is head}
        if source.shape == head.shape:
            overrides["vocab_size"] = source.shape[0]
        tensors = _without_owner(tensors, _bare(source.name))
    if _is_llama_dialect(tensors):
        tensors = _from_llama_dialect(tensors, checkpoint.config)
    elif weights.layout == "nanogpt":
        tensors = _from_nanogpt(tensors)
        overrides["activation_function"] = "gelu"  # GPT-2 itself uses an approximation.
    return Conversion(tensors, overrides)


def why_unmerged(weights: WeightSet) -> str | None:
    if weights.adapter and (unmerged := weights.adapter.unmerged):
        return f"the adapter's {name_some(unmerged, 3)} cannot be merged; probe a merged model"
    return None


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
    if _is_llama_dialect(inner) or any(n.partition(".")[0] in _HEADS for n in inner):
        return inner
    return _under(tensors, shared[:-1])


def _under(tensors: dict[str, Tensor], path: list[str]) -> dict[str, Tensor]:
    prefix = "".join(f"{part}." for part in path)
    return {name.removeprefix(prefix): t for name, t in tensors.items() if name.startswith(prefix)}


def _is_llama_dialect(tensors: Mapping[str, Tensor]) -> bool:
    return "tok_embeddings.weight" in tensors


def _from_llama_dialect(tensors: Mapping[str, Tensor], config: Config) -> dict[str, Tensor]:
    family = model_type(config)
    if family not in LLAMA.families:
        raise UnsupportedError(
            f"in this layout the probe runs {', '.join(LLAMA.families)} models, and not {family}"
        )
    return translate(tensors, LLAMA, config)


def _with_fused_experts(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Quantizers give each of Llama 4's experts its own layers. Its class wants them stacked."""
    fused, experts = dict(tensors), defaultdict[str, dict[tuple[int, bool], Tensor]](dict)
    for found in filter(None, map(_ONE_EXPERT.fullmatch, tensors)):
        block, number, part = found.groups()
        stack = f"{block}.{'down' if part == 'down' else 'gate_up'}_proj"
        experts[stack][int(number), part == "up"] = fused.pop(found[0])
    for name, by_place in experts.items():
        parts, count = [by_place[place] for place in sorted(by_place)], max(by_place)[0] + 1
        shape = (count, len(parts) // count * parts[0].shape[0], *parts[0].shape[1:])
        try:
            fused[name] = Transposed(Interleaved(parts, parts[0].size, shape))
        except ValueError as error:
            raise UnsupportedError(f"the experts in {name} cannot be stacked") from error
    return fused


def _from_nanogpt(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """GPT-2's names, but with transposed matrices, and with no biases unless they were chosen."""
    translated = dict(tensors)
    for name, tensor in tensors.items():
        if _NANOGPT_LINEAR.fullmatch(name):
            translated[name] = Transposed(tensor)
        if _NANOGPT_LINEAR.fullmatch(name) or re.search(r"\.ln_\w\.weight$", name):
            translated.setdefault(name.removesuffix("weight") + "bias", _ZeroBias(tensor))
    return translated


class _ZeroBias(View):
    def __init__(self, weight: Tensor) -> None:
        super().__init__(weight.name, weight)
        self.shape = weight.shape[:1]

    def read_spans(self, spans: Sequence[Span]) -> list[NDArray[Any]]:
        return [np.zeros(stop - start, np.float32) for start, stop in spans]
