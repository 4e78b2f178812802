"""Provides tensors that are read through others: slices, strided views and joined chunks."""

import itertools
import math
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided
from numpy.typing import NDArray

from screener.checkpoints.formats import limits
from screener.checkpoints.formats.headers import map_reads
from screener.checkpoints.formats.stored import FLOAT_TYPES, WIDTHS, read_type
from screener.checkpoints.tensor import Tensor
from screener.sources.files import File, Span

Shape = tuple[int, ...]
Box = tuple[Span, ...]
"""A span along each axis."""

_WORTH_SKIPPING = 2048  # Reading through a gap of this many elements is faster than a second read.

MIXTRAL_NAMES = {"gate_proj": "w1", "down_proj": "w2", "up_proj": "w3", "mlp": "block_sparse_moe"}


class View(Tensor):
    """Reads another tensor's values. Subclasses change them by overriding ``read_spans``."""

    def __init__(self, name: str, inner: Tensor) -> None:
        self.name, self.inner = name, inner
        self.shape, self.dtype = inner.shape, inner.dtype
        self.file, self.is_float = inner.file, inner.is_float

    @property
    def remote(self) -> bool:
        return self.inner.remote

    def read(self, start: int, stop: int) -> NDArray[Any]:
        return self.read_spans([(start, stop)])[0]

    def read_spans(self, spans: Sequence[Span]) -> list[NDArray[Any]]:
        return self.inner.read_spans(spans)


