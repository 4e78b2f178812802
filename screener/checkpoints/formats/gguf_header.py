"""Parses the header of a GGUF file, versions 2 and 3."""

import struct
from dataclasses import dataclass
from typing import Any

from screener.checkpoints.documents import MAX_TEXT_BYTES
from screener.checkpoints.formats import limits
from screener.checkpoints.formats.containers import CutShortError, first_bytes
from screener.checkpoints.formats.limits import damaged
from screener.core.errors import UnsupportedError
from screener.sources.files import File

_MAGIC = b"GGUF"
_NUMBERS = {
    0: "B",
    1: "b",
    2: "H",
    3: "h",
    4: "I",
    5: "i",
    6: "f",
    7: "?",
    10: "Q",
    11: "q",
    12: "d",
}
_STRING, _ARRAY = 8, 9
_DEFAULT_ALIGNMENT = 32


@dataclass(frozen=True)
class Entry:
    name: str
    shape: tuple[int, ...]
    """Rows first. The file lists the dimensions the other way round."""
    kind: int
    offset: int


@dataclass(frozen=True)
class Header:
    metadata: dict[str, Any]
    entries: list[Entry]
    data_start: int


def read_header(file: File) -> Header:
    cursor = _Cursor(file)
    if cursor.take(len(_MAGIC)) != _MAGIC:
        raise damaged(file.name, "it does not begin with GGUF")
    if (version := cursor.number("I")) not in (2, 3):
        raise UnsupportedError(
            f"{file.name} is big-endian, or of GGUF version {version}. Convert the model again."
        )
    tensor_count, setting_count = cursor.number("Q"), cursor.number("Q")
    limits.enforce(file.name, "tensors", tensor_count, limits.MAX_GGUF_ENTRIES)
    limits.enforce(file.name, "settings", setting_count, limits.MAX_GGUF_ENTRIES)
    metadata = {cursor.text(): cursor.value(cursor.number("I")) for _ in range(setting_count)}
    entries = [cursor.entry() for _ in range(tensor_count)]
    alignment = metadata.get("general.alignment", _DEFAULT_ALIGNMENT)
    if type(alignment) is not int or alignment < 1 or alignment.bit_count() != 1:
        raise damaged(file.name, "its alignment is not a power of two")
    return Header(metadata, entries, cursor.position + -cursor.position % alignment)


class _Cursor:
    """Nothing states the header's length, so it is fetched in growing steps."""

    def __init__(self, file: File) -> None:
        self._file, self._data = file, first_bytes(file)
        self._items = 0
        self.position = 0

    def take(self, length: int) -> bytes:
        start, self.position = self.position, self.position + length
        if self.position > len(self._data):
            self._fetch()
        return self._data[start : self.position]

    def number(self, code: str) -> Any:
        return self.numbers(code, 1)[0]

    def numbers(self, code: str, count: int) -> tuple[Any, ...]:
        data = self.take(count * struct.calcsize(f"<{code}"))
        return struct.unpack(f"<{count}{code}", data)

    def text(self) -> str:
        data = self.take(int.from_bytes(self.take(8), "little"))
        # Only an embedded tokenizer.json is longer, and it is not used.
        return data[:MAX_TEXT_BYTES].decode(errors="replace")

    def value(self, kind: int) -> Any:
        if kind == _STRING:
            return self.text()
        if kind != _ARRAY:
            return self.number(self._code(kind))
        kind, count = self.number("I"), self.number("Q")
        self._items += count
        limits.enforce(self._file.name, "list items", self._items, limits.MAX_LIST_ITEMS)
        if kind == _STRING:
            return [self.text() for _ in range(count)]
        return list(self.numbers(self._code(kind), count))

    def entry(self) -> Entry:
        name, rank = self.text(), self.number("I")
        limits.enforce(self._file.name, "dimensions", rank, limits.MAX_DIMENSIONS)
        shape = limits.checked_shape(self._file.name, name, self.numbers("Q", rank)[::-1])
        return Entry(name, shape, self.number("I"), self.number("Q"))

    def _code(self, kind: int) -> str:
        if kind not in _NUMBERS:  # llama.cpp, too, refuses a list of lists.
            raise damaged(self._file.name, f"a setting has the unknown type {kind}")
        return _NUMBERS[kind]

    def _fetch(self) -> None:
        name, size = self._file.name, self._file.size
        limits.enforce(name, "bytes of header", self.position, limits.MAX_HEADER_BYTES)
        if self.position > size:
            raise CutShortError(name, f"{size:,} bytes, ending inside the header")
        self._data += self._file.read(
            len(self._data), min(2 * self.position, size, limits.MAX_HEADER_BYTES)
        )
