"""A tensor that holds no values, and reads them whenever torch computes with it.

transformers loads these as it would any weights, and its renaming, fusing and splitting of them is
only recorded. Model code then runs unchanged. There is no other way to the values, so none can
be missed: an operation that is not known here reads its whole operand.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from screener.core.errors import UnsupportedError
from screener.measure.probe.contents import Weight
from screener.measure.probe.runtime.stream import Stream

aten = torch.ops.aten
_COPIES = {aten.alias, aten.clone, aten.detach}
_REARRANGEMENTS = {
    *(aten.cat, aten.stack, aten.split, aten.split_with_sizes, aten.select, aten.slice),
    *(aten.t, aten.transpose, aten.permute, aten.squeeze, aten.unsqueeze),
    *(aten.view.default, aten._unsafe_view),
}


@dataclass(frozen=True, eq=False)
class _Step:
    """A deferred operation."""

    operation: Callable[..., Any]
    arguments: tuple[Any, ...]
    output: int = 0

    def run(self, read: Callable[["Lazy"], torch.Tensor]) -> torch.Tensor:
        results = self.operation(*tree_map_only(Lazy, read, self.arguments))
        result: torch.Tensor = tree_leaves(results)[self.output]
        return result


@dataclass(frozen=True, eq=False)
class _Blend:
    """start + share × (end − start). Rows that ``start`` lacks, as of new tokens, stay put."""

    start: torch.Tensor
    end: torch.Tensor
    share: float

    def rows(self, first: int, stop: int) -> torch.Tensor:
        own = _rows(self.end, first, stop).to(torch.float32, copy=True)
        if first < len(self.start):
            origin = _rows(self.start, first, min(stop, len(self.start))).to(own)
            own[: len(origin)].lerp_(origin, 1 - self.share)
        return own


_Origin = Weight | _Step | _Blend


class Lazy(torch.Tensor):
    origin: _Origin
    stream: Stream
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, like: torch.Tensor, origin: _Origin, stream: Stream) -> "Lazy":
        """``like`` gives the shape and the type, and the device unless that is ``meta``."""
        device = torch.device("cpu") if like.is_meta else like.device
        lazy = cls._make_wrapper_subclass(cls, like.shape, dtype=like.dtype, device=device)
        lazy.origin, lazy.stream = origin, stream
        return lazy

    def __repr__(self, **_: object) -> str:  # type: ignore[override]
        return f"Lazy({tuple(self.shape)})"

    def on(self, device: torch.device) -> "Lazy":
        like = torch.empty((), dtype=self.dtype, device=device).expand(self.shape)
        return Lazy(like, self.origin, self.stream)

    def load(self) -> torch.Tensor:
        return self._stored().to(self.device).to(self.dtype).contiguous()

    def _stored(self) -> torch.Tensor:
        """The values, on the CPU and in whatever type they were read."""
        origin = self.origin
        if not isinstance(origin, _Step):
            return _rows(self, 0, len(self) if self.ndim else 1).view(self.shape)
        source, *rest = origin.arguments
        if origin.operation is aten.select.int and rest[0] == 0:
            return _rows(source, index := rest[1] % len(source), index + 1)[0]
        if origin.operation is aten.view.default:
            origin = replace(origin, operation=torch.reshape)
        return origin.run(Lazy._stored)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, operation: Any, _: object, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor)]
        first, kind = tensors[0], operation.overloadpacket
        if isinstance(first, Lazy) and kind in _COPIES:
            return Lazy(first, first.origin, first.stream)
        if isinstance(first, Lazy) and operation._schema.is_mutable:
            return _change(first, operation, args, kwargs)
        all_lazy = all(isinstance(tensor, Lazy) for tensor in tensors)
        if all_lazy and {kind, operation} & _REARRANGEMENTS and not kwargs:
            return _defer(tensors[0], operation, args)
        shortcut = _SHORTCUTS.get(operation)
        if shortcut and not kwargs and (result := shortcut(*args)) is not None:
            return result
        args, kwargs = tree_map_only(Lazy, Lazy.load, (args, kwargs or {}))
        return operation(*args, **kwargs)


def blend(start: torch.Tensor, end: torch.Tensor, share: float, stream: Stream) -> torch.Tensor:
    """A point on the line through two weights. A matrix is worked out only as it is read."""
    if end.ndim < 2:
        return _Blend(start.view(-1), end.view(-1), share).rows(0, end.numel()).view(end.shape)
    return Lazy(end, _Blend(start, end, share), stream)


def _rows(tensor: torch.Tensor, start: int, stop: int) -> torch.Tensor:
    """A span of the first axis. This is how one expert, or a piece of a matrix, is read alone."""
    if not isinstance(tensor, Lazy):
        return tensor[start:stop]
    origin = tensor.origin
    if isinstance(origin, Weight):
        return tensor.stream.read(origin, [(start, stop)])
    if isinstance(origin, _Blend):
        return origin.rows(start, stop)
    source, *axes = origin.arguments
    if origin.operation is aten.stack.default and not any(axes) and stop == start + 1:
        return Lazy._stored(source[start])[None]
    across = (aten.cat.default, aten.transpose.int)
    if origin.operation in across and axes and all(axis % tensor.ndim for axis in axes):
        return origin.run(lambda part: _rows(part, start, stop))
    return tensor._stored()[start:stop]


def _defer(first: Any, operation: Any, args: tuple[Any, ...]) -> Any:
    def blank(lazy: Lazy) -> torch.Tensor:
        return torch.empty(lazy.shape, dtype=lazy.dtype, device="meta")

    shaped = operation(*tree_map_only(Lazy, blank, args))
    results = [
        Lazy(like, _Step(operation, args, number), first.stream).on(first.device)
        for number, like in enumerate(tree_leaves(shaped))
    ]
    return results[0] if isinstance(shaped, torch.Tensor) else results


def _change(target: Lazy, operation: Any, args: tuple[Any, ...], kwargs: Any) -> Lazy:
    """RWKV rescales its weights in place. A change through a view would not reach its weight."""
    if not isinstance(target, torch.nn.Parameter):
        raise UnsupportedError(f"the model changes a part of a weight as it runs ({operation})")
    before = target.on(target.device)
    target.origin = _Step(lambda _: operation(before.load(), *args[1:], **kwargs).cpu(), (None,))
    return target


def _multiply(x: torch.Tensor, matrix: torch.Tensor) -> torch.Tensor | None:
    if isinstance(x, Lazy) or not isinstance(matrix, Lazy) or x.dtype is not torch.float32:
        return None
    stream, origin = matrix.stream, matrix.origin
    if isinstance(origin, _Step) and origin.operation in (aten.t.default, aten.permute.default):
        stored = origin.arguments[0]
        transposes = origin.arguments[1:] in ((), ([1, 0],))
        if transposes and isinstance(stored.origin, Weight):
            return stream.linear(x, stored.origin)
        if transposes and isinstance(stored.origin, _Blend):
            pieces = (_rows(stored, *span) for span in stream.spans(stored.shape))
            return stream.product(x, pieces, len(stored))

    def whole() -> Iterator[torch.Tensor]:
        if not stream.is_dry_run:
            yield Lazy._stored(matrix).T

    return stream.product(x, whole(), matrix.shape[1])


def _multiply_and_add(bias: torch.Tensor, x: torch.Tensor, matrix: torch.Tensor) -> Any:
    product = _multiply(x, matrix)
    return None if product is None else product.add_(bias)


def _multiply_each(xs: torch.Tensor, matrices: torch.Tensor) -> torch.Tensor:
    return torch.stack([xs[number] @ matrices[number] for number in range(len(xs))])


def _look_up(table: torch.Tensor, ids: torch.Tensor, *_: object) -> torch.Tensor | None:
    if not (isinstance(table, Lazy) and isinstance(table.origin, Weight | _Blend)):
        return None
    if table.numel() <= table.stream.small_table:
        return None
    wanted, places = ids.unique(return_inverse=True)
    if wanted[0] < 0 or wanted[-1] >= len(table):
        raise IndexError("index out of range in an embedding")
    spans = [(index, index + 1) for index in wanted.tolist()]
    if isinstance(table.origin, Weight):  # At once, since the rows may lie across a network.
        rows = table.stream.read(table.origin, spans)
    else:
        rows = torch.cat([_rows(table, *span) for span in spans])
    return rows.to(table.device, table.dtype)[places]


def _equal(one: Any, other: Any) -> bool | None:
    """transformers compares a stored head with the matrix that the config ties it to."""
    weights = [getattr(tensor, "origin", None) for tensor in (one, other)]
    if one.shape != other.shape or not one.ndim or not all(isinstance(w, Weight) for w in weights):
        return None
    spans = one.stream.spans(one.shape)
    return all(_rows(one, *span).float().equal(_rows(other, *span).float()) for span in spans)


_SHORTCUTS: dict[object, Callable[..., Any]] = {
    aten.mm.default: _multiply,
    aten.addmm.default: _multiply_and_add,
    aten.bmm.default: _multiply_each,
    aten.embedding.default: _look_up,
    aten.equal.default: _equal,
}
"""Operations that need only a part of a weight at a time. None means to read it whole."""