class DecodedView(View):
    """Values that can only be computed a whole block at a time, such as a quantized group."""

    block_size: int

    def read_spans(self, spans: Sequence[Span]) -> list[NDArray[Any]]:
        size = self.block_size
        with np.errstate(all="ignore"):  # A NaN in a scale is for the screening to report.
            blocks = self.decode([(start // size, -(-stop // size)) for start, stop in spans])
            return [v[a % size :][: b - a] for (a, b), v in zip(spans, blocks, strict=True)]

    @abstractmethod
    def decode(self, blocks: Sequence[Span]) -> Iterable[NDArray[Any]]:
        """Gives the flat values of each span of blocks."""


def opaque(tensor: Tensor) -> Tensor:
    """Marks a tensor as holding something other than the model's real values."""
    view = View(tensor.name, tensor)
    view.is_float = False
    return view


class StridedTensor(View):
    """A transposed, sliced or expanded view of a flat storage."""

    def __init__(self, name: str, storage: Tensor, shape: Shape, strides: Shape) -> None:
        super().__init__(name, storage)
        self.shape, self._strides = shape, strides

    def read_spans(self, spans: Sequence[Span]) -> list[NDArray[Any]]:
        # Encoded ones give floats.
        kind = read_type(self.dtype if self.dtype in WIDTHS else "float32")
        results = [np.empty(stop - start, kind) for start, stop in spans]
        for span, result in zip(spans, results, strict=True):
            for box, target in _boxes_of(self.shape, span, result):
                self._fill(box, target)
        return results

    def _fill(self, box: Box, target: NDArray[Any]) -> None:
        parts = list(self._dense_parts(box))
        stored = self.inner.read_spans([self._extent(part) for part in parts])
        for part, values in zip(parts, stored, strict=True):
            strides = [stride * values.itemsize for stride in self._strides]
            raw = as_strided(values.view(f"V{values.itemsize}"), _lengths(part), strides)
            target[_within(part, box)] = raw.view(values.dtype)

    def _extent(self, box: Box) -> Span:
        axes = list(zip(box, self._strides, strict=True))
        return (
            sum(start * stride for (start, _), stride in axes),
            sum((stop - 1) * stride for (_, stop), stride in axes) + 1,
        )

    def _dense_parts(self, box: Box) -> Iterator[Box]:
        """Halves the box until little of what would be read for it goes to waste."""
        first, last = self._extent(box)
        lengths = _lengths(box)
        if last - first <= 2 * math.prod(lengths) + _WORTH_SKIPPING:
            yield box
            return
        axis = max(range(len(box)), key=lambda a: self._strides[a] * (lengths[a] > 1))
        start, stop = box[axis]
        for half in ((start, (start + stop) // 2), ((start + stop) // 2, stop)):
            yield from self._dense_parts((*box[:axis], half, *box[axis + 1 :]))


class Window(View):
    """Consecutive values of another tensor, in a shape of their own."""

    def __init__(self, name: str, inner: Tensor, shape: Shape, start: int = 0) -> None:
        super().__init__(name, inner)
        self.shape, self._start = shape, start

    def read_spans(self, spans: Sequence[Span]) -> list[NDArray[Any]]:
        return self.inner.read_spans([(a + self._start, b + self._start) for a, b in spans])


def unstack_experts(stack: Tensor, block: str, projection: str) -> dict[str, Tensor]:
    """One projection of each of a block's experts, by the name of its module in transformers."""
    module = MIXTRAL_NAMES[projection] if block.endswith(MIXTRAL_NAMES["mlp"]) else projection
    return {f"{block}.experts.{n}.{module}": expert for n, expert in enumerate(unstack(stack))}


def unstack(tensor: Tensor) -> list[Tensor]:
    """Splits a stack of layers or experts along its first axis."""
    if len(tensor.shape) < 2 or not tensor.size:
        raise limits.damaged(tensor.file, f"{tensor.name} is not a stack of layers or experts")
    count, shape = tensor.shape[0], tensor.shape[1:]
    limits.enforce(tensor.file, f"parts of {tensor.name}", count, limits.MAX_STACKED)
    return [Window(tensor.name, tensor, shape, n * math.prod(shape)) for n in range(count)]


@dataclass(frozen=True, eq=False)
class Chunks:
    """The ranks' blocks of one tensor. They are kept in arrays, since there can be a million."""

    corners: NDArray[np.int64]
    shapes: NDArray[np.int64]
    """This and ``corners`` are both [chunks, axes]."""
    sources: Sequence[File]
    open: Callable[[int], Tensor]

    @classmethod
    def holding(cls, parts: Sequence[tuple[Tensor, Shape, File]]) -> "Chunks":
        """Builds them from open tensors, each given with its corner and its file."""
        tensors, corners, files = zip(*parts, strict=True)
        shapes = [tensor.shape for tensor in tensors]
        return cls(
            np.array(corners, np.int64), np.array(shapes, np.int64), files, tensors.__getitem__
        )

    def tile(self, shape: Shape) -> bool:
        """Checks that the chunks cover the shape exactly once, without comparing every pair.

        Each corner of a box gets the sign (−1)^k, where k counts the axes on which it is at the far
        end. If the boxes tile, the signs cancel at inner corners and leave only those of the whole.
        """
        if not len(self.corners) or self.corners.shape[1] != len(shape):
            return False
        starts = np.vstack([self.corners, np.zeros(len(shape), np.int64)])
        stops = np.vstack([self.corners + self.shapes, np.array(shape, np.int64)])
        split = ((starts != 0) | (stops != stops[-1])).any(axis=0)
        if not split.any():
            return len(self.corners) == 1
        if split.sum() > 4:  # Each kind of parallelism splits one axis.
            return False
        weights = np.append(np.ones(len(self.corners)), -1)
        sides = list(itertools.product([False, True], repeat=split.sum()))
        points = np.vstack([np.where(far, stops[:, split], starts[:, split]) for far in sides])
        signs = np.concatenate([weights * (-1) ** sum(far) for far in sides])
        same = np.unique(points, axis=0, return_inverse=True)[1].ravel()
        return not np.bincount(same, signs).any()


class ChunkedTensor(Tensor):
    """Joins chunks that tile ``grid``, which is the tensor's shape unless it was split flat."""

    def __init__(self, name: str, shape: Shape, dtype: str, chunks: Chunks, grid: Shape) -> None:
        self.name, self.shape, self.dtype = name, shape, dtype
        self.file, self.is_float = chunks.sources[0].name, dtype in FLOAT_TYPES
        self._chunks, self._grid = chunks, grid

    @property
    def remote(self) -> bool:
        return any(source.path is None for source in self._chunks.sources)

    def read(self, start: int, stop: int) -> NDArray[Any]:
        return self.read_spans([(start, stop)])[0]

    def read_spans(self, spans: Sequence[Span]) -> list[NDArray[Any]]:
        results = [np.zeros(stop - start, read_type(self.dtype)) for start, stop in spans]
        wanted: defaultdict[int, list[tuple[Span, NDArray[Any]]]] = defaultdict(list)
        for span, result in zip(spans, results, strict=True):
            for box, target in _boxes_of(self._grid, span, result):
                for number, shared, first in self._overlaps(box):
                    part = target[_within(shared, box)]
                    wanted[number].append(((first, first + part.size), part))

        def fill(number: int) -> None:
            stored = self._chunks.open(number).read_spans([span for span, _ in wanted[number]])
            for (_, part), values in zip(wanted[number], stored, strict=True):
                part[...] = values.reshape(part.shape)

        map_reads(fill, list(wanted), remote=len(wanted) > 1 and self.remote)
        return results

    def _overlaps(self, box: Box) -> Iterator[tuple[int, Box, int]]:
        """Yields each chunk that overlaps the box, the overlap, and its flat start in the chunk."""
        corners, shapes = self._chunks.corners, self._chunks.shapes
        first, last = np.array(box, np.int64).reshape(-1, 2).T
        starts, stops = np.maximum(corners, first), np.minimum(corners + shapes, last)
        for number in np.flatnonzero((starts < stops).all(axis=1)).tolist():
            shared = tuple(zip(starts[number].tolist(), stops[number].tolist(), strict=True))
            first_in_chunk = np.ravel_multi_index(starts[number] - corners[number], shapes[number])
            yield number, shared, int(first_in_chunk)


def _boxes(shape: Shape, start: int, stop: int) -> Iterator[Box]:
    """Splits a flat span into boxes: the end of a row, whole rows, and the start of a row."""
    if start < stop and not shape:
        yield ()
        return
    inner = math.prod(shape[1:])
    while start < stop:
        index, skipped = divmod(start, inner)
        whole = 0 if skipped else (stop - start) // inner
        if whole:
            yield ((index, index + whole), *((0, length) for length in shape[1:]))
            start += whole * inner
        else:
            end = min(inner, skipped + stop - start)
            yield from (((index, index + 1), *box) for box in _boxes(shape[1:], skipped, end))
            start += end - skipped


def _boxes_of(shape: Shape, span: Span, result: NDArray[Any]) -> Iterator[tuple[Box, NDArray[Any]]]:
    """Yields each box of a span, with the part of the result that it fills."""
    filled = 0
    for box in _boxes(shape, *span):
        lengths = _lengths(box)
        yield box, result[filled : filled + math.prod(lengths)].reshape(lengths)
        filled += math.prod(lengths)


def _lengths(box: Box) -> Shape:
    return tuple(stop - start for start, stop in box)


def _within(part: Box, box: Box) -> tuple[Any, ...]:
    slices = (slice(a - at, b - at) for (a, b), (at, _) in zip(part, box, strict=True))
    return (*slices, ...)  # The ellipsis keeps a scalar's result a view.
