"""Undoes a write that a crash cut in half.

A DuckDB checkpoint writes to free blocks, except that it fills the free slots of a metadata block
by writing the whole block in place. A kill in that write leaves a block that fails its checksum,
just as a flipped bit does. So those blocks are saved first. A saved block comes back with the
checksum that DuckDB gave it: screener never writes one.
"""

import os
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from screener.db.blocks import HEADERS_SIZE, Headers, is_sound
from screener.db.files import JOURNAL, beside


@contextmanager
def guarding(store: Path, file: BinaryIO, block_ids: Iterable[int]) -> Iterator[None]:
    headers = Headers.of(file)
    saved = [headers.content]
    for block_id in block_ids:
        offset = HEADERS_SIZE + block_id * headers.block_size
        if block := os.pread(file.fileno(), headers.block_size, offset):  # Else it is new.
            saved += [offset.to_bytes(8, "little"), block.ljust(headers.block_size, b"\0")]
    with beside(store, JOURNAL).open("wb") as journal:
        journal.write(zlib.compress(b"".join(saved), level=1))
        journal.flush()
        os.fsync(journal.fileno())
    yield
    beside(store, JOURNAL).unlink()


def torn_blocks(store: Path) -> dict[int, bytes]:
    """Offset → the bytes to put back, for each block that an unfinished checkpoint spoilt."""
    try:
        saved = zlib.decompress(beside(store, JOURNAL).read_bytes())
    except (FileNotFoundError, zlib.error):  # The checkpoint waits for a whole journal.
        return {}
    torn = {}
    with store.open("rb") as file:
        headers = Headers.of(file)
        if headers.content != saved[:HEADERS_SIZE]:  # It finished, or this is another file.
            return {}
        size = headers.block_size
        for start in range(HEADERS_SIZE, len(saved), 8 + size):
            offset = int.from_bytes(saved[start : start + 8], "little")
            before = saved[start + 8 : start + 8 + size]
            now = os.pread(file.fileno(), size, offset).ljust(size, b"\0")
            if is_sound(before) and not is_sound(now):
                torn[offset] = before
    return torn


def roll_back(copy: Path) -> None:
    torn = torn_blocks(copy)
    with copy.open("r+b") as file:
        for offset, block in torn.items():
            file.seek(offset)
            file.write(block)
    beside(copy, JOURNAL).unlink(missing_ok=True)
