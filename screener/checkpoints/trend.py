"""How far a noisy series of a trainer's has surely improved."""

import math
from collections.abc import Sequence
from itertools import pairwise
from statistics import fmean, median

_STANDARD_ERRORS = 3
_MEDIAN_STEP = 0.954  # Between successive values of unit noise.


def sure_fall(first: Sequence[float], last: Sequence[float], *, noise_in: Sequence[float]) -> float:
    """The share by which ``last`` lies below the start of ``first``, less what noise explains.

    A tune gains most in its first entries, and a policy so slowly that only a long mean shows it.
    So starts of every length are tried.
    """
    steps = [abs(b - a) for a, b in pairwise(noise_in)]
    noise, end = median(steps) / _MEDIAN_STEP if steps else 0, fmean(last)
    falls = [0.0]
    for count in range(1, len(first) + 1):
        start, error = fmean(first[:count]), noise * math.sqrt(1 / count + 1 / len(last))
        if size := max(abs(start), abs(end)):
            falls.append((start - end - _STANDARD_ERRORS * error) / size)
    return max(falls)
