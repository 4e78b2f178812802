"""Reads a tensor whose elements are contiguous in one file."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from screener.checkpoints.tensor import Tensor
from screener.sources.files import File, Span

FLOAT_TYPES = ("float64", "float32", "float16", "bfloat16")
"""The 8-bit floats are left out, because they are codes that mean nothing without their scales."""
_SMALL_FLOATS = ("e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu")
WIDTHS = {
    **{name: np.dtype(name).itemsize for name in ("float64", "float32", "float16", "bool")},
    **{f"{kind}{bits}": bits // 8 for kind in ("int", "uint") for bits in (8, 16, 32, 64)},
    **{f"float8_{kind}": 1 for kind in _SMALL_FLOATS},
    "bfloat16": 2,
    "complex64": 8,
    "complex128": 16,
}
"""The bytes in an element of each type, by the name that numpy and torch share for it."""

TYPE_NAMES = {
    "F64": "float64",
    "F32": "float32",
    "F16": "float16",
    "BF16": "bfloat16",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
    "C64": "complex64",
    "BOOL": "bool",
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
}
"""The same names, by the codes that safetensors and GGUF use."""


def read_type(dtype: str) -> np.dtype[Any]:
    """Returns the type of the arrays that are read from a tensor stored as ``dtype``."""
    if dtype.startswith("float8"):
        import ml_dtypes  # This takes longer to import than a small model takes to screen.

        small: np.dtype[Any] = np.dtype(getattr(ml_dtypes, dtype))
        return small
    return np.dtype("float32" if dtype == "bfloat16" else dtype)


def _decode(data: bytes, dtype: str) -> NDArray[Any]:
    if dtype == "bfloat16":  # A bfloat16 is the upper half of a float32.
        return np.left_shift(np.frombuffer(data, np.uint16), 16, dtype=np.uint32).view(np.float32)
    return np.frombuffer(data, read_type(dtype))


@dataclass(eq=False)
class StoredTensor(Tensor):
    name: str
    shape: tuple[int, ...]
    dtype: str
    source: File
    offset: int
    """The position of the first element, in bytes from the origin."""
    origin: Callable[[], int] = lambda: 0
    """Gives a zip member's position in its file. It is lazy because finding that costs a read."""

    def __post_init__(self) -> None:
        self.file = self.source.name
        self.is_float = self.dtype in FLOAT_TYPES

    @property
    def remote(self) -> bool:
        return self.source.path is None

    @property
    def end(self) -> int:
        return self.offset + self.size * WIDTHS[self.dtype]

    def read(self, start: int, stop: int) -> NDArray[Any]:
        return _decode(self.source.read(*self._bytes(start, stop)), self.dtype)

    def read_spans(self, spans: Sequence[Span]) -> list[NDArray[Any]]:
        return [_decode(part, self.dtype) for part in self.stored_bytes(spans)]

    def stored_bytes(self, spans: Sequence[Span]) -> list[bytes]:
        return self.source.read_spans([self._bytes(*span) for span in spans])

    def flat_part(self, start: int, length: int) -> "StoredTensor":
        offset = self.offset + start * WIDTHS[self.dtype]
        return replace(self, shape=(length,), offset=offset)

    def _bytes(self, start: int, stop: int) -> Span:
        if not 0 <= start <= stop <= self.size:
            raise IndexError(f"{self.name} has no elements {start} to {stop}")
        width = WIDTHS[self.dtype]
        first = self.origin() + self.offset
        return first + start * width, first + stop * width
