"""Translates the tensors of Meta, torchtune, GGUF and nanoGPT files into transformers' own."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from screener.checkpoints.config import Config, model_type
from screener.checkpoints.dialects.table import LLAMA
from screener.checkpoints.dialects.translation import translate
from screener.checkpoints.formats.views import View, transposed
from screener.checkpoints.tensor import Tensor
from screener.core.errors import UnsupportedError
from screener.sources.files import Span

Tensors = Mapping[str, Tensor]

_NANOGPT_LINEAR = re.compile(r".*\.(c_attn|c_proj|c_fc)\.weight")


def is_llama_dialect(tensors: Tensors) -> bool:
    return "tok_embeddings.weight" in tensors or "token_embd.weight" in tensors


def from_llama_dialect(tensors: Tensors, config: Config) -> dict[str, Tensor]:
    family = model_type(config)
    if family not in LLAMA.families:
        raise UnsupportedError(
            f"in this layout the probe runs {', '.join(LLAMA.families)} models, and not {family}"
        )
    return translate(tensors, LLAMA, config)


def from_nanogpt(tensors: Tensors) -> dict[str, Tensor]:
    """GPT-2's names, but with transposed matrices, and with no biases unless they were chosen."""
    translated = dict(tensors)
    for name, tensor in tensors.items():
        if _NANOGPT_LINEAR.fullmatch(name):
            translated[name] = transposed(tensor)
        if _NANOGPT_LINEAR.fullmatch(name) or re.search(r"\.ln_\w\.weight$", name):
            translated.setdefault(name.removesuffix("weight") + "bias", _ZeroBias(tensor))
    return translated


class _ZeroBias(View):
    def __init__(self, weight: Tensor) -> None:
        super().__init__(weight.name, weight)
        self.shape = weight.shape[:1]

    def read_spans(self, spans: Sequence[Span]) -> list[NDArray[Any]]:
        return [np.zeros(stop - start, np.float32) for start, stop in spans]
