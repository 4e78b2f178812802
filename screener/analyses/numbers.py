"""Geometry says NaN where there is too little to go on; results say None."""

import math
from typing import SupportsFloat


def known(value: SupportsFloat) -> float | None:
    return float(value) if math.isfinite(value) else None
