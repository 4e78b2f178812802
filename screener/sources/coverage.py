"""Counts the distinct bytes that a checkpoint's readers touched."""

import threading
from bisect import bisect_left, bisect_right
from collections.abc import Iterable


class Coverage:
    def __init__(self) -> None:
        self._edges: dict[str, list[int]] = {}
        """For each file, the starts and stops of disjoint spans, alternating and ascending."""
        self._lock = threading.Lock()

    def add(self, file: str, spans: Iterable[tuple[int, int]]) -> None:
        with self._lock:
            edges = self._edges.setdefault(file, [])
            for start, stop in spans:
                low, high = bisect_left(edges, start), bisect_right(edges, stop)
                # An odd position lies inside a span already counted, whose own edge then stands.
                edges[low:high] = [start] * (low % 2 == 0) + [stop] * (high % 2 == 0)

    @property
    def total(self) -> int:
        with self._lock:
            return sum(sum(edges[1::2]) - sum(edges[::2]) for edges in self._edges.values())
