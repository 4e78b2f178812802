"""Derives a transformers config from a GGUF file's metadata, reading it as llama.cpp does."""

import math
import re
from collections.abc import Mapping
from itertools import product
from typing import Any

import numpy as np

from screener.checkpoints.config import llama_3_rope
from screener.checkpoints.formats.headers import settings_from
from screener.checkpoints.tensor import Tensor
from screener.core.errors import UnsupportedError
from screener.core.text import name_some

Metadata = Mapping[str, Any]

ROPE_FACTORS = "rope_freqs.weight"
_KEYS = {
    "embedding_length": "hidden_size",
    "block_count": "num_hidden_layers",
    "feed_forward_length": "intermediate_size",
    "context_length": "max_position_embeddings",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "expert_count": "num_local_experts",
    "expert_used_count": "num_experts_per_tok",
}
_REQUIRED = ("context_length", "attention.layer_norm_rms_epsilon")
_GRANITE = {
    "logit_scale": "logits_scaling",
    "residual_scale": "residual_multiplier",
    "embedding_scale": "embedding_multiplier",
    "attention.scale": "attention_multiplier",
}
_WINDOW = {"attention.sliding_window": "sliding_window"}
_OWN_KEYS = {
    "qwen3moe": {"expert_feed_forward_length": "moe_intermediate_size"},
    "gemma3": _WINDOW | {"final_logit_softcapping": "final_logit_softcapping"},
    "gpt-oss": _WINDOW | {"expert_feed_forward_length": "intermediate_size"},
    "granite": _GRANITE,
    "granitemoe": _GRANITE,
}
# These are applied below, or llama.cpp itself pays no heed to them in these families.
_OTHER_KEYS = re.compile(
    r"vocab_size|attention\.(value_length|rope_pattern|sliding_window_pattern)"
    r"|rope\.(dimension_count|freq_base(_swa)?|scale_linear)|expert_(gating_func|group.*)"
    r"|rope\.scaling\.(type|factor|attn_factor|original_context_length|finetuned|yarn_\w+)"
)
_TOKEN_KEYS = {"bos": "bos_token_id", "eos": "eos_token_id", "padding": "pad_token_id"}
_MODEL_TYPES = {
    "gptneox": "gpt_neox",
    "gemma3": "gemma3_text",
    "qwen2moe": "qwen2_moe",
    "qwen3moe": "qwen3_moe",
    "gpt-oss": "gpt_oss",
    "command-r": "cohere",
}
_GEMMA_27B_LAYERS, _MOST_LAYERS = 62, 10_000


def basic_config(metadata: Metadata) -> dict[str, Any]:
    """What can be said of any family: its sizes and its special tokens."""
    if not isinstance(family := metadata.get("general.architecture"), str):
        return {}
    config = settings_from(_own(metadata), _KEYS | _OWN_KEYS.get(family, {}))
    for role, key in _TOKEN_KEYS.items():
        if type(token := metadata.get(f"tokenizer.ggml.{role}_token_id")) is int:
            config[key] = token
    # llama.cpp gives Mixtral the architecture "llama".
    has_experts = family == "llama" and "num_local_experts" in config
    return {"model_type": "mixtral" if has_experts else _MODEL_TYPES.get(family, family), **config}


