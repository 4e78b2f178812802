"""Converts other trainers' adapters to PEFT's names and settings, so that one merger serves all."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import compress

from screener.checkpoints.checkpoint import WeightSet
from screener.checkpoints.config import Config, size
from screener.checkpoints.dialects import splits
from screener.checkpoints.dialects.table import DIALECTS
from screener.checkpoints.dialects.translation import translate
from screener.checkpoints.documents import read_object, read_yaml
from screener.checkpoints.formats.mlx import with_separate_experts
from screener.checkpoints.formats.rearranged import Transposed
from screener.checkpoints.formats.views import View
from screener.checkpoints.tensor import Tensor
from screener.core.errors import UnsupportedError
from screener.sources.files import Folder

_MLX_ROLES = {"lora_a": "lora_A.weight", "lora_b": "lora_B.weight", "m": "lora_magnitude_vector"}
_MLX_EMBEDDING = re.compile(r"embed_tokens|embed_in|wte")


def from_mlx(own: WeightSet, folder: Folder) -> tuple[WeightSet, Config]:
    """An embedding's factors are treated as a linear layer's, so a tied head changes too."""
    tensors: dict[str, Tensor] = {}
    for name, tensor in with_separate_experts(own.tensors).items():
        module, _, role = name.rpartition(".")
        if _MLX_EMBEDDING.fullmatch(module.rpartition(".")[2]):
            role = {"lora_a": "lora_b", "lora_b": "lora_a"}.get(role, role)
        elif role.startswith("lora_") and len(tensor.shape) == 2 and name in own.tensors:
            tensor = Transposed(tensor)  # Experts' factors already have PEFT's orientation.
        tensors[f"{module}.{_MLX_ROLES.get(role, role)}"] = tensor
    stated = read_object(folder, "adapter_config.json").get("lora_parameters")
    scale = stated.get("scale") if isinstance(stated, dict) else None
    rank = next(
        (t.shape[0] for n, t in tensors.items() if n.endswith("lora_A.weight") and t.shape), 0
    )
    return _as_peft(own, tensors, scale * rank if isinstance(scale, int | float) else None)


def from_litgpt(own: WeightSet, folder: Folder) -> tuple[WeightSet, Config]:
    """LitGPT concatenates the factors of whichever of query, key and value are adapted."""
    stated = read_yaml(folder, "hyperparameters.yaml")
    model = read_yaml(folder, "model_config.yaml")
    adapted = [stated.get(f"lora_{part}") is True for part in ("query", "key", "value")]
    counts = [size(model, key) or 0 for key in ("n_head", "n_query_groups", "n_query_groups")]
    try:
        tensors = dict(_litgpt_factors(own.tensors, adapted, counts))
    except (UnsupportedError, ValueError):
        # These will be reported as unmerged. The suffix makes the result differ from its base.
        tensors = {f"{name}.weight": tensor for name, tensor in own.tensors.items()}
    return _as_peft(own, tensors, stated.get("lora_alpha"))


def from_verl(weights: WeightSet, folder: Folder) -> tuple[WeightSet, Config, WeightSet | None]:
    """Also returns the base, which the ranks' files hold unless only the adapter was saved."""
    factors, frozen = {}, dict[str, Tensor]()
    renamed: dict[Tensor, Tensor] = {}  # Tied names share one tensor.
    for stored, tensor in weights.tensors.items():
        name = re.sub(r"^base_model\.model\.|\.(default|base_layer)(?=\.)", "", stored)
        if ".lora_" in name:
            factors[name] = tensor
        else:
            frozen[name] = renamed.setdefault(tensor, View(name, tensor))
    alpha = read_object(folder, "lora_train_meta.json").get("lora_alpha")
    return *_as_peft(weights, factors, alpha), replace(weights, tensors=frozen) if frozen else None


def _litgpt_factors(
    stored: Mapping[str, Tensor], adapted: list[bool], counts: list[int]
) -> Iterator[tuple[str, Tensor]]:
    dialect = DIALECTS["litgpt"][0]
    letters = list(compress("qkv", adapted))
    for name, tensor in stored.items():
        module, _, role = name.rpartition(".")
        if fused := re.fullmatch(r"transformer\.h\.(\d+)\.attn\.qkv", module):
            shares = list(compress(counts if role == "lora_B" else [1, 1, 1], adapted))
            for letter, part in zip(letters, splits.split_rows(tensor, shares), strict=True):
                yield f"model.layers.{fused[1]}.self_attn.{letter}_proj.{role}.weight", part
        else:
            (target,) = translate({f"{module}.weight": tensor}, dialect, {})
            yield f"{target.removesuffix('.weight')}.{role}.weight", tensor


def _as_peft(
    own: WeightSet, tensors: Mapping[str, Tensor], alpha: object
) -> tuple[WeightSet, Config]:
    named = {f"base_model.model.{name}": tensor for name, tensor in tensors.items()}
    views = {name: View(name, tensor) for name, tensor in named.items()}
    return replace(own, tensors=views), {"peft_type": "LORA", "lora_alpha": alpha}
