import numpy as np
import pytest

from screener.measure.embeddings.sampling import spread_blocks
from screener.measure.geometry.estimates import cosine_histogram, estimate_cosines, estimate_gaps
from screener.measure.geometry.moments import CosineMoments
from screener.measure.geometry.rows import normalize
from tests.support import brute_force


def clustered_rows(count, width, seed=0):
    """Like a vocabulary: a shared offset, and neighbours that resemble each other."""
    rng = np.random.default_rng(seed)
    topics = np.repeat(rng.normal(size=(count // 40 + 1, width)), 40, axis=0)[:count]
    return (rng.normal(size=(count, width)) + 0.7 * topics + 0.5).astype(np.float32)


@pytest.mark.parametrize("width", [8, 200])
def test_estimates_and_errors_equal_a_jackknife_done_pair_by_pair(width):
    rows, blocks = clustered_rows(120, width), np.arange(120) // 7
    without_each = [brute_force.epsilon(rows[blocks != block]) for block in range(18)]

    estimate = estimate_cosines(normalize(rows.copy()), blocks).epsilon

    assert estimate.value == pytest.approx(brute_force.epsilon(rows), abs=1e-5)
    variance = 17 * np.mean(np.diff(without_each) ** 2) / 2
    assert estimate.stderr == pytest.approx(variance**0.5, rel=1e-3)


def test_the_gap_from_every_row_is_the_gap():
    rows = clustered_rows(400, 16)
    estimate = estimate_gaps({"d": rows[:10]}, rows, np.arange(400) // 5, 400, centered=False)["d"]
    assert estimate.value == pytest.approx(brute_force.gap(rows, np.arange(10)), abs=1e-5)


def test_two_standard_errors_cover_the_truth_without_being_much_too_wide():
    rows = clustered_rows(60_000, 16)
    moments = CosineMoments(16)
    moments.add(normalize(rows.copy()))
    truth = [moments.cosines().epsilon, brute_force.gap(brute_force.centered(rows), np.arange(10))]

    scores = []
    for seed in range(60):
        sample = rows[spread_blocks(np.arange(len(rows)), seed=seed).ravel()]
        blocks = np.arange(len(sample)) // 16
        center = sample.mean(axis=0)
        members = {"d": rows[:10] - center}
        gap = estimate_gaps(members, sample - center, blocks, len(rows), centered=True)["d"]
        estimates = [estimate_cosines(normalize(sample), blocks).epsilon, gap]
        scores.append([(e.value - t) / e.stderr for e, t in zip(estimates, truth, strict=True)])

    assert ((np.abs(scores) < 2).mean(axis=0) >= 0.9).all()
    assert (np.std(scores, axis=0) > 0.6).all()


def test_the_histogram_places_every_pair():
    units = np.array([[1, 0], [1, 0], [-1, 0], [0, 1]], np.float32)
    assert cosine_histogram(units, bins=4) == (2, 0, 3, 1)
