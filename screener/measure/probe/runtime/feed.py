"""Brings weights from their files to the device, a few pieces ahead, in buffers that it reuses."""

import math
import os
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice

import torch

from screener.core.errors import ChangedError
from screener.measure.probe.contents import Fetch, Weight
from screener.sources.files import Span

Piece = tuple[Weight, int, int]
"""A span of a weight's rows."""

_MOST_READERS = 8  # One reads about 3 GB/s, and a GPU's link takes 25 or more.


@dataclass
class _Buffer:
    space: torch.Tensor
    copied: torch.Event | None = None
    """On a GPU, it marks the end of the last copy out of this buffer."""


class Feed:
    def __init__(self, fetch: Fetch | None, device: torch.device, readers: int = 1) -> None:
        self.fetch, self._device = fetch, device
        self._depth = min(readers, _MOST_READERS)
        self._readers = ThreadPoolExecutor(self._depth, thread_name_prefix="weights")
        self._ahead: dict[Piece, tuple[_Buffer, Future[torch.Tensor]]] = {}
        self._free: deque[_Buffer] = deque()

    def drain(self) -> None:
        """Wait for the reads that were started ahead of need, and give up the buffers."""
        self._drop(list(self._ahead))
        self._free.clear()

    def read(
        self, weight: Weight, spans: Sequence[Span], into: torch.Tensor | None = None
    ) -> torch.Tensor:
        """Spans of rows as they are stored, on the host. ``into`` holds bytes enough for them."""
        kind: torch.dtype = getattr(torch, weight.dtype)
        width, rows = math.prod(weight.shape[1:]), sum(stop - start for start, stop in spans)
        size = rows * width * kind.itemsize
        raw = torch.empty(size, dtype=torch.uint8) if into is None else into[:size]
        if not _read_file(weight, spans, width * kind.itemsize, raw.numpy().data):
            assert self.fetch
            fetched = self.fetch(weight.name, [(a * width, b * width) for a, b in spans])
            raw.numpy()[:] = fetched.view("uint8")
        return raw.view(kind).view(rows, *weight.shape[1:])

    def pieces(self, own: Sequence[Piece], coming: Iterator[Piece]) -> Iterator[torch.Tensor]:
        """Each of ``own`` on the device. A piece is good only until the next is asked for."""
        wanted = [*own, *islice(coming, self._depth)]
        for number, piece in enumerate(own):
            soon = wanted[number : number + self._depth + 1]
            self._drop([each for each in self._ahead if each not in soon])
            for each in soon:
                if each not in self._ahead:
                    buffer = self._take(each)
                    self._ahead[each] = buffer, self._readers.submit(self._fill, buffer, each)
            buffer, values = self._ahead.pop(piece)
            on_device = values.result().to(self._device, non_blocking=self._device.type == "cuda")
            if self._device.type == "cuda":
                buffer.copied = torch.Event(self._device)
                buffer.copied.record()
            yield on_device
            self._free.append(buffer)

    def _take(self, piece: Piece) -> _Buffer:
        weight, start, stop = piece
        size = (stop - start) * math.prod(weight.shape[1:]) * getattr(torch, weight.dtype).itemsize
        if self._free and len((oldest := self._free.popleft()).space) >= size:
            return oldest
        return _Buffer(torch.empty(size, dtype=torch.uint8, pin_memory=self._device.type == "cuda"))

    def _fill(self, buffer: _Buffer, piece: Piece) -> torch.Tensor:
        if buffer.copied:
            buffer.copied.synchronize()
        return self.read(piece[0], [piece[1:]], buffer.space)

    def _drop(self, pieces: Sequence[Piece]) -> None:
        for buffer, values in map(self._ahead.pop, pieces):
            wait([values])
            self._free.append(buffer)


def _read_file(weight: Weight, spans: Sequence[Span], row_bytes: int, target: memoryview) -> bool:
    """False if it has no file, or if rotation has taken that. The parent still holds it open."""
    if not weight.place:
        return False
    path, offset = weight.place
    with suppress(FileNotFoundError), path.open("rb") as file:
        if weight.inode in (None, os.fstat(file.fileno()).st_ino):
            for start, stop in spans:
                part, target = target[: (size := (stop - start) * row_bytes)], target[size:]
                file.seek(offset + start * row_bytes)
                if file.readinto(part) < size:
                    raise ChangedError(f"{path} was cut short while it was being read.")
            return True
    return False
