"""What each trainer calls a model's modules."""

from dataclasses import replace

from screener.checkpoints.dialects.splits import (
    gate_and_up,
    qkv_by_group,
    qkv_concatenated,
    qkv_to_heads,
)
from screener.checkpoints.dialects.translation import Dialect

_INPUT, _NORM, _HEAD = "model.embed_tokens", "model.norm", "lm_head"
_Q, _K, _V, _O = (f"self_attn.{letter}_proj" for letter in "qkvo")
_Q_NORM, _K_NORM = "self_attn.q_norm", "self_attn.k_norm"
_GATE, _UP, _DOWN = (f"mlp.{part}_proj" for part in ("gate", "up", "down"))
_EXPERT_GATE, _EXPERT_UP, _EXPERT_DOWN = (f"mlp.experts.#.{p}_proj" for p in ("gate", "up", "down"))
_ROUTER = "mlp.gate"
_FIRST_NORM, _SECOND_NORM = "input_layernorm", "post_attention_layernorm"
_LAST_NORM = "post_feedforward_layernorm"

_DENSE = ("llama", "mistral", "qwen2", "qwen3")
_SPARSE = ("mixtral", "qwen3_moe")


LLAMA = Dialect(
    (*_DENSE, "qwen3_moe"),
    {"tok_embeddings": _INPUT, "norm": _NORM, "output lm_head": _HEAD},
    "layers",
    {
        "attention.wq attn.q_proj attention.qkv_linear.wq": _Q,
        "attention.wk attn.k_proj attention.qkv_linear.wk": _K,
        "attention.wv attn.v_proj attention.qkv_linear.wv": _V,
        "attention.qkv_linear.wqkv": (qkv_by_group, _Q, _K, _V),
        "attention.wo attn.output_proj": _O,
        "attention.q_norm attn.q_norm": _Q_NORM,
        "attention.k_norm attn.k_norm": _K_NORM,
        "feed_forward.w1 mlp.w1": _GATE,
        "feed_forward.w2 mlp.w2": _DOWN,
        "feed_forward.w3 mlp.w3": _UP,
        "feed_forward.w13": (gate_and_up, _GATE, _UP),
        "feed_forward.router.gate": _ROUTER,
        "feed_forward.routed_experts.w13": (gate_and_up, _EXPERT_GATE, _EXPERT_UP),
        "feed_forward.routed_experts.w2": _EXPERT_DOWN,
        "attention_norm sa_norm": _FIRST_NORM,
        "ffn_norm mlp_norm": _SECOND_NORM,
    },
    interleaved=("llama", "mistral"),
    ignored=r"rope\.freqs|freqs_cis|ema\..*",
)
"""The names that Meta, Mistral, torchtune and torchtitan use."""

_MEGATRON = Dialect(
    (*_DENSE, *_SPARSE),
    {"embedding.word_embeddings": _INPUT, "decoder.final_layernorm": _NORM, "output_layer": _HEAD},
    r"decoder\.layers",
    {
        "self_attention.linear_qkv": (qkv_by_group, _Q, _K, _V),
        "self_attention.linear_proj": _O,
        "self_attention.q_layernorm": _Q_NORM,
        "self_attention.k_layernorm": _K_NORM,
        "mlp.linear_fc1": (gate_and_up, _GATE, _UP),
        "mlp.linear_fc2": _DOWN,
        "mlp.router": _ROUTER,
        "mlp.experts.experts.linear_fc1": (gate_and_up, _EXPERT_GATE, _EXPERT_UP),
        "mlp.experts.experts.linear_fc2": _EXPERT_DOWN,
        "self_attention.linear_qkv.layer_norm input_layernorm": _FIRST_NORM,
        "mlp.linear_fc1.layer_norm pre_mlp_layernorm": _SECOND_NORM,
    },
)

_OLMO_CORE = Dialect(
    ("llama", "qwen3"),
    {"embeddings": _INPUT, "lm_head.norm": _NORM, "lm_head.w_out": _HEAD},
    "blocks",
    {
        "attention.w_q": _Q,
        "attention.w_k": _K,
        "attention.w_v": _V,
        "attention.w_out": _O,
        "attention.q_norm": _Q_NORM,
        "attention.k_norm": _K_NORM,
        "feed_forward.w1": _GATE,
        "feed_forward.w2": _DOWN,
        "feed_forward.w3": _UP,
        "attention_norm": _FIRST_NORM,
        "feed_forward_norm": _SECOND_NORM,
    },
)
_OLMO_2 = replace(
    _OLMO_CORE,
    families=("olmo2", "olmo3"),
    in_layer={
        **_OLMO_CORE.in_layer,
        "attention_norm": _SECOND_NORM,
        "feed_forward_norm": _LAST_NORM,
    },
)

_LITGPT = Dialect(
    (*_DENSE, *_SPARSE, "olmo2"),
    {"transformer.wte": _INPUT, "transformer.ln_f": _NORM, "lm_head": _HEAD},
    r"transformer\.h",
    {
        "attn.qkv": (qkv_concatenated, _Q, _K, _V),
        "attn.attn": (qkv_by_group, _Q, _K, _V),  # Older releases use this name.
        "attn.proj": _O,
        "attn.norm_q": _Q_NORM,
        "attn.norm_k": _K_NORM,
        "mlp.fc_1": _GATE,
        "mlp.fc_2": _UP,
        "mlp.proj": _DOWN,
        "mlp.gate": _ROUTER,
        "mlp.experts.#.fc_1": _EXPERT_GATE,
        "mlp.experts.#.fc_2": _EXPERT_UP,
        "mlp.experts.#.proj": _EXPERT_DOWN,
        "norm_1": _FIRST_NORM,
        "norm_2 post_attention_norm": _SECOND_NORM,
        "post_mlp_norm": _LAST_NORM,
    },
)
_LITGPT_NEOX = Dialect(
    ("gpt_neox",),
    {
        "transformer.wte": "gpt_neox.embed_in",
        "transformer.ln_f": "gpt_neox.final_layer_norm",
        "lm_head": "embed_out",
    },
    _LITGPT.layers,
    {
        "attn.qkv": (qkv_to_heads, "attention.query_key_value"),
        "attn.attn": "attention.query_key_value",
        "attn.proj": "attention.dense",
        "mlp.fc": "mlp.dense_h_to_4h",
        "mlp.proj": "mlp.dense_4h_to_h",
        "norm_1": _FIRST_NORM,
        "norm_2": _SECOND_NORM,
    },
    target_layers="gpt_neox.layers",
)

DIALECTS = {
    "megatron": (_MEGATRON,),
    "torchtitan": (LLAMA,),
    "olmo-core": (_OLMO_CORE, _OLMO_2),
    "litgpt": (_LITGPT, _LITGPT_NEOX),
}
