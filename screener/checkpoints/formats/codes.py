"""What every quantized format shares: blocks of codes, tables of their values, and scales."""

from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from screener.checkpoints.formats.stored import read_type
from screener.checkpoints.formats.views import DecodedView
from screener.checkpoints.tensor import Tensor
from screener.sources.files import Span

Array = NDArray[Any]

FP4_VALUES = np.array([sign * v for sign in (1, -1) for v in (0, 0.5, 1, 1.5, 2, 3, 4, 6)], "f4")
_DECODED_AT_ONCE = 1 << 16  # The arrays in between then stay in the processor's cache.


class Quantized(DecodedView):
    """Floats that are decoded, a few blocks at a time, from the stored tensors that hold them."""

    def __init__(
        self,
        name: str,
        shape: tuple[int, ...],
        scheme: str,
        block_size: int,
        parts: Sequence[tuple[Tensor, int]],
        decode: Callable[..., Array],
    ) -> None:
        """Each of the ``parts`` comes with how many of its elements belong to one block.

        ``decode`` gets one [blocks, elements] array for each, and returns those blocks' values.
        Raises ValueError if the parts do not fill the shape.
        """
        super().__init__(name, parts[0][0])
        self.shape, self.dtype, self.is_float = shape, scheme, True
        self.block_size, self._parts, self._decode = block_size, parts, decode
        blocks = -(-self.size // block_size)
        if any(-(-tensor.size // each) != blocks for tensor, each in parts):
            raise ValueError("the codes do not fill the shape")

    def decode(self, blocks: Sequence[Span]) -> Iterator[Array]:
        step = max(1, _DECODED_AT_ONCE // self.block_size)
        for stored in zip(*(_read(*part, blocks) for part in self._parts), strict=True):
            values = np.empty((len(stored[0]), self.block_size), np.float32)
            for at in range(0, len(values), step):
                decoded = self._decode(*(each[at : at + step] for each in stored))
                values[at : at + step] = decoded.reshape(-1, self.block_size)
            yield values.ravel()


def _read(tensor: Tensor, each: int, blocks: Sequence[Span]) -> Iterator[Array]:
    """A last block that is short is filled with zeros."""
    spans = [(min(a * each, tensor.size), min(b * each, tensor.size)) for a, b in blocks]
    for values in tensor.read_spans(spans):
        if short := -len(values) % each:
            values = np.pad(values, (0, short))
        yield values.reshape(-1, each)


def nibble_table(values: Array, *, high_first: bool = False) -> Array:
    """The two values in each byte, given those of the sixteen codes."""
    low, high = (np.asarray(values, np.float32)[np.arange(256) >> shift & 15] for shift in (0, 4))
    return np.stack([high, low] if high_first else [low, high], axis=1)


FP4_PAIRS = nibble_table(FP4_VALUES)
POWERS_OF_TWO = np.append(np.exp2(np.arange(255) - 127.0), np.nan).astype(np.float32)
"""The value of each E8M0 scale."""


@cache
def byte_table(dtype: str) -> Array:
    """The value of each byte, read as an 8-bit float or integer."""
    return np.arange(256, dtype=np.uint8).view(read_type(dtype)).astype(np.float32)


def look_up(table: Array, codes: Array) -> Array:
    """Replaces each byte of each row by its value or its pair of values."""
    entries = table.view(np.uint64).ravel() if table.ndim == 2 else table
    found: Array = entries.take(np.ascontiguousarray(codes).view(np.uint8), mode="clip")
    return found.view(np.float32)


def as_floats(scales: Array) -> Array:
    """Scales that are plain bytes are exponents of two."""
    if scales.itemsize > 1:
        return scales.astype(np.float32, copy=False)
    is_exponent = scales.dtype == np.uint8
    return look_up(POWERS_OF_TWO if is_exponent else byte_table(scales.dtype.name), scales)


def scale(values: Array, scales: Array, group: int, offsets: Array | None = None) -> Array:
    """Each ``group`` of a row's values times its scale, plus its offset. Changes ``values``."""
    width = values.shape[-1]
    values *= scales if group >= width else scales.repeat(group, axis=-1)[..., :width]
    if offsets is not None:
        values += offsets.repeat(group, axis=-1)[..., :width]
    return values
