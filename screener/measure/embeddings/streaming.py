"""Streams a matrix in blocks of rows, reading ahead while the caller computes."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from typing import TypeVar

import numpy as np

from screener.checkpoints.tensor import Tensor
from screener.measure.fetching import copied_here
from screener.measure.geometry.rows import Rows

T = TypeVar("T")

# Each product pays a fixed cost in d², which 4,096 rows make small. The cap is 64 MB a block.
_BLOCK_ROWS = 4096
_MAX_BLOCK_VALUES = 16 * 2**20


class RowStream(ExitStack):
    """Can be passed over more than once. A remote matrix crosses the network only once."""

    def __init__(self, matrix: Tensor, *, passes: int) -> None:
        super().__init__()
        if passes > 1:
            self.enter_context(copied_here(matrix))
        self._matrix = matrix.copy or matrix
        self._reader = self.enter_context(ThreadPoolExecutor(1, thread_name_prefix="read-ahead"))

    def map(self, prepare: Callable[[int, Rows], T]) -> Iterator[T]:
        """``prepare(first row, rows)`` for each block, in order, one block ahead of the caller."""
        count, width = self._matrix.shape
        step = max(min(_BLOCK_ROWS, _MAX_BLOCK_VALUES // width), 1)

        def load(start: int) -> T:
            values = self._matrix.read(start * width, min(start + step, count) * width)
            rows = np.require(values, np.float32, ["WRITEABLE", "C"])
            return prepare(start, rows.reshape(-1, width))

        ahead = self._reader.submit(load, 0)
        for start in range(step, count, step):
            ready, ahead = ahead.result(), self._reader.submit(load, start)
            yield ready
        yield ahead.result()
