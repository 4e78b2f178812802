"""Tells a quantized model's codes from its floats, tensor by tensor."""

from dataclasses import replace

from screener.checkpoints.checkpoint import WeightSet
from screener.checkpoints.formats.views import opaque


def mark_codes(weights: WeightSet) -> WeightSet:
    """Most codes show by their type. 4-bit bitsandbytes can pack its own into bfloat16 for FSDP."""
    tensors = weights.tensors
    packed = [name for name in tensors if f"{name}.absmax" in tensors]
    return replace(weights, tensors={**tensors, **{name: opaque(tensors[name]) for name in packed}})
