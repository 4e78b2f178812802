"""How many near-orthogonal directions fit in d dimensions (arXiv 2606.02765)."""

import math
from typing import Literal

LOW_EPSILON = 0.1
HIGH_EPSILON = 0.2

# The paper's fitted constants.
_C, _A, _B, _EXPONENT = 0.45809143, 1.0668005, 1.44738666, 0.97197234


def epsilon_class(epsilon: float) -> Literal["low", "between", "high"]:
    if epsilon < LOW_EPSILON:
        return "low"
    return "high" if epsilon > HIGH_EPSILON else "between"


def capacity_log10(epsilon: float, width: int) -> float | None:
    """log10 of k = (d·exp((ε²·d^c / C)^(1/b)))^(1/a), or None outside the low class."""
    if epsilon >= LOW_EPSILON:
        return None
    growth = math.pow(epsilon**2 * math.pow(width, _EXPONENT) / _C, 1 / _B)
    return (math.log(width) + growth) / _A / math.log(10)
