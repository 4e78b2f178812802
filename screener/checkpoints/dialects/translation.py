"""Gives a trainer's tensors the names and the arrangement that transformers stores."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from screener.checkpoints.config import Config, model_type
from screener.checkpoints.dialects import splits
from screener.checkpoints.formats import limits
from screener.checkpoints.formats.views import MIXTRAL_NAMES, View, unstack
from screener.checkpoints.matrices import unwrapped
from screener.checkpoints.tensor import Tensor
from screener.core.errors import UnsupportedError

NameRule = str | tuple[splits.Split, *tuple[str, ...]]
"""A module's name in transformers, or a function that splits it and a name for each part.

``#`` stands for an expert's number. If the stored name has none, the first axis stacks the experts.
"""

_NUMBER = re.compile(r"(?<=\.)\d+(?=\.|$)")
_LEAVES = {"weight": "weight", "scale": "weight", "bias": "bias"}


@dataclass
class Dialect:
    families: tuple[str, ...]
    """The values of ``model_type`` for which these rules hold."""
    outer: Mapping[str, NameRule]
    layers: str
    """A regular expression for the part of a name that precedes the layer's number."""
    in_layer: Mapping[str, NameRule]
    target_layers: str = "model.layers"
    interleaved: tuple[str, ...] = ()
    """The families whose rotary pairs are adjacent rows. transformers keeps them in two halves."""
    ignored: str = ""
    """A regular expression for the tensors that are not weights."""

    def __post_init__(self) -> None:
        """A key of the rules may list several names, separated by spaces."""
        self.outer, self.in_layer = (
            {name: rule for names, rule in rules.items() for name in names.split()}
            for rules in (self.outer, self.in_layer)
        )


def translate(tensors: Mapping[str, Tensor], dialect: Dialect, config: Config) -> dict[str, Tensor]:
    """Raises UnsupportedError if any tensor has an unknown name or a shape that does not fit."""
    translated: dict[str, Tensor] = {}
    for stored, tensor in tensors.items():
        if re.fullmatch(dialect.ignored, name := unwrapped(stored)):
            continue
        try:
            for target, part in _parts(name, tensor, dialect, config):
                translated[target] = View(target, _rotated(target, part, dialect, config))
        except ValueError as error:
            raise UnsupportedError(
                f"{name}, of shape {list(tensor.shape)}, does not fit the config: {error}"
            ) from error
        limits.enforce(tensor.file, "tensors", len(translated), limits.MAX_TENSORS)
    return translated


def _parts(
    name: str, tensor: Tensor, dialect: Dialect, config: Config
) -> Iterator[tuple[str, Tensor]]:
    module, _, leaf = name.rpartition(".")
    rules, prefix = dialect.outer, ""
    if layer := re.fullmatch(rf"(?:{dialect.layers})\.(\d+)\.(.+)", module):
        rules, prefix, module = dialect.in_layer, f"{dialect.target_layers}.{layer[1]}.", layer[2]
    if leaf not in _LEAVES or (rule := rules.get(_NUMBER.sub("#", module))) is None:
        raise UnsupportedError(f"screener knows no transformers name for {name}")
    split, names = (None, (rule,)) if isinstance(rule, str) else (rule[0], rule[1:])
    numbers = _NUMBER.findall(module)
    stacked = "#" in names[0] and not numbers
    for number, each in enumerate(unstack(tensor) if stacked else [tensor]):
        for target, part in zip(names, split(each, config) if split else [each], strict=True):
            words = target.replace("#", numbers[0] if numbers else str(number)).split(".")
            if model_type(config) == "mixtral":
                words = [MIXTRAL_NAMES.get(word, word) for word in words]
            yield prefix + ".".join([*words, _LEAVES[leaf]]), part


def _rotated(name: str, tensor: Tensor, dialect: Dialect, config: Config) -> Tensor:
    module = name.split(".")[-2]
    if module not in ("q_proj", "k_proj") or model_type(config) not in dialect.interleaved:
        return tensor
    return splits.rotary_halves(tensor, splits.head_counts(config)[module == "k_proj"])
