"""The Gram matrix AᵀA of rows that arrive in blocks. Nearly all of ε's cost is here."""

import math
from concurrent.futures import ThreadPoolExecutor
from itertools import combinations

import numpy as np

from screener.measure.geometry.rows import Rows, Vector

# Narrower tiles spend their time packing; wider ones leave threads idle at the end of a block.
_NARROWEST_TILE, _WIDEST_TILE = 256, 1024


class Gram:
    """Keeps only the upper tiles, and shares them out among its threads."""

    def __init__(self, width: int, threads: int = 1, tile: int | None = None) -> None:
        shared_out = math.ceil(width / math.ceil(2 * math.sqrt(threads)))
        tile = tile or min(max(shared_out, _NARROWEST_TILE), _WIDEST_TILE)
        columns = [slice(start, min(start + tile, width)) for start in range(0, width, tile)]
        # The diagonal goes last: numpy gives it BLAS's symmetric kernel, which takes half as long.
        pairs = [*combinations(columns, 2), *zip(columns, columns, strict=True)]
        self._tiles = [
            (a, b, np.zeros((a.stop - a.start, b.stop - b.start), np.float32)) for a, b in pairs
        ]
        self._threads = threads

    def add(self, rows: Rows) -> None:
        def add_to(a: slice, b: slice, tile: Rows) -> None:
            tile += rows[:, a].T @ rows[:, b]

        with ThreadPoolExecutor(self._threads, thread_name_prefix="gram") as pool:
            for product in [pool.submit(add_to, *tile) for tile in self._tiles]:
                product.result()

    def summarize(self, vector: Vector) -> tuple[float, Vector]:
        """‖G‖²_F and G·vector, both summed in float64."""
        squared_norm, product = 0.0, np.zeros_like(vector)
        for a, b, tile in self._tiles:
            squares = float(np.einsum("ij,ij->", tile, tile, dtype=np.float64))
            squared_norm += squares if a == b else 2 * squares
            product[a] += np.einsum("ij,j->i", tile, vector[b])
            if a != b:
                product[b] += np.einsum("ij,i->j", tile, vector[a])
        return squared_norm, product
