"""What conversions, merges and saves do to a model, for better or worse, drawn from a seed."""

import json
import random
import re
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors.torch import load_file, save_file

_MLP_OUT = r"(down_proj|dense_4h_to_h|mlp\.c_proj)\.weight"
_MLP_IN = r"(up_proj|dense_h_to_4h|c_fc)\.weight"
_ATTENTION_IN = r"(q_proj|k_proj|query_key_value|c_attn)\.weight"
_ATTENTION_OUT = r"(o_proj|attention\.dense|attn\.c_proj)\.weight"
_MATRIX = r"\.\d+\..*(_proj|dense\w*|query_key_value|c_attn|c_fc)\.weight"
_NORM = r"(norm|ln_\w)\.weight"
_INPUT = r"(embed_tokens|embed_in|wte)\.weight"


class Copy:
    """A model's folder, held in memory to be changed."""

    def __init__(self, source: Path, seed: str) -> None:
        self.source, self.random = source, random.Random(seed)
        torch.manual_seed(self.random.getrandbits(32))
        self.tensors = load_file(source / "model.safetensors")
        self.config, self.tokenizer = (
            json.loads((source / f"{name}.json").read_text("utf-8"))
            for name in ("config", "tokenizer")
        )
        self.cut: str | None = None

    def save(self, folder: Path) -> Path:
        shutil.copytree(self.source, folder, ignore=shutil.ignore_patterns("*.safetensors", "*.md"))
        tensors = {name: tensor.contiguous() for name, tensor in self.tensors.items()}
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
        for name, document in {"config": self.config, "tokenizer": self.tokenizer}.items():
            text = json.dumps(document)
            (folder / f"{name}.json").write_text(
                text[: len(text) // 2] if self.cut == name else text
            )
        return folder

    def layers(self, count: int) -> list[str]:
        """Patterns for some layers."""
        total = self.config.get("num_hidden_layers") or self.config["n_layer"]
        return [rf"\b{number}\." for number in self.random.sample(range(total), count)]

    def named(self, pattern: str) -> list[str]:
        return sorted(name for name in self.tensors if re.search(pattern, name))

    def change(self, pattern: str, how: Callable[[torch.Tensor], torch.Tensor]) -> None:
        for name in self.named(pattern):
            self.tensors[name] = how(self.tensors[name].float().clone()).to(
                self.tensors[name].dtype
            )

    def in_one_layer(self, pattern: str, how: Callable[[torch.Tensor], torch.Tensor]) -> None:
        self.change(f"{self.layers(1)[0]}.*{pattern}", how)

    def set(self, keys: str, how: Callable[[object], object]) -> None:
        """Changes the first of these config keys that the model has."""
        key = next(key for key in keys.split() if key in self.config)
        self.config[key] = how(self.config[key])


def _shuffled(values: torch.Tensor) -> torch.Tensor:
    return values.flatten()[torch.randperm(values.numel())].view_as(values)


def _interleaved(values: torch.Tensor) -> torch.Tensor:
    """Each 64 rows in the other rotary order."""
    return values.view(-1, 2, 32, values.shape[1]).transpose(1, 2).reshape(values.shape)


def _with_rows(rows: slice, factor: float) -> Callable[[torch.Tensor], torch.Tensor]:
    def scale(values: torch.Tensor) -> torch.Tensor:
        values[rows] *= factor
        return values

    return scale


def _rounded(values: torch.Tensor, bits: int) -> torch.Tensor:
    step = values.abs().amax(dim=1, keepdim=True) / (2 ** (bits - 1) - 1)
    return (values / step).round() * step


def _merge(copy: Copy, size: float = 0.01) -> None:
    def with_update(values: torch.Tensor) -> torch.Tensor:
        update = torch.randn(len(values), 8) @ torch.randn(8, values.shape[1])
        return values + update * (
            size * values.median().abs().add(values.abs().median()) / update.std()
        )

    copy.change(f"{_ATTENTION_OUT}|{_MLP_IN}", with_update)


def _exchange_layers(copy: Copy, both_ways: bool) -> None:
    first, second = (copy.named(f"{layer}.*(weight|bias)") for layer in copy.layers(2))
    for a, b in zip(first, second, strict=True):
        old, copy.tensors[a] = copy.tensors[a], copy.tensors[b].clone()
        if both_ways:
            copy.tensors[b] = old


def _flip_a_bit(copy: Copy) -> None:
    tensor = copy.tensors[copy.random.choice(copy.named(_MATRIX))].view(-1)
    place = copy.random.randrange(len(tensor))
    tensor.view(torch.uint8)[(place + 1) * tensor.element_size() - 1] ^= 0x40


def _shift_ids(copy: Copy) -> None:
    vocabulary = copy.tokenizer["model"]["vocab"]
    added = {token["content"] for token in copy.tokenizer["added_tokens"]}
    pieces = sorted(vocabulary.keys() - added, key=vocabulary.get)
    ids = [vocabulary[piece] for piece in pieces]
    vocabulary.update(zip(pieces, ids[1:] + ids[:1], strict=True))


def _drop_merges(copy: Copy) -> None:
    merges = copy.tokenizer["model"]["merges"]
    del merges[int(len(merges) * copy.random.uniform(0.02, 0.3)) :]


def _respell(copy: Copy) -> None:
    merges = copy.tokenizer["model"]["merges"]
    merges[:] = [each.split(" ") if isinstance(each, str) else " ".join(each) for each in merges]
    copy.config |= {"transformers_version": "5.0.0", "use_cache": False}


def _merge_and_respell(copy: Copy) -> None:
    _merge(copy)
    _respell(copy)


def _cast(copy: Copy) -> None:
    _merge(copy)
    copy.tensors = {
        n: t.bfloat16() if t.is_floating_point() else t for n, t in copy.tensors.items()
    }


class Damage(NamedTuple):
    apply: Callable[[Copy], object]
    cause: str
    """A pattern that the first finding's message must match, to have named the cause."""
    shows_alone: bool = True
    """False where the files are those of a sound model, were it not for their source."""


_LAYER_OUT = "down_proj|dense_4h_to_h|c_proj"
FAULTS = {
    "layers shuffled": Damage(lambda c: c.change(_MATRIX, _shuffled), "changed places"),
    "other rotary order": Damage(
        lambda c: c.change(_ATTENTION_IN, _interleaved), "q_proj|query_key|c_attn", False
    ),
    "square matrices transposed": Damage(
        lambda c: c.change(_ATTENTION_OUT, torch.t), "o_proj|dense|c_proj"
    ),
    "one matrix zeroed": Damage(lambda c: c.in_one_layer(_MLP_OUT, torch.zeros_like), _LAYER_OUT),
    "a rank's slice zeroed": Damage(
        lambda c: c.in_one_layer(_MLP_OUT, _with_rows(slice(128), 0)), _LAYER_OUT
    ),
    "one layer drawn afresh": Damage(
        lambda c: c.in_one_layer(
            r"(_proj|dense\w*|query_key_value|c_attn|c_fc)\.weight",
            lambda t: torch.randn_like(t) * c.config["initializer_range"],
        ),
        "in layer",
    ),
    "one layer over another": Damage(lambda c: _exchange_layers(c, False), "equals|in layer"),
    "two layers swapped": Damage(lambda c: _exchange_layers(c, True), "in layers", False),
    "a scale lost": Damage(
        lambda c: c.in_one_layer(_MLP_IN, lambda t: t * c.random.uniform(50, 400)),
        "up_proj|h_to_4h|c_fc",
    ),
    "a bit flipped": Damage(_flip_a_bit, "values near|NaN"),
    "norms lowered by 1": Damage(lambda c: c.change(_NORM, lambda t: t - 1), "norm"),
    "norms raised by 1": Damage(lambda c: c.change(_NORM, lambda t: t + 1), "norm"),
    "input rows emptied": Damage(
        lambda c: c.change(
            _INPUT, _with_rows(slice(s := c.random.randrange(300, 9000), s + 1500), 1e-17)
        ),
        "input row|embed|wte",
    ),
    "rounded to 3 bits": Damage(
        lambda c: c.change(_MATRIX, lambda t: _rounded(t, 3)), "only these differ"
    ),
    "merged at 100 times the scale": Damage(lambda c: _merge(c, 1.0), "only these differ", False),
    "merged without the adapter": Damage(lambda c: None, "equal to", False),
    "a prefix repeated": Damage(
        lambda c: setattr(c, "tensors", {f"model.model.{n}": t for n, t in c.tensors.items()}),
        "names must start|lack",
    ),
    "unknown activation": Damage(
        lambda c: c.set("hidden_act activation_function", lambda _: "sliu"), "sliu"
    ),
    "another activation": Damage(
        lambda c: c.set("hidden_act activation_function", lambda _: "relu"), "relu", False
    ),
    "rope_theta or ε changed": Damage(
        lambda c: c.set("rope_theta rotary_emb_base layer_norm_epsilon", lambda old: old / 10),
        "rope_theta|epsilon",
        False,
    ),
    "token ids shifted": Damage(_shift_ids, "tokenizer"),
    "merges dropped": Damage(_drop_merges, "merges", False),
    "tokenizer cut in half": Damage(lambda c: setattr(c, "cut", "tokenizer"), "tokenizer"),
}
HARMLESS: dict[str, Callable[[Copy], object]] = {
    "a correct merge": _merge,
    "the merge, cast to bfloat16": _cast,
    "the merge, with its side files respelled": _merge_and_respell,
    "side files respelled": _respell,
    "rounded to 8 bits": lambda c: c.change(_MATRIX, lambda t: _rounded(t, 8)),
}
