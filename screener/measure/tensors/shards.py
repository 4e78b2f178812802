"""Finds matrices whose slices are alike, as when tensor-parallel ranks draw from one seed."""

from collections.abc import Iterator, Mapping
from statistics import median

import numpy as np
from numpy.typing import NDArray

from screener.checkpoints.tensor import Tensor
from screener.core.text import printable
from screener.measure.readings import Readings
from screener.measure.tensors import names

_METRIC = "slice_correlation"
# If all the slices are alike, so are these. A fused gate and up projection needs quarters.
_PARTS = (2, 3, 4)
_LAYERS, _MOST_MATRICES, _ROWS = 3, 24, 16
_FEWEST_VALUES, _ENOUGH_VALUES, _FEWEST_ROWS = 128, 1 << 16, 4


def record_slice_correlation(tensors: Mapping[str, Tensor], readings: Readings) -> None:
    """The median over a few layers' matrices, since two heads may well learn the same thing."""
    matrices = {
        name: tensor
        for name, tensor in sorted(tensors.items())
        if names.is_projection(name) and tensor.is_float and len(tensor.shape) == 2
    }
    numbers = sorted({names.layer_of(name) or 0 for name in matrices})
    chosen = numbers[:: len(numbers) // _LAYERS or 1][:_LAYERS]
    sampled = [name for name in matrices if names.layer_of(name) in chosen]
    found = {
        name: best
        for name in sampled[:: len(sampled) // _MOST_MATRICES or 1]
        if (best := max(_correlations(matrices[name]), default=None)) is not None
    }
    if found:
        usual = median(found.values())
        kinds = dict.fromkeys(names.kind_of(name) for name in found if found[name] >= usual)
        evidence = ", ".join(kind.removesuffix(".weight") for kind in kinds)
        readings.record(_METRIC, usual, evidence=printable(evidence))


def _correlations(matrix: Tensor) -> Iterator[float]:
    """Between the first two of so many equal slices, down the matrix and across it."""
    height, width = matrix.shape
    # These rows cross a network twice, so fewer are read where they are long.
    rows = min(_ROWS, height // max(_PARTS), max(_FEWEST_ROWS, _ENOUGH_VALUES // (width or 1)))
    if rows * width < _FEWEST_VALUES * max(_PARTS):
        return
    starts = [0, *(height // parts for parts in _PARTS if height % parts == 0)]
    first, *below = np.split(matrix.rows([(start, start + rows) for start in starts]), len(starts))
    across = [np.split(first, parts, axis=1)[:2] for parts in _PARTS if width % parts == 0]
    for one, other in [*((first, each) for each in below), *across]:
        if np.isfinite(cosine := _cosine(one, other)):
            yield cosine


def _cosine(one: NDArray[np.float32], other: NDArray[np.float32]) -> float:
    """Of their signs, less each column's usual one, so that no large column or offset rules it."""
    with np.errstate(all="ignore"):
        a, b = ((signs := np.sign(each)) - signs.mean(axis=0) for each in (one, other))
        return float(np.vdot(a, b) / (np.linalg.norm(a) * np.linalg.norm(b)))
