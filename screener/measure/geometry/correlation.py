"""Computes Spearman's rank correlation and its confidence interval."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike


def spearman(a: ArrayLike, b: ArrayLike) -> float | None:
    """Spearman's ρ, or None if either side is constant."""
    from scipy.stats import spearmanr  # This takes a second to import.

    if np.ptp(a) == 0 or np.ptp(b) == 0:
        return None
    return float(spearmanr(a, b).statistic)


def effective_size(a: ArrayLike, b: ArrayLike, runs: Sequence[str]) -> float:
    """How many independent pairs these are worth, given each run's pairs together and in order.

    Neighbouring steps of a run are alike. By Bartlett's formula, that multiplies a correlation's
    variance by (1 + p) / (1 − p), where p is the product of the two lag-one autocorrelations.
    """
    from scipy.stats import rankdata, zscore

    names = np.asarray(runs)
    follows, n = names[1:] == names[:-1], len(names)
    lag_one = ((z[1:] * z[:-1])[follows].sum() / n for z in zscore(rankdata([a, b], axis=1), 1))
    p = math.prod(max(0, r) for r in lag_one)
    return float(n * (1 - p) / (1 + p))


def spearman_interval(rho: float, n: float) -> tuple[float, float]:
    """The 95% interval, by Fisher's z with Bonett and Wright's variance, (1 + ρ²/2) / (n − 3)."""
    if n <= 3:
        return -1, 1
    # A perfect order has infinite z, and so would claim certainty from four pairs. It is
    # given the interval of the next best order, which has one pair of neighbours swapped.
    next_best = 1 - 12 / (n * (n**2 - 1))
    bounded = max(-next_best, min(next_best, rho))
    z, margin = math.atanh(bounded), 1.96 * math.sqrt((1 + bounded**2 / 2) / (n - 3))
    return min(rho, math.tanh(z - margin)), max(rho, math.tanh(z + margin))
