"""Finds the work that windows share. In a causal model, equal prefixes have equal states."""

from collections.abc import Iterable, Iterator, Sequence

from screener.measure.probe.runtime.passages import Window


class PrefixTree:
    """Has a node for each distinct prefix, and so one for each token that must be computed."""

    def __init__(self, windows: Iterable[Window] = ()) -> None:
        self._nodes: dict[tuple[object, int, int], int] = {}
        for window in windows:
            self.add(window)

    def __len__(self) -> int:
        return len(self._nodes)

    def add(self, window: Window) -> list[int]:
        """The node of each token that the model is fed."""
        nodes = self._nodes
        path: list[int] = []
        for token, position in zip(window.fed, window.positions, strict=True):
            # The same tokens stand for different pictures, so each picture is a root of its own.
            parent = path[-1] if path else window.shown
            path.append(nodes.setdefault((parent, token, position), len(nodes)))
        return path

    def nodes(self) -> Iterator[tuple[int, int, int]]:
        """Each one's parent, which is −1 for a root, its token and its position."""
        return ((p if isinstance(p, int) else -1, token, at) for p, token, at in self._nodes)

    def cut_back(self, size: int) -> None:
        """Forget the nodes that were added since it had this many."""
        while len(self._nodes) > size:
            self._nodes.popitem()


def into_rows(windows: Sequence[Window]) -> dict[Window, list[int]]:
    """The fewest windows that must be run, each with the indices of all those that it holds."""
    tree = PrefixTree()
    holders: dict[int, Window] = {}
    rows: dict[Window, list[int]] = {}
    for index in sorted(range(len(windows)), key=lambda index: -len(windows[index].fed)):
        path = tree.add(windows[index])
        holder = holders.get(path[-1], windows[index])
        rows.setdefault(holder, []).append(index)
        for node in path:
            holders.setdefault(node, holder)
    return rows
