"""Reads a model's weights as its products need them, a piece ahead, and does those products."""

import math
import os
import timeit
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import cache

import torch

from screener.core.errors import ChangedError
from screener.measure.probe.contents import Fetch, Weight

_WORTHWHILE_SPEEDUP = 1.25
_DRY_RUN_RANK = 8

Piece = tuple[Weight, int, int]
"""A span of a weight's rows."""
Product = tuple[torch.dtype, Callable[[torch.Tensor, torch.Tensor], torch.Tensor]]
"""The operands' type, and a function of x and W that gives x · Wᵀ."""


class Stream:
    piece_elements = 1 << 25
    """The most of a matrix that is read at once."""
    small_table = 1 << 20
    """An embedding of up to so many elements is quicker to read whole than row by row."""
    narrowest_tuned = 512
    """Narrower matrices stay in float32: they are cheap, and a rounded router changes experts."""

    def __init__(self, fetch: Fetch | None, device: torch.device, *, exact: bool = False) -> None:
        """With ``exact``, every product is in float32."""
        self.device = device
        self.precision = torch.float32
        """The narrowest type in which a product has been computed."""
        self.is_dry_run = self._centering = False
        self.fetch, self._exact = fetch, exact
        self._following: dict[Weight | None, Weight | None] = {None: None}
        self._ahead: dict[Piece, Future[torch.Tensor]] = {}
        self._reader = ThreadPoolExecutor(1, thread_name_prefix="weights")

    def drain(self) -> None:
        """Wait for the reads that were started ahead of need, and drop their values."""
        self._reader.submit(self._ahead.clear).result()

    @contextmanager
    def dry_run(self) -> Iterator[None]:
        """Products read nothing and return made-up values, while the weights' order is recorded."""
        self.is_dry_run = True
        try:
            yield
        finally:
            self.is_dry_run = False

    @contextmanager
    def centered(self) -> Iterator[None]:
        """Multiply a matrix's mean row apart, in float32. A head's is large enough that rounding
        it would swamp the logits."""
        self._centering = True
        try:
            yield
        finally:
            self._centering = False

    @contextmanager
    def exactly(self) -> Iterator[None]:
        """Every product in this block is in float32."""
        before, self._exact = self._exact, True
        try:
            yield
        finally:
            self._exact = before

    def read(self, weight: Weight, start: int, stop: int) -> torch.Tensor:
        """Rows, on the CPU and in their stored type."""
        shape, width = (stop - start, *weight.shape[1:]), math.prod(weight.shape[1:])
        kind: torch.dtype = getattr(torch, weight.dtype)
        if weight.place:
            path, offset = weight.place
            # If rotation has taken the file, it is fetched from the reader that holds it open.
            with suppress(FileNotFoundError), path.open("rb") as file:
                if weight.inode in (None, os.fstat(file.fileno()).st_ino):
                    values = torch.empty(shape, dtype=kind)
                    file.seek(offset + start * width * kind.itemsize)
                    buffer = values.view(-1).view(torch.uint8).numpy().data
                    if file.readinto(buffer) < values.nbytes:
                        raise ChangedError(f"{path} was cut short while it was being read.")
                    return values
        assert self.fetch
        fetched = self.fetch(weight.name, start * width, stop * width)
        sent_as = torch.float32 if kind.is_floating_point else kind
        return torch.from_numpy(fetched.view("uint8")).view(sent_as).view(shape).to(kind)

    def pieces(self, weight: Weight) -> Iterator[torch.Tensor]:
        """A matrix's rows. While one piece is in use, the next that will be wanted is read."""
        if self.is_dry_run:
            if weight not in self._following:  # The last one seen is the last key.
                self._following[next(reversed(self._following))] = weight
                self._following[weight] = None
            return
        own, following = self.pieces_of(weight), self._following.get(weight)
        coming = own[1:] + (self.pieces_of(following) if following else [])
        for number, piece in enumerate(own):
            early = self._ahead.get(piece)
            values = early.result() if early else self.read(*piece)
            self._ahead = {p: self._reader.submit(self.read, *p) for p in coming[number:][:1]}
            yield values

    def product(self, x: torch.Tensor, pieces: Iterable[torch.Tensor], rows: int) -> torch.Tensor:
        """x · Wᵀ in float32, for a W that comes in pieces of its rows."""
        tuned = min(rows, x.shape[1]) >= self.narrowest_tuned and not self.is_dry_run
        kind, multiply = self.tuned_product() if tuned else _PRODUCTS[0]
        self.precision = kind if tuned else self.precision
        result, narrowed, done = x.new_empty(len(x), rows), x.to(kind), 0
        for piece in pieces:
            part, piece = result[:, done : done + len(piece)], piece.to(self.device)
            done += len(piece)
            if self._centering and kind is not torch.float32:
                piece = piece if piece.dtype is kind else piece.float()
                mean = piece[:: max(1, len(piece) // 64)].mean(dim=0)
                part.copy_(multiply(narrowed, (piece - mean).to(kind)))
                part += x @ mean.float()[:, None]
            else:
                part.copy_(multiply(narrowed, piece.to(kind)))
        if self.is_dry_run:
            result = x @ _noise(x.shape[1], x.device).T @ _noise(rows, x.device) * rows**0.5 / 10
        return result

    def tuned_product(self) -> Product:
        return _fastest_product(self.device, self._exact)

    def pieces_of(self, weight: Weight) -> list[Piece]:
        return [(weight, *span) for span in self.spans(weight.shape)]

    def spans(self, shape: Sequence[int]) -> list[tuple[int, int]]:
        rows = shape[0]
        count = max(1, min(rows, math.ceil(math.prod(shape) / self.piece_elements)))
        return [(rows * n // count, rows * (n + 1) // count) for n in range(count)]


@cache
def _fastest_product(device: torch.device, exact: bool) -> Product:
    """Time each way to multiply, and return the fastest.

    A processor without native bfloat16 is slower in it than in float32, and on AMD's, oneDNN can
    be twice as fast as torch's usual library.
    """
    plain, *others = _PRODUCTS
    best, least = plain, _seconds(plain, device)
    for product in others[:1] if exact else others:
        with suppress(RuntimeError, TypeError):  # This device or this build has no such product.
            if (seconds := _seconds(product, device)) * _WORTHWHILE_SPEEDUP < least:
                best, least = product, seconds
    return best


def _seconds(product: Product, device: torch.device) -> float:
    (kind, multiply), size = product, 1024 if device.type == "cpu" else 4096
    matrix = torch.ones(size, size, dtype=kind, device=device)
    return min(timeit.repeat(lambda: multiply(matrix[:256], matrix)[0, 0].item(), number=1))


def _linear(x: torch.Tensor, matrix: torch.Tensor) -> torch.Tensor:
    return x @ matrix.T


def _onednn(x: torch.Tensor, matrix: torch.Tensor) -> torch.Tensor:
    product: torch.Tensor = torch.nn.functional.linear(x.to_mkldnn(), matrix).to_dense()
    return product


_PRODUCTS: list[Product] = [
    (torch.float32, _linear),
    (torch.float32, _onednn),
    (torch.bfloat16, _linear),
]


@cache
def _noise(size: int, device: torch.device) -> torch.Tensor:
    seeded = torch.Generator().manual_seed(size)
    return torch.randn(_DRY_RUN_RANK, size, generator=seeded).div_(size**0.5).to(device)
