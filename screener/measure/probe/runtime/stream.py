"""Reads a model's weights as its products need them, and does those products."""

import math
import timeit
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache

import torch

from screener.measure.probe.contents import Fetch, Weight
from screener.measure.probe.runtime.feed import Feed, Piece
from screener.sources.files import Span

_WORTHWHILE_SPEEDUP = 1.25
_DRY_RUN_RANK = 8

Product = tuple[torch.dtype, Callable[[torch.Tensor, torch.Tensor, torch.Tensor], object]]
"""The operands' type, and a function of x, W and a float32 result that it fills with x · Wᵀ."""


class Stream:
    piece_elements = 1 << 23
    """The most of a matrix that is read at once."""
    small_table = 1 << 20
    """An embedding of up to so many elements is quicker to read whole than row by row."""
    narrowest_tuned = 512
    """Narrower matrices stay in float32: they are cheap, and a rounded router changes experts."""

    def __init__(
        self, fetch: Fetch | None, device: torch.device, *, exact: bool = False, threads: int = 1
    ) -> None:
        """With ``exact``, every product is in float32."""
        self.device = device
        self.precision = torch.float32
        """The narrowest type in which a product has been computed."""
        self.is_dry_run = self._centering = False
        # On the host, the products need the threads, and one reader keeps up with them.
        self.feed = Feed(fetch, device, readers=1 if device.type == "cpu" else threads)
        self._exact = exact
        self._following: dict[Weight | None, Weight | None] = {None: None}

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

    def read(self, weight: Weight, spans: Sequence[Span]) -> torch.Tensor:
        """Spans of rows on the host, with any adapter's update."""
        rows = self.feed.read(weight, spans)
        if not (update := weight.update):
            return rows
        left, right = self.feed.read(update.left, spans).float(), self.whole(update.right).float()
        return rows.float().addmm_(left, right, alpha=update.scale)

    def whole(self, weight: Weight) -> torch.Tensor:
        return self.read(weight, [(0, weight.shape[0])])

    def linear(self, x: torch.Tensor, weight: Weight) -> torch.Tensor:
        """x · Wᵀ. An adapter's factors are multiplied apart, so no merged matrix is ever made."""
        result = self.product(x, self.pieces(weight), weight.shape[0])
        if (update := weight.update) and not self.is_dry_run:
            left, right = (self.whole(each).to(x) for each in (update.left, update.right))
            result.addmm_(x @ right.T, left.T, alpha=update.scale)
        return result

    def pieces(self, weight: Weight) -> Iterator[torch.Tensor]:
        """A matrix's stored rows. While one piece is in use, the next that are wanted are read."""
        if self.is_dry_run:
            if weight not in self._following:  # The last one seen is the last key.
                self._following[next(reversed(self._following))] = weight
                self._following[weight] = None
            return
        yield from self.feed.pieces(self.pieces_of(weight), self._after(weight))

    def _after(self, weight: Weight) -> Iterator[Piece]:
        following: Weight | None = weight
        while following := self._following.get(following):
            yield from self.pieces_of(following)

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
                multiply(narrowed, (piece - mean).to(kind), part)
                part += x @ mean.float()[:, None]
            else:
                multiply(narrowed, piece.to(kind), part)
        if self.is_dry_run:
            result = x @ _noise(x.shape[1], x.device).T @ _noise(rows, x.device) * rows**0.5 / 10
        return result

    def tuned_product(self) -> Product:
        return _fastest_product(self.device, self._exact)

    def pieces_of(self, weight: Weight) -> list[Piece]:
        return [(weight, *span) for span in self.spans(weight.shape)]

    def spans(self, shape: Sequence[int]) -> list[Span]:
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
        with suppress(RuntimeError, AttributeError):  # This device or build has no such product.
            if (seconds := _seconds(product, device)) * _WORTHWHILE_SPEEDUP < least:
                best, least = product, seconds
    return best


def _seconds(product: Product, device: torch.device) -> float:
    (kind, multiply), size = product, 1024 if device.type == "cpu" else 4096
    matrix = torch.ones(size, size, dtype=kind, device=device)
    result = torch.empty(256, size, device=device)

    def once() -> None:
        multiply(matrix[:256], matrix, result)
        result[0, 0].item()  # A GPU is waited for.

    return min(timeit.repeat(once, number=1, repeat=3))


def _in_place(x: torch.Tensor, matrix: torch.Tensor, result: torch.Tensor) -> None:
    torch.mm(x, matrix.T, out=result)


def _narrow(x: torch.Tensor, matrix: torch.Tensor, result: torch.Tensor) -> None:
    result.copy_(x @ matrix.T)


def _onednn(x: torch.Tensor, matrix: torch.Tensor, result: torch.Tensor) -> None:
    result.copy_(torch.ops.mkldnn._linear_pointwise(x, matrix, None, "none", [], ""))


_PRODUCTS: list[Product] = [
    (torch.float32, _in_place),
    (torch.float32, _onednn),
    (torch.bfloat16, _narrow),
]


@cache
def _noise(size: int, device: torch.device) -> torch.Tensor:
    seeded = torch.Generator().manual_seed(size)
    return torch.randn(_DRY_RUN_RANK, size, generator=seeded).div_(size**0.5).to(device)
