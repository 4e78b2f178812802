"""Streams a matrix in blocks of rows, reading ahead while the caller computes."""

import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from typing import IO, Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from screener.checkpoints.tensor import Tensor
from screener.core.errors import SourceUnavailableError
from screener.measure.geometry.rows import Rows

T = TypeVar("T")

# Each product pays a fixed cost in d², which 4,096 rows make small. The cap is 64 MB a block.
_BLOCK_ROWS = 4096
_MAX_BLOCK_VALUES = 16 * 2**20


class RowStream(ExitStack):
    """Can be passed over more than once. A remote matrix crosses the network the first time."""

    def __init__(self, matrix: Tensor, *, passes: int) -> None:
        super().__init__()
        self._matrix = matrix
        self._reader = ThreadPoolExecutor(1, thread_name_prefix="read-ahead")
        self._spool: IO[bytes] | None = None
        self._spooled: dict[int, tuple[int, np.dtype[Any]]] = {}
        if matrix.remote and passes > 1:
            self._spool = self.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        self.enter_context(self._reader)

    def map(self, prepare: Callable[[int, Rows], T]) -> Iterator[T]:
        """``prepare(first row, rows)`` for each block, in order, one block ahead of the caller."""
        count, width = self._matrix.shape
        step = max(min(_BLOCK_ROWS, _MAX_BLOCK_VALUES // width), 1)

        def load(start: int) -> T:
            values = self._read(start * width, min(start + step, count) * width)
            rows = np.require(values, np.float32, ["WRITEABLE", "C"])
            return prepare(start, rows.reshape(-1, width))

        ahead = self._reader.submit(load, 0)
        for start in range(step, count, step):
            ready, ahead = ahead.result(), self._reader.submit(load, start)
            yield ready
        yield ahead.result()

    def _read(self, start: int, stop: int) -> NDArray[Any]:
        if self._spool is None:
            return self._matrix.read(start, stop)
        if start in self._spooled:
            offset, dtype = self._spooled[start]
            self._spool.seek(offset)
            return np.frombuffer(self._spool.read((stop - start) * dtype.itemsize), dtype)
        values = self._matrix.read(start, stop)
        self._spooled[start] = (self._spool.tell(), values.dtype)
        try:
            self._spool.write(values.tobytes())
        except OSError as error:
            raise SourceUnavailableError(
                f"Cannot keep {self._matrix.name} in {tempfile.gettempdir()}: {error.strerror}. "
                "Free some space there, or set TMPDIR."
            ) from error
        return values
