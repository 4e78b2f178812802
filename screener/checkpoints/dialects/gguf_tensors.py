"""Gives a GGUF file's tensors the names and the arrangement that transformers stores."""

import math
import re
from collections.abc import Iterator, Mapping

from gguf.constants import MODEL_ARCH_NAMES
from gguf.tensor_mapping import TensorNameMap

from screener.checkpoints.config import Config, model_type
from screener.checkpoints.dialects import splits
from screener.checkpoints.dialects.gguf_config import ROPE_FACTORS
from screener.checkpoints.formats import limits
from screener.checkpoints.formats.codes import Quantized
from screener.checkpoints.formats.rearranged import Interleaved, Transposed
from screener.checkpoints.formats.views import View, unstack_experts
from screener.checkpoints.tensor import Tensor
from screener.core.errors import UnsupportedError

ARCHITECTURES = (
    "llama", "qwen2", "qwen3", "qwen3moe", "gemma3", "granite", "granitemoe", "smollm3", "gpt-oss",
)  # fmt: skip
# The converter makes each rotary pair adjacent rows in these. transformers keeps two halves.
_INTERLEAVED = ("llama", "granite", "granitemoe", "smollm3")
# The gguf package says what llama.cpp calls each of these. Where two share a name, the first wins.
_OUTSIDE = ("model.embed_tokens", "model.norm", "lm_head")
_IN_LAYER = (
    *(f"self_attn.{part}" for part in ("q_proj", "k_proj", "v_proj", "o_proj", "q_norm", "k_norm")),
    *(f"mlp{block}.{part}_proj" for block in ("", ".experts") for part in ("gate", "up", "down")),
    *(
        f"{at}_layernorm"
        for at in ("input", "post_attention", "pre_feedforward", "post_feedforward")
    ),
    "self_attn.sinks",
    "mlp.gate",
)
_LAYER = re.compile(r"(?<=^blk\.)\d{1,4}(?=\.)")
_EXPERTS = ".mlp.experts.down_proj.weight"


def from_gguf(
    tensors: Mapping[str, Tensor], architecture: str, config: Config
) -> dict[str, Tensor]:
    """Raises UnsupportedError for an unknown name, and ValueError if a shape does not fit."""
    modules, renamed = _modules(architecture), {}
    for stored, tensor in tensors.items():
        if stored == ROPE_FACTORS:
            continue
        module, _, leaf = _LAYER.sub("0", stored).rpartition(".")
        if module not in modules or leaf not in ("weight", "bias"):
            raise UnsupportedError(f"screener knows no transformers name for {stored:.80}")
        layer = _LAYER.search(stored)
        name = f"{modules[module].replace('.0.', f'.{layer[0]}.' if layer else '')}.{leaf}"
        if architecture in _INTERLEAVED and (found := re.search(r"\.([qk])_proj\.", name)):
            tensor = splits.rotary_halves(tensor, splits.head_counts(config)[found[1] == "k"])
        elif architecture == "gemma3" and name.endswith("norm.weight"):
            tensor = _less_one(tensor)
        renamed[name.replace("sinks.weight", "sinks")] = tensor
    for block in [name.removesuffix(_EXPERTS) for name in renamed if name.endswith(_EXPERTS)]:
        own = [name for name in renamed if name.startswith(f"{block}.mlp.")]
        parts = {name.removeprefix(f"{block}.mlp."): renamed.pop(name) for name in own}
        renamed |= {f"{block}.{name}": part for name, part in _mixture(parts, model_type(config))}
        if parts:
            raise UnsupportedError(f"screener knows no place for {block}.mlp.{min(parts)}")
        limits.enforce("The GGUF", "tensors", len(renamed), limits.MAX_TENSORS)
    return {name: View(name, tensor) for name, tensor in renamed.items()}


def _modules(architecture: str) -> dict[str, str]:
    """transformers' name for each of llama.cpp's, with layer 0 standing for all."""
    (kind,) = (kind for kind, name in MODEL_ARCH_NAMES.items() if name == architecture)
    table, ours = TensorNameMap(kind, 1), [*_OUTSIDE, *(f"model.layers.0.{n}" for n in _IN_LAYER)]
    return {theirs: name for name in reversed(ours) if (theirs := table.get_name(name))}


def _less_one(norm: Tensor) -> Tensor:
    """Gemma adds one to a norm's weights as it runs, and the converter does that beforehand."""
    return Quantized(norm.name, norm.shape, "float32", 1, [(norm, 1)], lambda values: values - 1)


def _mixture(parts: dict[str, Tensor], family: str) -> Iterator[tuple[str, Tensor]]:
    """llama.cpp stacks a layer's experts, and each family stores them in a way of its own."""
    gate, up, down = (parts.pop(f"experts.{part}_proj.weight") for part in ("gate", "up", "down"))
    router, (count, rows, width) = parts.pop("gate.weight"), gate.shape
    if family == "gpt_oss":
        biases = [parts.pop(f"experts.{part}_proj.bias") for part in ("gate", "up", "down")]
        both = Interleaved([gate, up], width, (count, 2 * rows, width))
        yield "mlp.experts.gate_up_proj", Transposed(both)
        yield "mlp.experts.gate_up_proj_bias", Interleaved(biases[:2], 1, (count, 2 * rows))
        yield "mlp.experts.down_proj", Transposed(down)
        yield "mlp.experts.down_proj_bias", biases[2]
        yield from (("mlp.router.weight", router), ("mlp.router.bias", parts.pop("gate.bias")))
    elif family == "granitemoe":
        both = Interleaved([gate, up], math.prod(gate.shape[1:]), (count, 2 * rows, width))
        yield "block_sparse_moe.input_linear.weight", both
        yield "block_sparse_moe.output_linear.weight", down
        yield "block_sparse_moe.router.layer.weight", router
    else:
        block = "block_sparse_moe" if family == "mixtral" else "mlp"
        yield f"{block}.gate.weight", router
        for part, stack in (("gate_proj", gate), ("up_proj", up), ("down_proj", down)):
            for module, expert in unstack_experts(stack, block, part).items():
                yield f"{module}.weight", expert
