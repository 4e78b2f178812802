import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from screener.measure.geometry.moments import CosineMoments
from screener.measure.geometry.rows import normalize, row_norms
from tests.support import brute_force


def streamed(rows, block, tile=4096):
    moments = CosineMoments(rows.shape[1], threads=2, tile=tile)
    for start in range(0, len(rows), block):
        moments.add(normalize(rows[start : start + block].copy()))
    return moments


@given(
    seed=st.integers(0, 2**32 - 1),
    count=st.integers(3, 300),
    width=st.integers(2, 40),
    offset=st.sampled_from([0, 1, 30, 3000]),
    scale=st.sampled_from([1e-25, 1e-3, 1, 1e25]),
    block=st.integers(1, 300),
    tile=st.integers(3, 40),
)
def test_streamed_moments_equal_all_pairs(seed, count, width, offset, scale, block, tile):
    rng = np.random.default_rng(seed)
    rows = rng.normal(size=(count, width)) + offset * rng.normal(size=width)
    rows = (rows * scale).astype(np.float32)

    cosines = streamed(rows, block, tile).cosines()

    expected = brute_force.pair_cosines(rows)
    assert cosines.mean == pytest.approx(expected.mean(), abs=1e-6)
    assert cosines.std == pytest.approx(expected.std(), abs=5e-6)


def test_identical_rows_have_no_spread():
    rows = np.tile(np.random.default_rng(0).normal(size=64).astype(np.float32), (5000, 1))
    cosines = streamed(rows, 512).cosines()
    assert cosines.epsilon == pytest.approx(1, abs=1e-5)
    assert cosines.directions(5000) == pytest.approx(1, abs=1e-5)


def test_directions_counts_the_dimensions_in_use():
    rows = np.zeros((4000, 64), np.float32)
    rows[:, :5] = np.random.default_rng(0).normal(size=(4000, 5))
    assert streamed(rows, 512).cosines().directions(4000) == pytest.approx(5, rel=0.01)


def test_one_row_has_no_pairs():
    assert streamed(np.ones((1, 4), np.float32), 1).cosines() is None


def test_a_norm_is_finite_exactly_when_its_row_is():
    rows = np.array([[3e38, 3e38], [1e-40, 0], [np.nan, 0], [np.inf, 0], [0, 0]], np.float32)
    norms = row_norms(rows)
    assert np.isfinite(norms).tolist() == [True, True, False, False, True]
    assert norms[1] > 0
    assert len(normalize(rows)) == 2
