"""Row norms and unit rows, safe at both ends of float32's range."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Rows = NDArray[np.float32]
Vector = NDArray[np.float64]

_SMALLEST_EXACT_SQUARE = 1e-30


def row_norms(rows: Rows) -> NDArray[np.floating[Any]]:
    """Euclidean norms, [n]. One is finite exactly when all of its row's values are."""
    with np.errstate(over="ignore", invalid="ignore"):
        squares = np.vecdot(rows, rows)
        # Squaring underflows for untrained rows (near 1e-21) and overflows for diverged ones.
        extreme = ~((squares > _SMALLEST_EXACT_SQUARE) & np.isfinite(squares))
        if extreme.any():
            wide = rows[extreme].astype(np.float64)
            squares = squares.astype(np.float64)
            squares[extreme] = np.vecdot(wide, wide)
    return np.asarray(np.sqrt(squares))


def has_direction(norms: NDArray[np.floating[Any]]) -> NDArray[np.bool_]:
    return np.asarray((norms > 0) & np.isfinite(norms))


def normalize(rows: Rows, norms: NDArray[np.floating[Any]] | None = None) -> Rows:
    """Unit rows, without those that have no direction. May overwrite ``rows``."""
    norms = row_norms(rows) if norms is None else norms
    keep = has_direction(norms)
    if not keep.all():
        rows, norms = rows[keep], norms[keep]
    rows /= norms[:, None]
    return rows
