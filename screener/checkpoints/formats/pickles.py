"""Reads a pickle as inert data. Nothing that it names is imported, and nothing is called.

`pickle.Unpickler` with a restricted `find_class` would stop code from running, but a few bytes
could still make it allocate gigabytes (a memo index, a declared length) or hash for ever (a key of
nested tuples). So the standard library only splits the opcodes, and this module follows them.
"""

import io
import pickletools
import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

from screener.checkpoints.formats import limits

_MAX_PAIRS = 1_000_000  # In one dict, which is held twice as it grows.
_LITERALS = (
    "INT BININT BININT1 BININT2 LONG LONG1 LONG4 FLOAT BINFLOAT STRING BINSTRING SHORT_BINSTRING "
    "UNICODE BINUNICODE BINUNICODE8 SHORT_BINUNICODE BINBYTES BINBYTES8 SHORT_BINBYTES BYTEARRAY8 "
    "NONE"
)


@dataclass(eq=False, repr=False, slots=True)
class Stub:
    """Stands for a class or function that a pickle names, or for the result of calling one."""

    module: str
    name: str
    args: tuple[Any, ...] = ()
    state: Any = None
    items: dict[Any, Any] = field(default_factory=dict)


class PickleEndedError(Exception):
    """The bytes ran out before the pickle did."""


def unpickle(file: str, stream: io.BytesIO) -> Any:
    """The next pickle in the stream, made of plain containers and stubs."""
    machine = _Machine()
    most_steps, most_memory = limits.MAX_PICKLE_STEPS, limits.MAX_PICKLE_MEMORY
    try:
        for count, (opcode, argument, _) in enumerate(pickletools.genops(stream)):
            machine.memory += _BYTES_KEPT.get(opcode.name, 0)
            if type(argument) is str:
                machine.memory += len(argument) * (1 if argument.isascii() else 4)
            if count > most_steps or machine.memory > most_memory:
                limits.enforce(file, "pickle steps", count, most_steps, limits.MERGE_RANKS)
                limits.enforce(
                    file, "bytes of objects", machine.memory, most_memory, limits.MERGE_RANKS
                )
            _STEPS[opcode.name](machine, argument)
        return machine.stack.pop()
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        if not stream.read(1):
            raise PickleEndedError from error
        raise limits.damaged(file, "its pickle does not parse") from error


def unpickle_whole(file: str, data: bytes) -> Any:
    try:
        return unpickle(file, io.BytesIO(data))
    except PickleEndedError as error:
        raise limits.damaged(file, "its pickle ends early") from error


def entries(value: object) -> dict[Any, Any]:
    """The items of a dict or of a subclass such as OrderedDict; empty for anything else."""
    if not isinstance(value, Stub):
        return value if isinstance(value, dict) else {}
    if value.name == "OrderedDict" and value.args and isinstance(value.args[0], list):
        pairs, value.args = value.args[0], ()  # As Python 2 wrote it.
        value.items = {_key(p[0]): p[1] for p in pairs if isinstance(p, list) and len(p) == 2}
    return value.items


def attributes(value: object) -> dict[Any, Any]:
    return entries(value.state) if isinstance(value, Stub) else {}


def sequence(value: object) -> Any:
    """The numbers of a ``torch.Size``; anything else as it is."""
    if isinstance(value, Stub) and value.name == "Size" and value.args:
        return value.args[0]
    return value


def _key(key: object) -> object:
    """Keys that could be slow to hash are told apart by identity instead."""
    if isinstance(key, str | Stub) or (isinstance(key, int) and key.bit_length() < 64):
        return key
    return object()


