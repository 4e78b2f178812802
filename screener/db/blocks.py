"""What screener must know of DuckDB's file format, which storage version 1.4 fixes.

A file is three headers and then equal blocks. Each of them starts with a checksum of its rest.
"""

import os
import re
import struct
from dataclasses import dataclass
from functools import reduce
from operator import xor
from typing import BinaryIO

HEADERS_SIZE = 3 * 4096
CHECKSUM_SIZE = 8

_VARINT = rb"[\x80-\xff]*[\x00-\x7f]"
# Its type, its version, the file's identifier and the checkpoint that it follows. No checksum.
_LOG_HEADER = re.compile(rb"d\0be\0\x02f\0\x10(?:%b){16}g\0%b\xff\xff" % (_VARINT, _VARINT))
# The entry that ends each transaction, from its checksum on.
_COMMIT = bytes.fromhex("e7fe7d722fed3d5e 640064ffff")


@dataclass(frozen=True)
class Headers:
    content: bytes

    @classmethod
    def of(cls, file: BinaryIO) -> "Headers":
        return cls(os.pread(file.fileno(), HEADERS_SIZE, 0))

    @property
    def checkpoints(self) -> int:
        """How many the file has had. The second and third headers take turns to record one."""
        return max(self._number(4096 + 8), self._number(8192 + 8))

    @property
    def block_size(self) -> int:
        return self._number(4096 + 40)

    def _number(self, offset: int) -> int:
        return int.from_bytes(self.content[offset : offset + 8], "little")


def is_sound(block: bytes) -> bool:
    stored, *words = struct.unpack_from(f"<{len(block) // 8}Q", block)
    return bool(stored == reduce(xor, (word * 0xBF58476D1CE4E5B9 % 2**64 for word in words), 5381))


def hides_commits(log: bytes) -> bool:
    """Whether DuckDB would stop early in this write-ahead log, and say nothing.

    It takes an entry that does not parse for the end of a write that a crash cut short. A flipped
    bit in the header or in an entry's length looks the same, but has a commit after it.
    """
    position = 0
    if header := _LOG_HEADER.match(log):
        position = header.end()
        while (end := _end_of_entry(log, position)) <= len(log):
            position = end
    return _COMMIT in log[position:]


def _end_of_entry(log: bytes, start: int) -> int:
    return start + 8 + CHECKSUM_SIZE + int.from_bytes(log[start : start + 8], "little")
