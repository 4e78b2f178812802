"""Megatron's ``torch_dist``: a distributed checkpoint whose layers usually share one tensor."""

import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from screener.checkpoints.checkpoint import WeightSet
from screener.checkpoints.documents import read_yaml
from screener.checkpoints.formats import limits
from screener.checkpoints.formats.archives import open_archive
from screener.checkpoints.formats.pickles import attributes, entries
from screener.checkpoints.formats.state_dicts import saved_step
from screener.checkpoints.formats.views import View, Window, unstack
from screener.checkpoints.tensor import Tensor
from screener.sources.files import Folder

LAYOUT = "megatron"
_SIGN = re.compile(
    r"(.*\.)?(decoder\.layers\..*linear_(qkv|fc1)\..*|embedding\.word_embeddings\.weight)"
)
_STACKED = re.compile(r"(.*\b(?:de|en)coder\.layers)\.(\D.*)")
_VOCABULARY = ("embedding.word_embeddings.weight", "output_layer.weight")


def is_megatron(weights: WeightSet, folder: Folder) -> bool:
    return "common.pt" in folder.files or any(map(_SIGN.fullmatch, weights.tensors))


def from_torch_dist(
    weights: WeightSet, objects: Mapping[str, Callable[[], Any]], folder: Folder
) -> WeightSet:
    """With a tensor for each layer, under Megatron's names."""
    common = _common_state(objects, folder)
    arguments = attributes(common.get("args")) or _bridge_arguments(folder)
    # With a real tokenizer, Megatron pads that one's length, whatever vocab_size says.
    rows = arguments.get("tokenizer_type") in (None, "NullTokenizer") and arguments.get(
        "vocab_size"
    )
    tensors: dict[str, Tensor] = {}
    for stored, tensor in weights.tensors.items():
        name = re.sub(r"(?<=layer_norm)_", ".", stored.removeprefix("module."))  # NeMo's prefix.
        if name.endswith("_extra_state"):
            continue
        if stacked := _STACKED.fullmatch(name):
            layers = unstack(tensor)
            tensors |= {f"{stacked[1]}.{n}.{stacked[2]}": layer for n, layer in enumerate(layers)}
            limits.enforce(".metadata", "tensors", len(tensors), limits.MAX_TENSORS)
        else:
            tensors[name] = _unpadded(tensor, rows) if name in _VOCABULARY else tensor
    named = {name: View(name, tensor) for name, tensor in tensors.items()}
    return replace(
        weights, layout=LAYOUT, tensors=named, arguments=arguments, step=saved_step(common)
    )


def _common_state(objects: Mapping[str, Callable[[], Any]], folder: Folder) -> dict[Any, Any]:
    """Up to 0.18 it is a file of its own."""
    if "common.pt" in folder.files:
        return entries(open_archive(folder.files["common.pt"]).root)
    read = objects.get("common_state/shard_0_1")
    return entries(state[0]) if read and isinstance(state := read(), list) and state else {}


def _bridge_arguments(folder: Folder) -> dict[str, Any]:
    model = read_yaml(folder, "run_config.yaml").get("model")
    return entries(model) | entries(entries(model).get("transformer"))


def _unpadded(matrix: Tensor, rows: object) -> Tensor:
    if type(rows) is int and len(matrix.shape) == 2 and 0 < rows < matrix.shape[0]:
        return Window(matrix.name, matrix, (rows, matrix.shape[1]))
    return matrix