class _Machine:
    def __init__(self) -> None:
        self.stack: list[Any] = []
        self.marks: list[int] = []
        self.memory = 0
        self.memo: list[Any] = []  # A dict would take ten times the memory.

    def take(self, count: int) -> list[Any]:
        return [self.stack.pop() for _ in range(count)][::-1]

    def marked(self) -> list[Any]:
        mark = self.marks.pop()
        values = self.stack[mark:]
        del self.stack[mark:]
        return values

    def remember(self, index: int) -> None:
        if not 0 <= index <= limits.MAX_PICKLE_STEPS:
            raise ValueError(index)
        self.memo += [None] * (index + 1 - len(self.memo))
        self.memo[index] = self.stack[-1]

    def name(self, module: object, name: object) -> None:
        if not isinstance(module, str) or not isinstance(name, str):
            raise TypeError(name)
        self.stack.append(Stub(module, name))

    def call(self, function: Stub, args: object, *_: object) -> None:
        if not isinstance(args, tuple):
            raise TypeError(args)
        self.stack.append(Stub(function.module, function.name, args))

    def build(self, state: object) -> None:
        if isinstance(target := self.stack[-1], Stub):
            target.state = state

    def extend(self, values: Iterable[object]) -> None:
        if isinstance(target := self.stack[-1], list):
            target.extend(values)

    def update(self, flat: list[Any]) -> None:
        target = self.stack[-1]
        items = target.items if isinstance(target, Stub) else target
        if len(items) + len(flat) // 2 > _MAX_PAIRS:
            raise ValueError(len(flat))
        before = sys.getsizeof(items)
        keys = [_key(key) for key in flat[::2]]
        items.update(zip(keys, flat[1::2], strict=True))
        self.memory += sys.getsizeof(items) - before + 16 * sum(type(k) is object for k in keys)

    def make_dict(self) -> None:
        flat = self.marked()
        self.stack.append({})
        self.update(flat)


_STEPS_BY_NAMES: dict[str, Callable[[_Machine, Any], object]] = {
    _LITERALS: lambda m, value: m.stack.append(value),
    "PROTO FRAME STOP": lambda m, _: None,
    "NEWTRUE": lambda m, _: m.stack.append(True),
    "NEWFALSE": lambda m, _: m.stack.append(False),
    "MARK": lambda m, _: m.marks.append(len(m.stack)),
    "POP": lambda m, _: m.stack.pop(),
    "POP_MARK": lambda m, _: m.marked(),
    "DUP": lambda m, _: m.stack.append(m.stack[-1]),
    "PUT BINPUT LONG_BINPUT": _Machine.remember,
    "MEMOIZE": lambda m, _: m.remember(len(m.memo)),
    "GET BINGET LONG_BINGET": lambda m, index: m.stack.append(m.memo[index]),
    "EMPTY_TUPLE": lambda m, _: m.stack.append(()),
    "TUPLE": lambda m, _: m.stack.append(tuple(m.marked())),
    "TUPLE1": lambda m, _: m.stack.append((m.stack.pop(),)),
    "TUPLE2": lambda m, _: m.stack.append(tuple(m.take(2))),
    "TUPLE3": lambda m, _: m.stack.append(tuple(m.take(3))),
    "EMPTY_LIST EMPTY_SET": lambda m, _: m.stack.append([]),
    "LIST FROZENSET": lambda m, _: m.stack.append(m.marked()),
    "APPEND": lambda m, _: m.extend(m.take(1)),
    "APPENDS ADDITEMS": lambda m, _: m.extend(m.marked()),
    "EMPTY_DICT": lambda m, _: m.stack.append({}),
    "DICT": lambda m, _: m.make_dict(),
    "SETITEM": lambda m, _: m.update(m.take(2)),
    "SETITEMS": lambda m, _: m.update(m.marked()),
    "GLOBAL": lambda m, names: m.name(*names.split(" ", 1)),
    "STACK_GLOBAL": lambda m, _: m.name(*m.take(2)),
    "REDUCE NEWOBJ": lambda m, _: m.call(*m.take(2)),
    "NEWOBJ_EX": lambda m, _: m.call(*m.take(3)),
    "INST OBJ": lambda m, _: m.stack.append(Stub("", "instance", tuple(m.marked()))),
    "BUILD": lambda m, _: m.build(m.stack.pop()),
    "BINPERSID": lambda m, _: m.stack.append(Stub("", "persistent", (m.stack.pop(),))),
}
_STEPS = {name: step for names, step in _STEPS_BY_NAMES.items() for name in names.split()}
# What a step may leave allocated in CPython, beside one pointer.
_BYTES_KEPT = {
    name: size
    for names, size in {
        _LITERALS: 56,
        "BININT1 NONE": 0,
        "MARK BININT BININT2": 32,
        "TUPLE TUPLE1 TUPLE2 TUPLE3 EMPTY_LIST EMPTY_SET LIST FROZENSET EMPTY_DICT DICT": 64,
        "REDUCE NEWOBJ NEWOBJ_EX STACK_GLOBAL": 136,
        "BINPERSID INST OBJ GLOBAL": 240,
    }.items()
    for name in names.split()
}
