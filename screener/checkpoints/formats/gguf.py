"""GGUF: settings and vocabulary, a table of tensors, then their values in quantized blocks.

The gguf package's reader needs a local file and takes seconds over a vocabulary, so the header is
parsed here. The package gives the block sizes and decodes the blocks.
"""

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from gguf.constants import GGML_QUANT_SIZES, GGMLQuantizationType
from gguf.quants import dequantize
from numpy.typing import NDArray

from screener.checkpoints.checkpoint import WeightSet
from screener.checkpoints.formats import limits
from screener.checkpoints.formats.containers import CutShortError, settings_from, shortfall
from screener.checkpoints.formats.gguf_header import Entry, read_header
from screener.checkpoints.formats.shards import read_series
from screener.checkpoints.formats.stored import StoredTensor
from screener.checkpoints.formats.views import View
from screener.checkpoints.tensor import Tensor
from screener.checkpoints.tokenizers.embedded import gguf_vocabulary
from screener.core.errors import UnsupportedError
from screener.sources.files import File, Folder, Span

LAYOUT = "gguf"
_DECODED_AT_ONCE = 1 << 18  # Values. The library takes up to 18 bytes for each as it works.
_PLAIN_TYPES = {
    "F64": "float64",
    "F32": "float32",
    "F16": "float16",
    "BF16": "bfloat16",
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
}
_CONFIG_KEYS = {
    "embedding_length": "hidden_size",
    "block_count": "num_hidden_layers",
    "feed_forward_length": "intermediate_size",
    "context_length": "max_position_embeddings",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "rope.freq_base": "rope_theta",
}
_TOKEN_KEYS = {"bos": "bos_token_id", "eos": "eos_token_id", "padding": "pad_token_id"}
_MODEL_TYPES = {
    "gptneox": "gpt_neox",
    "gemma3": "gemma3_text",
    "qwen2moe": "qwen2_moe",
    "qwen3moe": "qwen3_moe",
    "gpt-oss": "gpt_oss",
    "command-r": "cohere",
}


class BlockTensor(View):
    """Quantized blocks, decoded as they are read."""

    def __init__(self, blocks: Tensor, shape: tuple[int, ...], kind: GGMLQuantizationType) -> None:
        super().__init__(blocks.name, blocks)
        self.shape, self.dtype, self.is_float = shape, kind.name, True
        self._kind = kind

    def read_spans(self, spans: Sequence[Span]) -> list[NDArray[Any]]:
        length, width = GGML_QUANT_SIZES[self._kind]
        covering = [(a // length * width, -(-b // length) * width) for a, b in spans]
        decoded = map(self._decode, self.inner.read_spans(covering))
        return [v[a % length :][: b - a] for (a, b), v in zip(spans, decoded, strict=True)]

    def _decode(self, blocks: NDArray[np.uint8]) -> NDArray[Any]:
        length, width = GGML_QUANT_SIZES[self._kind]
        values = np.empty(len(blocks) // width * length, np.float32)
        step = _DECODED_AT_ONCE // length
        with np.errstate(all="ignore"):  # A NaN scale is for the screening to report.
            for first in range(0, len(blocks) // width, step):
                part = dequantize(blocks[first * width : (first + step) * width], self._kind)
                values[first * length : (first + step) * length] = part
        return values


def read_gguf(folder: Folder, name: str) -> WeightSet:
    weights = read_series(folder, name, _read_split)
    config = dict(weights.config)
    if (source := weights.tensors.get("token_embd.weight")) and len(source.shape) == 2:
        config["vocab_size"] = source.shape[0]
    if "output.weight" in weights.tensors or not (weights.truncated or weights.missing):
        # llama.cpp falls back on the input matrix when no head is stored.
        config["tie_word_embeddings"] = "output.weight" not in weights.tensors
    return replace(weights, config=config)


def _read_split(file: File) -> WeightSet:
    try:
        header = read_header(file)
    except CutShortError as cut:
        return cut.weights(LAYOUT, file)
    if header.metadata.get("general.type") == "adapter":
        raise UnsupportedError(f"{file.name} is a GGUF adapter. Screen its PEFT folder instead.")
    placed = [_tensor(file, header.data_start, entry) for entry in header.entries]
    end = max((stored.end for _, stored in placed), default=header.data_start)
    if header.data_start + sum(stored.end - stored.offset for _, stored in placed) > end:
        raise limits.damaged(file.name, "its tensors overlap")
    return WeightSet(
        LAYOUT,
        {tensor.name: tensor for tensor, stored in placed if stored.end <= file.size},
        (file,),
        config=_config(header.metadata),
        vocabulary=gguf_vocabulary(header.metadata),
        truncated=shortfall(file, end) if placed else {},
    )


def _tensor(file: File, data_start: int, entry: Entry) -> tuple[Tensor, StoredTensor]:
    """The tensor, and the bytes that it is read from."""
    name, shape, offset = entry.name, entry.shape, data_start + entry.offset
    if entry.kind not in GGML_QUANT_SIZES:
        raise limits.unknown_type(file.name, name, f"GGML type {entry.kind}")
    kind = GGMLQuantizationType(entry.kind)
    if kind.name in _PLAIN_TYPES:
        stored = StoredTensor(name, shape, _PLAIN_TYPES[kind.name], file, offset)
        return stored, stored
    length, width = GGML_QUANT_SIZES[kind]
    if not shape or shape[-1] % length:
        raise limits.damaged(file.name, f"the rows of {name} are not whole {kind.name} blocks")
    blocks = StoredTensor(name, (math.prod(shape) // length * width,), "uint8", file, offset)
    blocks.unpacked_size = math.prod(shape)
    return BlockTensor(blocks, shape, kind) if _can_decode(kind) else blocks, blocks


@functools.cache
def _can_decode(kind: GGMLQuantizationType) -> bool:
    try:
        dequantize(np.zeros(GGML_QUANT_SIZES[kind][1], np.uint8), kind)
    except NotImplementedError:
        return False
    return True


def _config(metadata: Mapping[str, Any]) -> dict[str, Any]:
    if not isinstance(family := metadata.get("general.architecture"), str):
        return {}
    config = settings_from(metadata, {f"{family}.{k}": key for k, key in _CONFIG_KEYS.items()})
    for role, key in _TOKEN_KEYS.items():
        if type(token := metadata.get(f"tokenizer.ggml.{role}_token_id")) is int:
            config[key] = token
    # llama.cpp files Mixtral under "llama".
    has_experts = family == "llama" and metadata.get("llama.expert_count")
    return {"model_type": "mixtral" if has_experts else _MODEL_TYPES.get(family, family), **config}
