"""Compares the stored tensors with the config, from headers alone.

A false alarm here is critical, so families that are less well known get fewer checks.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from screener.checkpoints import config as configs
from screener.checkpoints.checkpoint import Checkpoint
from screener.checkpoints.config import Config
from screener.checkpoints.matrices import module_of, stored_names, unwrapped
from screener.checkpoints.tensor import Tensor
from screener.measure.faults.expected_shapes import ExpectedShapes, Shape, expected_shapes

_ABSENT = "is absent"
_IN_LAYER = re.compile(r"(.*?)\.([0-9]{1,6})\.(.+)")
_MAX_LAYERS = 10_000  # This keeps an absurd config from costing time. Real models have under 200.
_PROJECTION = re.compile(r"self_attn\.[qkv]_proj")
_BLOCK_NORM = re.compile(r"(input|post_attention|(pre|post)_feedforward)_layernorm")
_FIRST_LAYER_ONLY = "relative_attention_bias"
# These families have no expected shapes, but all the layers of a stack are alike.
_UNIFORM = frozenset({
    "bart", "bert", "bloom", "codegen", "deberta-v2", "distilbert", "electra", "falcon", "glm4",
    "gpt_bigcode", "gpt_neo", "gptj", "marian", "mbart", "mpt", "mt5", "olmo",
    "opt", "phi", "roberta", "starcoder2", "t5", "xglm", "xlm-roberta",
})  # fmt: skip


class Mismatch(NamedTuple):
    name: str
    fault: str


class _Modules:
    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        self._leaves: dict[str, dict[str, Tensor]] = defaultdict(dict)
        self.stacks: dict[str, dict[int, set[str]]] = {}
        """For each stack, such as ``model.layers``, the names of the modules in each layer."""
        for name, tensor in tensors.items():
            module, _, leaf = unwrapped(name).rpartition(".")
            self._leaves[module][leaf] = tensor
            if match := _IN_LAYER.fullmatch(module):
                self.stacks.setdefault(match[1], {}).setdefault(int(match[2]), set()).add(match[3])

    def plain_weight(self, module: str) -> Tensor | None:
        """Returns None for a quantized weight, since each scheme packs it in a different shape."""
        leaves = self._leaves.get(module, {})
        weight = leaves.get("weight")
        packed = leaves.keys() - {"weight", "bias"} or f"{module}.weight" in self._leaves
        return weight if weight and weight.is_float and not packed else None

    def compare(self, module: str, expected: Shape) -> Iterator[Mismatch]:
        leaves = self._leaves.get(module, {})
        weight, bias = self.plain_weight(module), leaves.get("bias")
        if not leaves.keys() - {"bias"}:
            yield Mismatch(f"{module}.weight", _ABSENT)
        elif weight and not _fits(weight.shape, expected):
            sizes = ", ".join("any" if size is None else str(size) for size in expected)
            yield Mismatch(f"{module}.weight", f"is {list(weight.shape)}, not [{sizes}]")
        elif weight and bias and bias.size not in weight.shape:
            fault = f"is {list(bias.shape)} beside a weight of {list(weight.shape)}"
            yield Mismatch(f"{module}.bias", fault)


def _fits(shape: tuple[int, ...], expected: Shape) -> bool:
    return len(shape) == len(expected) and all(
        size > 0 and wanted in (None, size) for size, wanted in zip(shape, expected, strict=True)
    )


def mismatches(checkpoint: Checkpoint) -> list[Mismatch]:
    weights, config = checkpoint.weights, checkpoint.config
    modules = _Modules(weights.tensors)
    embed, head = stored_names(weights.tensors, config)
    family = expected_shapes(config)
    # The text model's tensors lie beside its input matrix, whatever it is nested in.
    prefix = "".join(module_of(embed).rpartition(".")[:2]) if embed else ""
    if family and len(configs.sections(config)) == 1:
        found = [*_against_family(modules, family, prefix if embed else None, head, config)]
    elif family:
        # Multimodal classes rename parts of the text model on saving, so absence proves nothing.
        found = [*_against_family(modules, family, prefix, head, config)]
        found = [mismatch for mismatch in found if mismatch.fault != _ABSENT]
        found += _against_sizes(modules, prefix, config)
    else:
        found = [
            *_vocabulary_rows(modules, embed, config),
            *_against_sizes(modules, prefix, config),
        ]
        if configs.model_type(config) in _UNIFORM and not config.get("pruned_heads"):
            found += _against_other_layers(modules, config)
    # screener derived the sizes, so a wrong shape may be its own mistake.
    if weights.config_prevails:
        found = [mismatch for mismatch in found if mismatch.fault == _ABSENT]
    if weights.is_incomplete:  # What a lost or truncated file held is reported with that file.
        found = [mismatch for mismatch in found if mismatch.fault != _ABSENT]
    by_name = {mismatch.name: mismatch for mismatch in reversed(found)}
    return [*reversed(by_name.values())]


def _against_family(
    modules: _Modules, family: ExpectedShapes, prefix: str | None, head: str | None, config: Config
) -> Iterator[Mismatch]:
    """``prefix`` is None if no input matrix is stored."""
    head_serves = prefix is None and head is not None and configs.ties_head(config) is not False
    if prefix is None:
        prefix = "" if family.stack in modules.stacks else family.prefix
    foreign = prefix not in ("", family.prefix) and "language_model" not in prefix
    if foreign and configs.needs_head(config) and len(configs.sections(config)) == 1:
        yield Mismatch(f"{prefix}*", f"will not load, since names must start {family.prefix}")
    if not head_serves:
        yield from modules.compare(prefix + family.matrix, family.matrix_shape)
    if head:
        yield from modules.compare(module_of(head), family.matrix_shape)
    for module, shape in family.outside.items():
        yield from modules.compare(prefix + module, shape)

    stack = prefix + family.stack
    layers = modules.stacks.get(stack, {})
    count = _layer_count(config) or len(layers)
    norms = {name for names in layers.values() for name in names if _BLOCK_NORM.fullmatch(name)}
    expected = {**family.layer, **dict.fromkeys(sorted(norms), family.matrix_shape[1:])}
    yield from _absent_layers(stack, layers, count)
    drafting = configs.prediction_layers(config)
    for number in sorted(layers):
        if number in drafting:
            continue
        if number >= count:
            yield Mismatch(f"{stack}.{number}", f"is stored, but the config has {count} layers")
            continue
        for module, shape in expected.items():
            yield from modules.compare(f"{stack}.{number}.{module}", shape)


def _against_other_layers(modules: _Modules, config: Config) -> Iterator[Mismatch]:
    for stack, layers in modules.stacks.items():
        if len(modules.stacks) == 1 and "decoder_layers" not in config:
            yield from _absent_layers(stack, layers, _layer_count(config))
        for name in sorted(set().union(*layers.values())):
            members = [f"{stack}.{number}.{name}" for number in sorted(layers)]
            shapes = Counter(w.shape for m in members if (w := modules.plain_weight(m)) and w.size)
            if shapes and not name.endswith(_FIRST_LAYER_ONLY):
                for member in members:
                    yield from modules.compare(member, shapes.most_common(1)[0][0])


def _against_sizes(modules: _Modules, prefix: str, config: Config) -> Iterator[Mismatch]:
    """In every family, no layer is skipped and attention reads the full width."""
    stack, width = f"{prefix}layers", configs.size(configs.text_config(config), "hidden_size")
    layers = modules.stacks.get(stack, {})
    yield from _absent_layers(stack, layers, min(_layer_count(config), max(layers, default=0)))
    for number, names in sorted(layers.items()):
        for name in sorted(filter(_PROJECTION.fullmatch, names)):
            yield from modules.compare(f"{stack}.{number}.{name}", (None, width))


def _vocabulary_rows(modules: _Modules, embed: str | None, config: Config) -> Iterator[Mismatch]:
    """Some families have extra rows past ``vocab_size``, but none has fewer."""
    rows = configs.size(config, "vocab_size")
    if embed and rows and (matrix := modules.plain_weight(module_of(embed))) and matrix.shape:
        exact = configs.model_type(config) in _UNIFORM and "auto_map" not in config
        if exact or matrix.shape[0] < rows:
            yield from modules.compare(module_of(embed), (rows, None))


def _absent_layers(stack: str, layers: Mapping[int, object], count: int) -> Iterator[Mismatch]:
    return (Mismatch(f"{stack}.{n}", _ABSENT) for n in range(count) if n not in layers)


def _layer_count(config: Config) -> int:
    return min(configs.size(configs.text_config(config), "num_hidden_layers") or 0, _MAX_LAYERS)
