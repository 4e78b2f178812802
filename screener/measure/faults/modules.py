"""A checkpoint's tensors, grouped by the layer that they belong to."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from screener.checkpoints.matrices import unwrapped
from screener.checkpoints.tensor import Tensor

Shape = tuple[int | None, ...]
"""None stands for any size."""

ABSENT = "is absent"
_IN_LAYER = re.compile(r"(.*?)\.([0-9]{1,6})\.(.+)")


class Mismatch(NamedTuple):
    name: str
    fault: str


class Modules:
    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        self._leaves: dict[str, dict[str, Tensor]] = defaultdict(dict)
        self.stacks: dict[str, dict[int, set[str]]] = {}
        """Stack, such as ``model.layers`` → layer number → the names of its modules."""
        for name, tensor in tensors.items():
            module, _, leaf = unwrapped(name).rpartition(".")
            self._leaves[module][leaf] = tensor
            if match := _IN_LAYER.fullmatch(module):
                self.stacks.setdefault(match[1], {}).setdefault(int(match[2]), set()).add(match[3])

    def plain_weight(self, module: str) -> Tensor | None:
        """None if it is quantized: every scheme packs its weights in a shape of its own."""
        leaves = self._leaves.get(module, {})
        weight = leaves.get("weight")
        packed = leaves.keys() - {"weight", "bias"} or f"{module}.weight" in self._leaves
        return weight if weight and weight.is_float and not packed else None

    def compare(self, module: str, expected: Shape) -> Iterator[Mismatch]:
        leaves = self._leaves.get(module, {})
        weight, bias = self.plain_weight(module), leaves.get("bias")
        if not leaves.keys() - {"bias"}:
            yield Mismatch(f"{module}.weight", ABSENT)
        elif weight and not _fits(weight.shape, expected):
            spelled = ", ".join("any" if size is None else str(size) for size in expected)
            yield Mismatch(f"{module}.weight", f"is {list(weight.shape)}, not [{spelled}]")
        elif weight and bias and bias.size not in weight.shape:
            fault = f"is {list(bias.shape)} beside a weight of {list(weight.shape)}"
            yield Mismatch(f"{module}.bias", fault)


def _fits(shape: tuple[int, ...], expected: Shape) -> bool:
    return len(shape) == len(expected) and all(
        size > 0 and wanted in (None, size) for size, wanted in zip(shape, expected, strict=True)
    )
