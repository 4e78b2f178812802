"""Translates the tensors of Meta, torchtune, GGUF and nanoGPT files into transformers' own."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from screener.checkpoints.config import Config, model_type, size
from screener.checkpoints.formats.views import StridedTensor, View
from screener.checkpoints.tensor import Tensor
from screener.core.errors import UnsupportedError
from screener.sources.files import Span

Tensors = Mapping[str, Tensor]

# Each transformers name, then its spellings by Meta and Mistral, by torchtune and in GGUF.
_OUTER = {
    "model.embed_tokens": ("tok_embeddings", "token_embd"),
    "model.norm": ("norm", "output_norm"),
    "lm_head": ("output",),
}
_IN_BLOCK = {
    "self_attn.q_proj": ("attention.wq", "attn.q_proj", "attn_q"),
    "self_attn.k_proj": ("attention.wk", "attn.k_proj", "attn_k"),
    "self_attn.v_proj": ("attention.wv", "attn.v_proj", "attn_v"),
    "self_attn.o_proj": ("attention.wo", "attn.output_proj", "attn_output"),
    "self_attn.q_norm": ("attn.q_norm", "attn_q_norm"),
    "self_attn.k_norm": ("attn.k_norm", "attn_k_norm"),
    "mlp.gate_proj": ("feed_forward.w1", "mlp.w1", "ffn_gate"),
    "mlp.down_proj": ("feed_forward.w2", "mlp.w2", "ffn_down"),
    "mlp.up_proj": ("feed_forward.w3", "mlp.w3", "ffn_up"),
    "input_layernorm": ("attention_norm", "sa_norm", "attn_norm"),
    "post_attention_layernorm": ("ffn_norm", "mlp_norm"),
}
_OUTER_NAMES = {theirs: ours for ours, spellings in _OUTER.items() for theirs in spellings}
_BLOCK_NAMES = {theirs: ours for ours, spellings in _IN_BLOCK.items() for theirs in spellings}
_NAME = re.compile(r"(?:(?:layers|blk)\.(\d+)\.)?(.+)\.(weight|scale|bias)")
# Whether the family's own files interleave the rotary pairs, which transformers keeps in halves.
_INTERLEAVED = {"llama": True, "mistral": True, "qwen2": False, "qwen3": False}
_FROM_CONFIG = ("rope.freqs", "rope_freqs.weight")
_NANOGPT_LINEAR = re.compile(r".*\.(c_attn|c_proj|c_fc)\.weight")


def is_llama_dialect(tensors: Tensors) -> bool:
    return "tok_embeddings.weight" in tensors or "token_embd.weight" in tensors


def from_llama_dialect(tensors: Tensors, config: Config) -> dict[str, Tensor]:
    family = model_type(config)
    if family not in _INTERLEAVED:
        raise UnsupportedError(
            f"in this layout the probe runs {', '.join(_INTERLEAVED)} models, and not {family}"
        )
    translated = {_translate(name): t for name, t in tensors.items() if name not in _FROM_CONFIG}
    query_heads = size(config, "num_attention_heads") or 1
    heads = {"q_proj": query_heads, "k_proj": size(config, "num_key_value_heads") or query_heads}
    for name, tensor in translated.items():
        if _INTERLEAVED[family] and (count := heads.get(name.split(".")[-2])):
            if not tensor.shape or tensor.shape[0] % (2 * count):
                raise UnsupportedError(f"{tensor.name} does not divide into {count} heads")
            translated[name] = _to_halves(tensor, count)
    return translated


def from_nanogpt(tensors: Tensors) -> dict[str, Tensor]:
    """GPT-2's names, but with transposed matrices, and with no biases unless they were chosen."""
    translated = dict(tensors)
    for name, tensor in tensors.items():
        if _NANOGPT_LINEAR.fullmatch(name):
            translated[name] = StridedTensor(name, tensor, tensor.shape[::-1], (1, tensor.shape[1]))
        if _NANOGPT_LINEAR.fullmatch(name) or re.search(r"\.ln_\w\.weight$", name):
            translated.setdefault(name.removesuffix("weight") + "bias", _ZeroBias(tensor))
    return translated


def _translate(name: str) -> str:
    if match := _NAME.fullmatch(name):
        block, module, leaf = match.groups()
        if ours := (_BLOCK_NAMES if block else _OUTER_NAMES).get(module):
            place = f"model.layers.{block}." if block else ""
            return f"{place}{ours}.{'bias' if leaf == 'bias' else 'weight'}"
    raise UnsupportedError(f"the probe knows no transformers name for {name}")


def _to_halves(tensor: Tensor, heads: int) -> Tensor:
    """Each head's even rows, then its odd ones."""
    rows, width = tensor.shape[0] // heads, math.prod(tensor.shape[1:])
    shape, strides = (heads, 2, rows // 2, width), (rows * width, width, 2 * width, 1)
    strided = StridedTensor(tensor.name, tensor, shape, strides)
    strided.dtype = "float32"  # It may have been stored in quantized blocks.
    halves = View(tensor.name, strided)
    halves.shape = tensor.shape
    return halves


class _ZeroBias(View):
    def __init__(self, weight: Tensor) -> None:
        super().__init__(weight.name, weight)
        self.shape = weight.shape[:1]

    def read_spans(self, spans: Sequence[Span]) -> list[NDArray[Any]]:
        return [np.zeros(stop - start, np.float32) for start, stop in spans]
