"""Reads GGUF: settings and a vocabulary, a table of tensors, and then their quantized values.

The gguf package's reader needs a local file and takes seconds over a vocabulary, so the header is
parsed here. The package gives the block sizes and decodes the blocks.
"""

import math
import struct
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import numpy as np
from gguf.constants import GGML_QUANT_SIZES, GGMLQuantizationType
from gguf.quants import dequantize

from screener.checkpoints.checkpoint import WeightSet
from screener.checkpoints.dialects.gguf_config import basic_config, whole_config
from screener.checkpoints.dialects.gguf_tensors import ARCHITECTURES, from_gguf
from screener.checkpoints.documents import MAX_TEXT_BYTES
from screener.checkpoints.formats import limits
from screener.checkpoints.formats.codes import (
    FP4_VALUES,
    Array,
    Quantized,
    as_floats,
    look_up,
    scale,
)
from screener.checkpoints.formats.headers import (
    TruncatedError,
    first_bytes,
    truncation,
)
from screener.checkpoints.formats.limits import damaged
from screener.checkpoints.formats.shards import read_series
from screener.checkpoints.formats.stored import TYPE_NAMES, StoredTensor
from screener.checkpoints.tensor import Tensor
from screener.checkpoints.tokenizers.embedded import gguf_vocabulary
from screener.checkpoints.tokenizers.rebuilding import tokenizer_files
from screener.core.errors import UnsupportedError
from screener.sources.files import File, Folder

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
LAYOUT = "gguf"


@dataclass(frozen=True)
class _TensorInfo:
    name: str
    shape: tuple[int, ...]
    """The rows come first here, though the file lists the dimensions in reverse."""
    kind: int
    offset: int


def _read_header(file: File) -> tuple[dict[str, Any], list[_TensorInfo], int]:
    """Returns the metadata, the table of tensors, and the offset at which their values start."""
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
    return metadata, entries, cursor.position + -cursor.position % alignment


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

    def entry(self) -> _TensorInfo:
        name, rank = self.text(), self.number("I")
        limits.enforce(self._file.name, "dimensions", rank, limits.MAX_DIMENSIONS)
        shape = limits.checked_shape(self._file.name, name, self.numbers("Q", rank)[::-1])
        return _TensorInfo(name, shape, self.number("I"), self.number("Q"))

    def _code(self, kind: int) -> str:
        if kind not in _NUMBERS:  # llama.cpp, too, refuses a list of lists.
            raise damaged(self._file.name, f"a setting has the unknown type {kind}")
        return _NUMBERS[kind]

    def _fetch(self) -> None:
        name, size = self._file.name, self._file.size
        limits.enforce(name, "bytes of header", self.position, limits.MAX_HEADER_BYTES)
        if self.position > size:
            raise TruncatedError(name, f"{size:,} bytes, ending inside the header")
        self._data += self._file.read(
            len(self._data), min(2 * self.position, size, limits.MAX_HEADER_BYTES)
        )


def read_gguf(folder: Folder, name: str) -> WeightSet:
    """llama.cpp goes by the file's own settings, whatever config lies beside it."""
    weights = read_series(folder, name, _read_split)
    metadata, tensors, sizes = weights.arguments, weights.tensors, dict[str, Any]()
    if (embed := tensors.get("token_embd.weight")) and len(embed.shape) == 2:
        sizes["vocab_size"] = embed.shape[0]
    if "output.weight" in tensors or not weights.is_incomplete:
        # llama.cpp falls back on the input matrix when no head is stored.
        sizes["tie_word_embeddings"] = "output.weight" not in tensors
    weights = replace(weights, config=basic_config(metadata) | sizes, config_prevails=True)
    try:
        if (architecture := metadata.get("general.architecture")) not in ARCHITECTURES:
            known = ", ".join(ARCHITECTURES)
            raise UnsupportedError(f"screener runs {known} files, and not {architecture!s:.40}")
        config = whole_config(metadata, tensors) | sizes
        return replace(weights, config=config, tensors=from_gguf(tensors, architecture, config))
    except UnsupportedError as error:
        reason = str(error)
    except (LookupError, TypeError, ValueError, ArithmeticError) as error:
        reason = f"its settings or tensors are not as expected ({error!r:.100})"
    advice = "probe the model that it was converted from"
    return replace(weights, unmapped=f"this GGUF cannot be run: {reason}; {advice}")


def _read_split(file: File) -> WeightSet:
    try:
        metadata, entries, data_start = _read_header(file)
    except TruncatedError as error:
        return error.weights(LAYOUT, file)
    if metadata.get("general.type") == "adapter":
        raise UnsupportedError(f"{file.name} is a GGUF adapter. Screen its PEFT folder instead.")
    placed = [_tensor(file, data_start, entry) for entry in entries]
    end = max((stored.end for _, stored in placed), default=data_start)
    if data_start + sum(stored.end - stored.offset for _, stored in placed) > end:
        raise damaged(file.name, "its tensors overlap")
    vocabulary = gguf_vocabulary(metadata)
    return WeightSet(
        LAYOUT,
        {tensor.name: tensor for tensor, stored in placed if stored.end <= file.size},
        (file,),
        arguments=metadata,
        vocabulary=vocabulary,
        tokenizer_files=cache(partial(tokenizer_files, metadata, vocabulary))
        if vocabulary
        else None,
        truncated=truncation(file, end) if placed else {},
    )


def _tensor(file: File, data_start: int, entry: _TensorInfo) -> tuple[Tensor, StoredTensor]:
    """Returns the tensor, and the stored bytes that it is decoded from."""
    name, shape, offset = entry.name, entry.shape, data_start + entry.offset
    if entry.kind not in GGML_QUANT_SIZES:
        raise limits.unknown_type(file.name, name, f"GGML type {entry.kind}")
    kind = GGMLQuantizationType(entry.kind)
    if kind.name in TYPE_NAMES:
        stored = StoredTensor(name, shape, TYPE_NAMES[kind.name], file, offset)
        return stored, stored
    length, width = GGML_QUANT_SIZES[kind]
    if not shape or shape[-1] % length:
        raise damaged(file.name, f"the rows of {name} are not whole {kind.name} blocks")
    blocks = StoredTensor(name, (math.prod(shape) // length * width,), "uint8", file, offset)
    blocks.unpacked_size = math.prod(shape)
    if not _can_decode(kind):
        return blocks, blocks
    decode = _mxfp4 if kind.name == "MXFP4" else lambda data: dequantize(data.ravel(), kind)
    return Quantized(name, shape, kind.name, length, [(blocks, width)], decode), blocks


def _mxfp4(blocks: Array) -> Array:
    """An exponent, and bytes whose low halves come before their high ones. The package is slow."""
    codes = np.concatenate([blocks[:, 1:] & 15, blocks[:, 1:] >> 4], axis=1)
    return scale(look_up(FP4_VALUES, codes), as_floats(blocks[:, :1]), codes.shape[1])


@cache
def _can_decode(kind: GGMLQuantizationType) -> bool:
    try:
        dequantize(np.zeros(GGML_QUANT_SIZES[kind][1], np.uint8), kind)
    except NotImplementedError:
        return False
    return True
