"""What every kind of bucket can do: list, and read byte ranges."""

from collections.abc import Callable, Sequence
from datetime import datetime
from functools import cache
from typing import NamedTuple, Protocol

from screener.core.extras import needs_extra
from screener.sources.files import Span

Fetch = Callable[[Sequence[Span]], list[bytes]]


class Object(NamedTuple):
    key: str
    size: int
    tag: str
    """Changes with every write of other bytes."""
    modified_at: datetime | None


class Store(Protocol):
    def list(self, folder: str, deep: bool) -> tuple[Sequence[Object], Sequence[str]]:
        """All the pages: every object below a folder, or else its own and its subfolders' keys."""

    def reader(self, listed: Object) -> Fetch:
        """It raises ChangedError or GoneError, and never gives another version's bytes."""


@cache
def store_of(bucket: str) -> Store:
    if bucket.startswith("hf://"):
        from screener.sources.buckets.hub import HubStore

        return HubStore(bucket)
    with needs_extra("buckets", f"Reading {bucket}"):
        from screener.sources.buckets.clouds import CloudStore

    return CloudStore(bucket)
