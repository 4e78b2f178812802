"""Summarizes a tensor by its segments, which are runs of LENGTH values.

A sketch is a short linear projection, and distances between sketches estimate those between the
weights. A profile holds a few numbers that tell the values from zeros, noise and garbage.
"""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np
import xxhash
from numpy.typing import NDArray

from screener.checkpoints.checkpoint import Checkpoint
from screener.measure.embeddings.sampling import read_rows, spread_blocks
from screener.measure.embeddings.scripts import token_groups
from screener.measure.readings import Readings

LENGTH = 251
"""This gives distances within about 5%. It is prime, so that segments never line up with rows."""

SHORT_VECTORS = tuple(f"tensor_sketch_{place}" for place in range(8))
"""Names the 8 numbers in each tensor's own sketch, which gives distances within about 25%."""
SHORTEN = (np.random.default_rng(0).random((len(SHORT_VECTORS), LENGTH)) < 0.5) * 2.0 - 1
SHORTEN /= len(SHORT_VECTORS) ** 0.5

ROW_SKETCH, ROW_LENGTH = "output_row_sketch", 4

_SPREAD = "added_rows_spread"
_MAX_ADDED_ROWS = 1024
_ENOUGH_SEGMENTS = 4096


class Sketch:
    """Adds up the segments of a stream of values, giving each segment a random sign."""

    def __init__(self, name: str) -> None:
        self.values = np.zeros(LENGTH)
        self._signs = np.random.default_rng(xxhash.xxh3_64_intdigest(name.encode()))

    def add(self, values: NDArray[np.float32]) -> NDArray[np.float32]:
        """Returns the segments. Every part but the last must hold a multiple of LENGTH values."""
        if remainder := -len(values) % LENGTH:
            values = np.pad(values, (0, remainder))
        segments = values.reshape(-1, LENGTH)
        signs = np.where(self._signs.random(len(segments)) < 0.5, np.float32(-1), np.float32(1))
        self.values += signs @ segments
        return segments


def record_short(sketches: Mapping[str, NDArray[np.float64]], readings: Readings) -> None:
    for place, vector in enumerate(SHORT_VECTORS):
        readings.record_vector(vector, {name: each[place] for name, each in sketches.items()})


def signature_item(
    part: str, layout: Iterable[object], values: NDArray[np.float64]
) -> dict[str, tuple[float, ...]]:
    """Makes one item of ``Signature.sketches``, or none if the weights were not finite."""
    digest = xxhash.xxh3_64_hexdigest(repr(list(layout)).encode())
    return {f"{part}:{digest}": tuple(values.tolist())} if np.isfinite(values).all() else {}


def sketch_input_rows(checkpoint: Checkpoint) -> dict[str, tuple[float, ...]]:
    """Sketches ordinary and added tokens' input rows apart, to show whether added ones train."""
    matrix, vocabulary = checkpoint.embeddings.input, checkpoint.vocabulary
    if matrix is None or vocabulary is None:
        return {}
    ids = sorted(token for token in vocabulary.tokens if token < matrix.shape[0])
    ordinary = np.array([token for token in ids if token not in vocabulary.added], np.int64)
    last_ordinary = ordinary.max(initial=-1)
    parts = {
        "input_rows": spread_blocks(ordinary, block_rows=4)[::4].ravel().tolist(),
        "added_input_rows": [token for token in ids if token > last_ordinary][-_MAX_ADDED_ROWS:],
    }
    parts[_SPREAD] = parts["added_input_rows"] if len(parts["added_input_rows"]) > 1 else []
    sketches: dict[str, tuple[float, ...]] = {}
    for part, tokens in parts.items():
        if tokens:
            rows, sketch = read_rows(matrix, tokens).rows, Sketch(part)
            # Under a tied head, the rows of tokens that never occur all drift one way.
            sketch.add((rows - rows.mean(axis=0) if part == _SPREAD else rows).ravel())
            sketches |= signature_item(part, [matrix.shape[1], *tokens], sketch.values)
    return sketches


def sketch_output_rows(checkpoint: Checkpoint, readings: Readings) -> None:
    """Sketches a few of the head's rows one by one. A label reads ``place group: token``."""
    head, vocabulary = checkpoint.embeddings.output, checkpoint.vocabulary
    if head is None or vocabulary is None:
        return
    projection = np.random.default_rng(0).normal(size=(head.shape[1], ROW_LENGTH))
    groups = token_groups(vocabulary, head.shape[0])
    values: dict[str, float] = {}
    sample = read_rows(head, (token for tokens in groups.values() for token in tokens))
    with np.errstate(all="ignore"):
        by_token = dict(zip(sample.ids.tolist(), sample.rows @ projection, strict=True))
    for group, tokens in groups.items():
        for token in tokens:
            name = f"{group}: {vocabulary.text_of(token)[:20]}"
            values |= {f"{place} {name}": each for place, each in enumerate(by_token[token])}
    readings.record_vector(ROW_SKETCH, values)


@dataclass(frozen=True)
class Profile:
    """Statistics of the norms of a tensor's segments."""

    norm: float = 0.0
    zero_share: float = 0.0
    """The share of the segments that are all zero."""
    peak: float = 0.0
    """The largest segment's norm, which is close to its largest value if one stands out."""
    usual: float = 0.0
    """The median norm of the segments that are not zero."""
    structure: float = 0.0
    """How much more the segments vary than those of Gaussian noise, in standard errors."""


def profile(segments: NDArray[np.float64], size: int) -> Profile:
    if not len(segments) or not np.isfinite(segments).all():
        return Profile(math.nan if len(segments) else 0.0)
    whole = segments[: size // LENGTH or 1]
    some = whole[:: math.ceil(len(whole) / _ENOUGH_SEGMENTS)]
    filled = some[some > 0]
    norm, zero_share = math.sqrt(segments @ segments), float(np.mean(whole == 0))
    if not len(filled):
        return Profile(norm, zero_share, float(segments.max()))
    energies = filled**2
    variance_ratio = energies.var() / energies.mean() ** 2 * LENGTH / 2
    structure = (variance_ratio - 1) * math.sqrt(len(filled) / 2)
    return Profile(norm, zero_share, float(segments.max()), float(np.median(filled)), structure)
