"""A few numbers that tell a tensor's values from zeros, from noise and from garbage."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from screener.measure.tensors.sketches import LENGTH

_ENOUGH_FOLDS = 4096


@dataclass(frozen=True)
class Profile:
    """Taken from the norms of a tensor's folds: runs of LENGTH values, which the sketch adds up."""

    norm: float = 0.0
    blank_share: float = 0.0
    """Of the folds that are all zero."""
    peak: float = 0.0
    """The largest fold's norm, which is its largest value if one stands out."""
    usual: float = 0.0
    """The median norm of the folds that are not blank."""
    structure: float = 0.0
    """How much more the folds vary than those of Gaussian noise, in standard errors."""


def profile(folds: NDArray[np.float64], size: int) -> Profile:
    if not len(folds) or not np.isfinite(folds).all():
        return Profile(math.nan if len(folds) else 0.0)
    whole = folds[: size // LENGTH or 1]
    some = whole[:: math.ceil(len(whole) / _ENOUGH_FOLDS)]
    filled = some[some > 0]
    norm, blank_share = math.sqrt(folds @ folds), float(np.mean(whole == 0))
    if not len(filled):
        return Profile(norm, blank_share, float(folds.max()))
    energies = filled**2
    variance_ratio = energies.var() / energies.mean() ** 2 * LENGTH / 2
    structure = (variance_ratio - 1) * math.sqrt(len(filled) / 2)
    return Profile(norm, blank_share, float(folds.max()), float(np.median(filled)), structure)
