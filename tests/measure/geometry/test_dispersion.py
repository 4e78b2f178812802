import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from screener.measure.geometry import dispersion as d


@st.composite
def sequences(draw):
    rng = np.random.default_rng(draw(st.integers(0, 2**32)))
    width = draw(st.integers(2, 12))
    shift = draw(st.sampled_from([2, 100])) * np.abs(rng.normal(size=width)) + 1
    lengths = draw(st.lists(st.integers(2, 9), min_size=3, max_size=6))
    return [(rng.normal(size=(n, width)) + shift).astype(np.float32) for n in lengths]


def pair_products(states):
    """[pairs, width]: each dimension's part in each distinct pair's cosine."""
    units = states / np.linalg.norm(states.astype(np.float64), axis=1, keepdims=True)
    first, second = np.triu_indices(len(units), 1)
    return units[first] * units[second]


def distance(states):
    return 1 - pair_products(states).sum(axis=1).mean()


@given(sequences())
def test_within_matches_all_pairs(sample):
    each = [distance(states) for states in sample]
    expected = np.mean(each), np.std(each, ddof=1) / np.sqrt(len(each))
    assert d.dispersion_within(sample) == pytest.approx(expected, abs=1e-12)


@given(sequences())
def test_across_matches_all_pairs_and_leaving_each_out(sample):
    rows = np.stack([states[-1] for states in sample])
    without = [distance(np.delete(rows, i, axis=0)) for i in range(len(rows))]
    expected = distance(rows), np.sqrt((len(rows) - 1) * np.var(without))
    assert d.dispersion_across(rows) == pytest.approx(expected, abs=1e-10)


@given(sequences())
def test_rogue_share_matches_all_pairs(sample):
    parts = pair_products(np.concatenate(sample)).mean(axis=0)
    share, dimension = d.rogue_share(sample)
    assert dimension == parts.argmax()
    assert share.value == pytest.approx(parts.max() / parts.sum())


@given(sequences())
def test_standardizing_is_over_the_whole_sample(sample):
    pooled = np.concatenate(sample, dtype=np.float64)
    expected = (pooled - pooled.mean(axis=0)) / pooled.std(axis=0)
    assert np.concatenate(d.standardize(sample)) == pytest.approx(expected, abs=1e-5)


def test_the_standard_error_of_a_ratio_is_its_spread_over_samples():
    rng = np.random.default_rng(0)
    sizes = rng.integers(100, 900, size=(1000, 32))
    estimates = [d.ratio_of_sums(n * rng.normal(1, 0.2, 32), n) for n in sizes]
    values, errors = np.array(estimates).T
    assert errors.mean() == pytest.approx(values.std(), rel=0.07)


def test_states_without_a_direction_give_no_value():
    zeros = [np.zeros((4, 3), np.float32)] * 3
    assert np.isnan(d.dispersion_within(zeros).value)
    assert np.isnan(d.rogue_share(zeros)[0].value)
    assert d.dispersion(np.array([[1.0, 0], [0, 0], [0, 2]])) == 1


def test_there_is_no_share_of_a_negative_cosine():
    assert np.isnan(d.rogue_share([np.array([[1.0, 0.1], [-1, 0.1]])])[0].value)
