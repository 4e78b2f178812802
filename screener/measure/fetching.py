"""Reads remote tensors at the link's full rate, which one request at a time never reaches."""

import tempfile
from collections import deque
from collections.abc import Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from typing import IO, Any

from numpy.typing import NDArray

from screener.checkpoints.formats.stored import StoredTensor
from screener.checkpoints.tensor import Tensor
from screener.core.errors import SourceUnavailableError
from screener.sources.files import File
from screener.sources.local.disk import read_exactly

# With 4 MB in each and 50 ms to answer, these keep up 2 GB/s and hold 200 MB once decoded.
_PIECES_AHEAD = 24
_COPIED_AT_ONCE = 1 << 21


def read_ahead(tensors: Iterable[Tensor], step: int) -> Generator[NDArray[Any], None, None]:
    """The values of each in turn, ``step`` at a time. Close it if it is left unfinished."""
    pool = ThreadPoolExecutor(_PIECES_AHEAD, thread_name_prefix="fetch")
    ahead: deque[Future[NDArray[Any]]] = deque()
    try:
        for tensor in (each.copy or each for each in tensors):
            for start in range(0, tensor.size, step):
                ahead.append(pool.submit(tensor.read, start, min(start + step, tensor.size)))
                if len(ahead) == _PIECES_AHEAD:
                    yield ahead.popleft().result()
        while ahead:
            yield ahead.popleft().result()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


@contextmanager
def copied_here(tensor: Tensor) -> Iterator[None]:
    """While held, a remote tensor has a ``copy``, so that it crosses the network once."""
    if tensor.copy or not (tensor.remote and tensor.size):
        yield
        return
    with ExitStack() as stack:
        try:
            spool = stack.enter_context(tempfile.TemporaryFile(buffering=0))
            for values in stack.enter_context(closing(read_ahead([tensor], _COPIED_AT_ONCE))):
                values.tofile(spool)
        except OSError as error:
            raise SourceUnavailableError(
                f"Cannot keep {tensor.name} in {tempfile.gettempdir()}: {error.strerror or error}. "
                "Free some space there, or set TMPDIR."
            ) from error
        tensor.copy = StoredTensor(tensor.name, tensor.shape, values.dtype.name, _Spool(spool), 0)
        stack.callback(setattr, tensor, "copy", None)
        yield


class _Spool(File):
    """A file with no name, which even a killed process leaves nothing of."""

    name = "a temporary copy"

    def __init__(self, content: IO[bytes]) -> None:
        self._content = content

    def read(self, start: int, stop: int) -> bytes:
        return read_exactly(self._content.fileno(), start, stop)
