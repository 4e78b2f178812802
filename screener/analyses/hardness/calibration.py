"""Predicts accuracy from dispersion, and tests by cross-validation whether that is worth doing."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import minimize
from scipy.special import expit
from scipy.stats import t

Values = NDArray[np.float64]

_FOLDS = 20  # So up to 20 labels are left out one at a time.
# A normal prior on both weights keeps them finite when a few labels happen to be separable. Within
# one standard deviation, it lets accuracy run from 8% to 92% between the lowest and the highest.
_PRIOR_SPREAD = 2.5
_CONFIDENCE = 0.95


@dataclass(frozen=True)
class Calibration:
    """Errors are mean squared ones (Brier scores), on labels left out of the fit."""

    labelled: int
    accuracy: float
    """Of the labelled examples."""
    error: float
    baseline_error: float
    """Of always predicting the other labels' mean."""
    gain_stderr: float
    informative: bool
    """Whether the error is below the baseline's, by a one-sided paired test."""
    expected_accuracy: float
    """Of all the examples."""


def calibrate(percentiles: Values, labels: Values) -> tuple[Calibration, Values]:
    """A logistic fit, and its prediction for each example. ``labels`` is NaN where there is none.

    It takes each dispersion's percentile, from 0 to 1, because the values have a long tail.
    """
    features = np.column_stack([np.ones(len(percentiles)), 2 * percentiles - 1])
    labelled = ~np.isnan(labels)
    x, y = features[labelled], labels[labelled]
    folds = np.random.default_rng(0).permutation(len(y)) % _FOLDS
    predicted, baseline = np.empty(len(y)), np.empty(len(y))
    for fold in np.unique(folds):
        out = folds == fold
        predicted[out] = expit(x[out] @ _fit(x[~out], y[~out]))
        baseline[out] = y[~out].mean()
    errors, baseline_errors = np.square(predicted - y), np.square(baseline - y)
    gains = baseline_errors - errors
    stderr = float(gains.std(ddof=1) / np.sqrt(len(y)))
    expected = expit(features @ _fit(x, y))
    calibration = Calibration(
        labelled=len(y),
        accuracy=float(y.mean()),
        error=float(errors.mean()),
        baseline_error=float(baseline_errors.mean()),
        gain_stderr=stderr,
        informative=bool(gains.mean() > t.ppf(_CONFIDENCE, len(y) - 1) * stderr),
        expected_accuracy=float(expected.mean()),
    )
    return calibration, expected


def _fit(x: Values, y: Values) -> Values:
    def loss(weights: Values) -> tuple[float, Values]:
        logits, pull = x @ weights, weights / _PRIOR_SPREAD**2
        value = (np.logaddexp(0, logits) - y * logits).sum() + weights @ pull / 2
        return value, x.T @ (expit(logits) - y) + pull

    return np.asarray(minimize(loss, np.zeros(2), jac=True).x)