def whole_config(metadata: Metadata, tensors: Mapping[str, Tensor]) -> dict[str, Any]:
    """All that it takes to run the model. Raises UnsupportedError for a setting that is unknown."""
    family, own, config = metadata["general.architecture"], _own(metadata), basic_config(metadata)
    known = _KEYS | _OWN_KEYS.get(family, {})
    if absent := [key for key in _REQUIRED if key not in own]:
        raise UnsupportedError(f"it lacks {name_some(absent)}, without which llama.cpp refuses it")
    unknown = [k for k, v in own.items() if v and not (k in known or _OTHER_KEYS.fullmatch(k))]
    unknown += [key for key in known if isinstance(own.get(key), list)]
    head = config.setdefault("head_dim", config["hidden_size"] // config["num_attention_heads"])
    unknown += [
        k for k in ("rope.dimension_count", "attention.value_length") if own.get(k, head) != head
    ]
    if family.startswith("granite") and own.get("rope.scaling.finetuned") is False:
        unknown.append("rope.scaling.finetuned")  # Granite's files turn rope off in this way.
    if unknown:
        names = name_some([f"{family}.{key:.60}" for key in unknown], 3)
        raise UnsupportedError(f"screener cannot apply its setting {names}")

    config.setdefault("num_key_value_heads", config["num_attention_heads"])
    config["rope_parameters"] = _rope(own, config, tensors.get(ROPE_FACTORS))
    if family != "qwen2":  # Its biases are not optional.
        config["attention_bias"] = "blk.0.attn_q.bias" in tensors
    if "blk.0.ffn_up.bias" in tensors:
        config["mlp_bias"] = True
    return config | _family_settings(family, own, config)


def _own(metadata: Metadata) -> dict[str, Any]:
    prefix = f"{metadata['general.architecture']}."
    return {key.removeprefix(prefix): v for key, v in metadata.items() if key.startswith(prefix)}


def _family_settings(family: str, own: Metadata, config: Mapping[str, Any]) -> dict[str, Any]:
    """What llama.cpp's code fixes for a family, where transformers has a setting."""
    layers, head = min(config["num_hidden_layers"], _MOST_LAYERS), config["head_dim"]

    def layer_types(period: int) -> list[str]:
        stated = own.get("attention.sliding_window_pattern", period)
        slides = stated if isinstance(stated, list) else [(n + 1) % stated for n in range(layers)]
        has_window = "sliding_window" in config
        return ["sliding_attention" if each and has_window else "full_attention" for each in slides]

    match family:
        case "qwen3moe":
            return {"num_experts": config["num_local_experts"], "norm_topk_prob": True}
        case "smollm3":
            return {"no_rope_layers": [int((n + 1) % 4 != 0) for n in range(layers)]}
        case "granite" | "granitemoe":
            return {"attention_multiplier": config.get("attention_multiplier", head**-0.5)}
        case "gpt-oss":
            return {"layer_types": layer_types(2)}
        case "gemma3":
            local = {"rope_type": "default", "rope_theta": own.get("rope.freq_base_swa", 10_000.0)}
            wide = config["hidden_size"] // config["num_attention_heads"]
            return {
                "layer_types": layer_types(6),
                "query_pre_attn_scalar": wide if layers == _GEMMA_27B_LAYERS else head,
                "rope_parameters": {
                    "full_attention": config["rope_parameters"],
                    "sliding_attention": local,
                },
            }
    return {}


def _rope(own: Metadata, config: Mapping[str, Any], divisors: Tensor | None) -> dict[str, Any]:
    theta, kind = float(own.get("rope.freq_base", 10_000)), own.get("rope.scaling.type", "linear")
    factor = float(own.get("rope.scaling.factor", own.get("rope.scale_linear")) or 1)
    louder, length = own.get("rope.scaling.attn_factor", 1), config["max_position_embeddings"]
    is_scaled = kind != "none" and factor != 1
    scaling: dict[str, Any] = {"rope_type": "default"}
    if kind == "yarn" and is_scaled and not divisors:
        original = own.get("rope.scaling.original_context_length") or length
        scaling = {"rope_type": kind, "factor": factor, "beta_fast": 32.0, "beta_slow": 1.0}
        scaling["original_max_position_embeddings"] = original
        if louder != 1:
            scaling["attention_factor"] = louder * (1 + 0.1 * math.log(factor))
    elif kind not in ("none", "linear", "yarn") or louder != 1 or (is_scaled and divisors):
        raise UnsupportedError(f"screener cannot apply this form of {kind!s:.20} rope scaling")
    elif is_scaled:
        scaling = {"rope_type": kind, "factor": factor}
    elif divisors:
        scaling = _rope_from_divisors(divisors, theta, config["head_dim"], length)
    return scaling | {"rope_theta": theta}


def _rope_from_divisors(stored: Tensor, theta: float, head: int, length: int) -> dict[str, Any]:
    """Llama 3's scaling is stored as a divisor for each frequency, which gives its settings."""
    if stored.shape != (head // 2,):
        raise UnsupportedError(f"{ROPE_FACTORS} does not have a value for each pair of a head")
    divisors = stored.read(0, stored.size).astype(float)
    turns, factor = theta ** (-np.arange(0, head, 2) / head) / (2 * math.pi), divisors.max()
    for original, high in product((8192, *(2**n for n in range(4, 21))), (4, 2, 8, 16, 32)):
        kept = np.clip((original * turns - 1) / (high - 1), 0, 1)
        if factor > 0 and np.allclose(divisors * (kept + (1 - kept) / factor), 1, atol=1e-4):
            return llama_3_rope(factor, 1, high, original)
    # LongRoPE takes any divisors.
    lists = dict.fromkeys(("short_factor", "long_factor"), divisors.tolist())
    neutral = {"factor": 1.0, "attention_factor": 1.0, "original_max_position_embeddings": length}
    return {"rope_type": "longrope", **lists, **neutral}
