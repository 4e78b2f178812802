"""Applies an adapter's update to a base matrix, for only the rows that are read."""

import functools
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from screener.checkpoints.formats.views import DecodedView
from screener.checkpoints.tensor import Tensor
from screener.sources.files import Span

Matrix = NDArray[np.float32]
Loader = Callable[[Tensor], Matrix]

_BLOCK_ELEMENTS = 1 << 22
_MAX_KEPT_ELEMENTS = 1 << 24  # This is 64 MB, or rank 64 over the largest common vocabulary.


def make_loader() -> Loader:
    """The loader caches the factors of the few matrices being read, not of the whole adapter."""

    @functools.lru_cache(maxsize=8)
    def load(tensor: Tensor) -> Matrix:
        return tensor.read(0, tensor.size).astype(np.float32, copy=False).reshape(tensor.shape)

    return load


@dataclass(frozen=True)
class LowRank:
    """The change ``scale · B · A``, for a layer that is stored [out, in] unless ``transposed``."""

    a: Tensor
    b: Tensor
    scale: float
    transposed: bool
    magnitude: Tensor | None
    """DoRA's magnitude for each output. An embedding's outputs are its columns, not its tokens."""


class _Adapted(DecodedView):
    def __init__(self, name: str, base: Tensor, change: Tensor, load: Loader) -> None:
        super().__init__(name, base)
        self.dtype, self.file, self.block_size = "float32", change.file, base.shape[1]
        self._change, self._load = change, load

    @property
    def remote(self) -> bool:
        return self.inner.remote or self._change.remote

    def decode(self, blocks: Sequence[Span]) -> Iterator[NDArray[Any]]:
        width = self.block_size
        stored = self.inner.read_spans([(a * width, b * width) for a, b in blocks])
        for (first, _), values in zip(blocks, stored, strict=True):
            yield self._adapt(values.astype(np.float32).reshape(-1, width), first).ravel()

    @abstractmethod
    def _adapt(self, rows: Matrix, first: int) -> Matrix: ...


class LoraTensor(_Adapted):
    def __init__(self, name: str, base: Tensor, change: LowRank, load: Loader) -> None:
        super().__init__(name, base, change.b, load)
        self.low_rank = change
        self._column_norms = functools.cache(self._measure_columns)

    def _adapt(self, rows: Matrix, first: int) -> Matrix:
        rows = self._add_change(rows, first)
        if self.low_rank.magnitude is None:
            return rows
        magnitude = self._load(self.low_rank.magnitude)
        if self.low_rank.transposed:
            rows *= magnitude / self._column_norms()
        else:
            rows *= (magnitude[first : first + len(rows)] / np.linalg.norm(rows, axis=1))[:, None]
        return rows

    def _add_change(self, rows: Matrix, first: int) -> Matrix:
        change = self.low_rank
        right = self._load(change.b).T if change.transposed else self._load(change.a)
        rows += (change.scale * self._left_rows(first, first + len(rows))) @ right
        return rows

    def _left_rows(self, first: int, stop: int) -> Matrix:
        """An embedding's factor has values for every token, and can be too large to keep."""
        change = self.low_rank
        factor = change.a if change.transposed else change.b
        if factor.size <= _MAX_KEPT_ELEMENTS:
            whole = self._load(factor)
            return (whole.T if change.transposed else whole)[first:stop]
        if not change.transposed:
            return factor.rows([(first, stop)])
        starts = range(0, factor.size, factor.shape[1])
        return np.array(factor.read_spans([(s + first, s + stop) for s in starts]), np.float32).T

    def _measure_columns(self) -> NDArray[np.float64]:
        count, width = self.shape
        squares, step = np.zeros(width), max(1, _BLOCK_ELEMENTS // width)
        for first in range(0, count, step):
            rows = self._add_change(self.inner.rows([(first, min(first + step, count))]), first)
            squares += np.square(rows).sum(axis=0, dtype=np.float64)
        return np.sqrt(squares)


class ReplacedRows(_Adapted):
    """Applies PEFT's trainable tokens. PEFT calls them a delta, but they replace their rows."""

    def __init__(
        self, name: str, base: Tensor, rows: Tensor, ids: Sequence[int], load: Loader
    ) -> None:
        super().__init__(name, base, rows, load)
        self._ids = np.array(ids, dtype=np.int64)

    def _adapt(self, rows: Matrix, first: int) -> Matrix:
        inside = (self._ids >= first) & (self._ids < first + len(rows))
        rows[self._ids[inside] - first] = self._load(self._change)[inside]
        return rows
