"""Reads MLX models, which use transformers' names but stack experts and are often quantized."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from screener.checkpoints.checkpoint import WeightSet
from screener.checkpoints.config import Config, model_type
from screener.checkpoints.formats import limits
from screener.checkpoints.formats.codes import (
    FP4_PAIRS,
    Array,
    Quantized,
    as_floats,
    byte_table,
    look_up,
    scale,
)
from screener.checkpoints.formats.views import View, unstack_experts
from screener.checkpoints.tensor import Tensor
from screener.core.errors import UnsupportedError

LAYOUT = "mlx"
_STACKED = re.compile(r"(?P<block>.*)\.switch_mlp\.(?P<part>(?:gate|up|down)_proj)\.(?P<leaf>\w+)")
_BITS = {"affine": (2, 3, 4, 5, 6, 8), "mxfp4": (4,), "nvfp4": (4,), "mxfp8": (8,)}
_FP8 = "float8_e4m3fn"
# mlx-lm stores these families as transformers does, but renames, transposes or shifts the others.
_FAMILIES = (
    "apertus", "cohere", "cohere2", "ernie4_5", "exaone4", "gemma", "gemma2", "gemma3_text", "glm",
    "glm4", "glm4_moe", "gpt_bigcode", "granite", "helium", "llama", "mistral", "mixtral",
    "nemotron", "olmo2", "olmo3", "olmoe", "phi", "phi3", "qwen2", "qwen2_moe", "qwen3",
    "qwen3_moe", "seed_oss", "smollm3", "stablelm", "starcoder2",
)  # fmt: skip


def is_mlx(weights: WeightSet) -> bool:
    return weights.layout == LAYOUT or bool(_packed_names(weights.tensors))


def from_mlx(weights: WeightSet, config: Config) -> WeightSet:
    """Presents quantized layers as floats, and stacked experts as separate tensors."""
    tensors = dict(weights.tensors)
    for name in _packed_names(weights.tensors):
        module = name.removesuffix(".weight")
        scales, biases = tensors.pop(f"{module}.scales"), tensors.pop(f"{module}.biases", None)
        if biases is None and scales.is_float and weights.is_incomplete:
            del tensors[name]
        else:
            scheme = _scheme(module, config, tensors)
            tensors[name] = _quantized(tensors[name], scales, biases, *scheme)
    weights = replace(weights, layout=LAYOUT, tensors=with_separate_experts(tensors))
    if (family := model_type(config)) in _FAMILIES or not family:
        return weights
    reason = f"this MLX save cannot be run: screener does not map its {family:.60} models"
    return replace(weights, loads_by_name=False, unmapped=reason)


def with_separate_experts(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    unstacked: dict[str, Tensor] = {}
    for name, tensor in tensors.items():
        if (found := _STACKED.fullmatch(name)) is None or len(tensor.shape) != 3:
            unstacked[name] = tensor
            continue
        limits.enforce(tensor.file, "tensors", len(unstacked) + tensor.shape[0], limits.MAX_TENSORS)
        block, part, leaf = found.groups()
        for module, expert in unstack_experts(tensor, block, part).items():
            unstacked[f"{module}.{leaf}"] = View(f"{module}.{leaf}", expert)
    return unstacked


def _packed_names(tensors: Mapping[str, Tensor]) -> list[str]:
    words = (name for name, tensor in tensors.items() if tensor.dtype == "uint32")
    return [name for name in words if f"{name.removesuffix('.weight')}.scales" in tensors]


def _scheme(module: str, config: Config, tensors: Mapping[str, Tensor]) -> tuple[str, int, int]:
    """Reads the mode, bits and group size. Shapes cannot tell more bits from a wider layer."""
    stated = config.get("quantization")
    if isinstance(stated, dict) and f"{module}.global_scale" not in tensors:
        own = stated[module] if isinstance(stated.get(module), dict) else stated
        mode, bits, group = str(own.get("mode", "affine")), own.get("bits"), own.get("group_size")
        if type(bits) is int and type(group) is int and bits in _BITS.get(mode, ()):
            return mode, bits, group
    raise UnsupportedError(
        f"{module} is in a quantized MLX form that config.json does not state or screener does not "
        "read. Screen the float model."
    )


def _quantized(
    codes: Tensor, scales: Tensor, biases: Tensor | None, mode: str, bits: int, group: int
) -> Tensor:
    """Each row is a stream of codes, the lowest bits first. Each group of them has a scale."""
    *rows, groups = scales.shape or (0,)
    words = group * bits // 32
    fits = group > 0 and not group * bits % 32 and codes.shape == (*rows, groups * words)
    if mode == "affine":
        fits &= biases is not None and biases.shape == scales.shape and scales.is_float
    else:
        fits &= scales.dtype == "uint8"
    if not fits:
        raise limits.damaged(codes.file, f"{codes.name} is not quantized as config.json says")

    def decode(packed: Array, factors: Array, offsets: Array | None = None) -> Array:
        if mode == "affine":
            values = _unpack(packed, bits).astype(np.float32).reshape(-1, group)
        else:
            values = look_up(FP4_PAIRS if bits == 4 else byte_table(_FP8), packed)
        factors = look_up(byte_table(_FP8), factors) if mode == "nvfp4" else as_floats(factors)
        return scale(values, factors, group, None if offsets is None else as_floats(offsets))

    parts = [(codes, words), (scales, 1), *([(biases, 1)] if biases else [])]
    scheme = f"{mode}{bits}" if mode == "affine" else mode
    return Quantized(codes.name, (*rows, groups * group), scheme, group, parts, decode)


def _unpack(words: NDArray[Any], bits: int) -> NDArray[np.uint8]:
    """Eight codes fill a whole number of bytes, and none spans more than two."""
    packed = np.ascontiguousarray(words).view(np.uint8).reshape(-1, bits)
    codes = np.empty((len(packed), 8), np.uint8)
    for number in range(8):
        byte, shift = divmod(number * bits, 8)
        codes[:, number] = packed[:, byte] >> shift
        if shift + bits > 8:
            codes[:, number] |= packed[:, byte + 1] << 8 - shift
    codes &= (1 << bits) - 1
    return codes.ravel()
