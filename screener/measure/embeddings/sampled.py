"""Surveys a matrix from a few thousand of its rows, and all of its domains' rows."""

import math
from dataclasses import replace

import numpy as np

from screener.measure.embeddings.domains import MIN_TOKENS
from screener.measure.embeddings.sampling import RowSample, read_rows
from screener.measure.embeddings.survey import Geometry, Request, Survey
from screener.measure.geometry.estimates import Estimate, estimate_cosines, estimate_gaps
from screener.measure.geometry.rows import has_direction, normalize, row_norms

# A jackknife cannot see a small cluster that the sample missed, such as some of Pythia's
# untrained rows. These allowances are about half of what such misses cost on public models.
_UNSEEN_EPSILON_SHARE = 0.005
_UNSEEN_GAP = 0.0003
_FEWEST_BLOCKS = 3


def survey_sample(request: Request) -> Survey:
    read = read_rows(request.matrix, request.wanted_ids)
    sample = read.select(request.blocks.ravel())
    scored = read.select(read.ids[has_direction(row_norms(read.rows))])
    raw = _geometry(request, scored, centered=False)
    wants_centered = request.is_head and raw.cosines
    centered = _geometry(request, scored, centered=True) if wants_centered else Geometry()
    nonfinite = int(np.count_nonzero(~np.isfinite(read.rows)))
    norms = row_norms(sample.rows).astype(np.float64)
    rows_with_token = int(np.count_nonzero(request.has_token))
    return Survey(sample, rows_with_token, norms, nonfinite, raw, centered, sampled=True)


def _geometry(request: Request, scored: RowSample, *, centered: bool) -> Geometry:
    sample = scored.select(request.blocks.ravel())
    rows, domains = sample.rows, {d: scored.select(ids).rows for d, ids in request.domains.items()}
    if centered:
        # Cosines ignore scale, and the squares of diverged weights overflow float32.
        scale, center = max(rows.max(), -rows.min()), rows.mean(axis=0, dtype=np.float64)
        for part in (rows, *domains.values()):
            part /= scale
            part -= center.astype(np.float32) / scale
    norms = row_norms(rows)
    blocks = np.searchsorted(request.blocks[:, 0], sample.ids, side="right")
    if not (usable := has_direction(norms)).all():
        rows, norms, blocks = rows[usable], norms[usable], blocks[usable]
    if len(np.unique(blocks)) < _FEWEST_BLOCKS:
        return Geometry()

    domains = {name: members for name, members in domains.items() if len(members) >= MIN_TOKENS}
    population = int(np.count_nonzero(request.has_token))
    gaps = estimate_gaps(domains, rows, blocks, population, centered=centered) if domains else {}
    cosines = estimate_cosines(normalize(rows, norms), blocks)
    epsilon = _widened(cosines.epsilon, _UNSEEN_EPSILON_SHARE * cosines.epsilon.value)
    gaps = {name: _widened(gap, _UNSEEN_GAP) for name, gap in gaps.items()}
    return Geometry(replace(cosines, epsilon=epsilon), gaps)


def _widened(estimate: Estimate, allowance: float) -> Estimate:
    return Estimate(estimate.value, math.hypot(estimate.stderr or 0, allowance))
