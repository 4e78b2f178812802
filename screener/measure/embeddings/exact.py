"""Surveys a whole matrix in bounded memory: one pass, and a second once its mean is known."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from screener.measure.embeddings.domains import MIN_TOKENS
from screener.measure.embeddings.sampling import RowSample
from screener.measure.embeddings.streaming import RowStream
from screener.measure.embeddings.survey import Geometry, Request, Survey
from screener.measure.geometry.estimates import CosineEstimates, Estimate
from screener.measure.geometry.moments import CosineMoments, dispersion_gap
from screener.measure.geometry.rows import Rows, has_direction, normalize, row_norms


def survey_exactly(request: Request, threads: int) -> Survey:
    passes = _Passes(request)
    centered = Geometry()
    with RowStream(request.matrix, passes=2 if request.is_head else 1) as stream:
        raw = passes.geometry(stream.map(passes.raw_units), threads, centered=False)
        if request.is_head and raw.cosines:
            centered = passes.geometry(stream.map(passes.centered_units), threads, centered=True)
    sample = passes.kept.select(request.blocks.ravel())
    norms = passes.norms[request.has_token]
    return Survey(sample, len(norms), norms, passes.nonfinite_values, raw, centered, sampled=False)


class _Passes:
    """What the first pass learns on its way, and the second needs."""

    def __init__(self, request: Request) -> None:
        count, width = request.matrix.shape
        wanted = request.wanted_ids
        self.request = request
        self.kept = RowSample(wanted, np.empty((len(wanted), width), np.float32))
        self.norms = np.empty(count)
        self.nonfinite_values = 0
        self._scored = np.zeros(count, np.bool_)
        self._sum = np.zeros(width)

    def raw_units(self, start: int, rows: Rows) -> Rows:
        block = slice(start, start + len(rows))
        first, last = np.searchsorted(self.kept.ids, [block.start, block.stop])
        self.kept.rows[first:last] = rows[self.kept.ids[first:last] - start]

        self.norms[block] = norms = row_norms(rows)
        self.nonfinite_values += int(np.count_nonzero(~np.isfinite(rows[~np.isfinite(norms)])))
        self._scored[block] = scored = self.request.has_token[block] & has_direction(norms)
        rows = _only(rows, scored)
        if self.request.is_head:
            self._sum += rows.sum(axis=0, dtype=np.float64)
        return normalize(rows, norms[scored])

    def centered_units(self, start: int, rows: Rows) -> Rows:
        rows = _only(rows, self._scored[start : start + len(rows)])
        rows -= self._center()
        return normalize(rows)

    def geometry(self, blocks: Iterable[Rows], threads: int, *, centered: bool) -> Geometry:
        moments = CosineMoments(self.request.matrix.shape[1], threads)
        for units in blocks:
            moments.add(units)
        if (cosines := moments.cosines()) is None:
            return Geometry()

        gaps = {}
        for domain, ids in self.request.domains.items():
            rows = self.kept.select(i for i in ids if self._scored[i]).rows
            members = normalize(rows - self._center() if centered else rows)
            if MIN_TOKENS <= len(members) < moments.count:
                others = moments.total - members.sum(axis=0, dtype=np.float64)
                gap = dispersion_gap(members, others / (moments.count - len(members)))
                gaps[domain] = Estimate(gap)
        exact = (Estimate(value) for value in (cosines.mean, cosines.std, cosines.epsilon))
        return Geometry(CosineEstimates(*exact), gaps)

    def _center(self) -> NDArray[np.float32]:
        return (self._sum / np.count_nonzero(self._scored)).astype(np.float32)


def _only(rows: Rows, chosen: NDArray[np.bool_]) -> Rows:
    return rows if chosen.all() else rows[chosen]
