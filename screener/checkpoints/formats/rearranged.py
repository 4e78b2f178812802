"""Tensors whose values are stored in another order: transposed, or dealt out among several."""

import threading
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from screener.checkpoints.formats.stored import WIDTHS, read_type
from screener.checkpoints.formats.views import DecodedView, View
from screener.checkpoints.tensor import Tensor
from screener.sources.files import Span

_BAND_ROWS, _READ_AT_ONCE = 64, 1 << 20
_MOST_HELD = 24  # Eight threads may each be reading codes, zero points and scales.


class Transposed(DecodedView):
    """A matrix, or a stack of them, with the last two axes swapped.

    Each row needs a value from every stored row. So one matrix is read whole, and held until all
    its rows have been asked for.
    """

    def __init__(self, stored: Tensor) -> None:
        super().__init__(stored.name, stored)
        *count, self.block_size, self._height = stored.shape
        self.shape = (*count, self._height, self.block_size)

    def decode(self, blocks: Sequence[Span]) -> list[NDArray[Any]]:
        return [self._rows(*span) for span in blocks]

    def _rows(self, first: int, stop: int) -> NDArray[Any]:
        parts = []
        while first < stop:
            number, start = divmod(first, self._height)
            rows = slice(start, min(start + stop - first, self._height))
            held = _hold(self, number, self._height)
            with held.lock:
                if held.values is None:
                    held.values = self._matrix(number)
                held.unread[rows] = False
            parts.append(held.values[rows].ravel())
            first += rows.stop - start
        return parts[0] if len(parts) == 1 else np.concatenate([*parts, _empty(self, 0)])

    def _matrix(self, number: int) -> NDArray[Any]:
        height, width = self._height, self.block_size
        matrix, origin = _empty(self, (height, width)), number * height * width
        step = max(1, _READ_AT_ONCE // height // _BAND_ROWS) * _BAND_ROWS
        for first in range(0, width, step):
            stop = min(first + step, width)
            stored = self.inner.read(origin + first * height, origin + stop * height)
            for at in range(first, stop, _BAND_ROWS):  # A band of rows stays in the cache.
                band = stored.reshape(-1, height)[at - first : at - first + _BAND_ROWS]
                matrix[:, at : at + len(band)] = band.T
        matrix.flags.writeable = False
        return matrix


@dataclass
class _Held:
    number: int
    unread: NDArray[np.bool_]
    values: NDArray[Any] | None = None
    lock: threading.Lock = field(default_factory=threading.Lock)


_held: WeakKeyDictionary[Transposed, list[_Held]] = WeakKeyDictionary()
_holding = threading.Lock()


def _hold(tensor: Transposed, number: int, rows: int) -> _Held:
    """Taking up a matrix lets go of those that have been read to the end, and of the oldest."""
    with _holding:
        if found := next((h for h in _held.get(tensor, ()) if h.number == number), None):
            return found
        unfinished = [(t, h) for t, some in _held.items() for h in some if h.unread.any()]
        kept = [*unfinished[-_MOST_HELD:], (tensor, _Held(number, np.ones(rows, bool)))]
        _held.clear()
        for owner, held in kept:
            _held.setdefault(owner, []).append(held)
        return held


class Interleaved(View):
    """Takes ``run`` values from each of several tensors of one size in turn."""

    def __init__(self, parts: Sequence[Tensor], run: int, shape: tuple[int, ...]) -> None:
        super().__init__(parts[0].name, parts[0])
        self.shape, self._parts, self._run = shape, parts, run
        if not run or any(part.size % run or part.size * len(parts) != self.size for part in parts):
            raise ValueError("the parts do not fill the shape")
        if any(part.dtype != self.dtype for part in parts):
            self.dtype = "float32"

    def read_spans(self, spans: Sequence[Span]) -> list[NDArray[Any]]:
        return [self._read(*span) for span in spans]

    def _read(self, start: int, stop: int) -> NDArray[Any]:
        run, count, values = self._run, len(self._parts), _empty(self, stop - start)
        runs = range(start // run, -(-stop // run))
        for own in (runs[n::count] for n in range(min(count, len(runs)))):
            edges = [(max(n * run, start), min((n + 1) * run, stop)) for n in own]
            first = own[0] // count * run + edges[0][0] - own[0] * run
            rest = self._parts[own[0] % count].read(first, first + sum(b - a for a, b in edges))
            for a, b in edges:
                values[a - start : b - start], rest = rest[: b - a], rest[b - a :]
        return values


def _empty(tensor: Tensor, shape: int | tuple[int, ...]) -> NDArray[Any]:
    return np.empty(shape, read_type(tensor.dtype if tensor.dtype in WIDTHS else "float32"))
