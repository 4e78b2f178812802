"""Saves a tiny Llama in the layouts that transformers does not write, and reads any of them."""

import json
import re
import shutil
from pathlib import Path

import numpy as np

from screener.checkpoints.layouts import open_weights
from screener.sources.local.directories import local_folder

WRITTEN = Path(__file__).parents[1] / "checkpoints" / "formats" / "written"
"""The output of real DeepSpeed, FSDP and quantization runs; see regenerate.py there."""
SAVES = WRITTEN.parents[1] / "dialects" / "saves"
"""The same for verl, Megatron, torchtitan, OLMo-core, litgpt and MLX."""

_META_NAMES = {
    "model.embed_tokens": "tok_embeddings",
    "lm_head": "output",
    "self_attn.q_proj": "attention.wq",
    "self_attn.k_proj": "attention.wk",
    "self_attn.v_proj": "attention.wv",
    "self_attn.o_proj": "attention.wo",
    "mlp.gate_proj": "feed_forward.w1",
    "mlp.down_proj": "feed_forward.w2",
    "mlp.up_proj": "feed_forward.w3",
    "input_layernorm": "attention_norm",
    "post_attention_layernorm": "ffn_norm",
    "model.": "",
}


def open_path(path, base=None):
    """The weights of a folder or a file."""
    folder, file = (path, None) if path.is_dir() else (path.parent, path.name)
    return open_weights(local_folder(folder), file, lambda: base and local_folder(base))


def values(tensor):
    return tensor.read(0, tensor.size).astype(np.float64).reshape(tensor.shape)


def all_values(weights):
    return {name: values(tensor) for name, tensor in weights.tensors.items()}


def assert_holds(weights, state, tolerance=0):
    """The weights are whole, and are exactly these torch tensors or arrays."""
    assert not weights.truncated
    assert not weights.missing
    assert set(weights.tensors) == set(state)
    for name, found in all_values(weights).items():
        expected = state[name]
        if not isinstance(expected, np.ndarray):
            expected = expected.detach().double().numpy()
        assert found.shape == expected.shape, name
        np.testing.assert_allclose(found, expected, rtol=0, atol=tolerance, err_msg=name)


def copy_written(name, destination):
    return Path(shutil.copytree(WRITTEN / name, destination / name))


def cut(file, count=100):
    file.write_bytes(file.read_bytes()[:-count])


def _interleaved(model):
    """The state dict, with queries and keys in the rotary order of Meta's code and llama.cpp."""
    state, head = model.state_dict(), model.config.head_dim
    for name, weight in state.items():
        if re.search(r"[qk]_proj\.weight", name):
            pairs = weight.reshape(-1, 2, head // 2, weight.shape[1])
            state[name] = pairs.transpose(1, 2).reshape(weight.shape)
    return state


def meta_state(model):
    state = {}
    for name, weight in _interleaved(model).items():
        for theirs, metas in _META_NAMES.items():
            name = name.replace(theirs, metas)
        state[name] = weight.clone()
    return state


def _save_params(model, folder):
    config = model.config
    folder.mkdir(parents=True, exist_ok=True)
    params = {
        "dim": config.hidden_size,
        "n_layers": config.num_hidden_layers,
        "n_heads": config.num_attention_heads,
        "n_kv_heads": config.num_key_value_heads,
        "norm_eps": config.rms_norm_eps,
        "rope_theta": 10000.0,
        "vocab_size": -1,
    }
    (folder / "params.json").write_text(json.dumps(params))


def save_meta(model, folder, ranks=1, embedding_axis=0):
    """Llama 3 splits the input matrix by rows, and earlier ones by columns."""
    import torch

    _save_params(model, folder)
    for rank in range(ranks):
        share = {}
        for name, weight in meta_state(model).items():
            axis = embedding_axis if "tok_" in name else int(bool(re.search(r"w[o2]\.", name)))
            parts = ranks
            if re.search(r"w[kv]\.", name):
                parts = min(ranks, model.config.num_key_value_heads)
            own = weight.chunk(parts, axis)[rank * parts // ranks] if weight.dim() == 2 else weight
            share[name] = own.clone(memory_format=torch.contiguous_format)
        torch.save(share, folder / f"consolidated.{rank:02}.pth")
    return folder


def save_mistral(model, folder):
    from safetensors.torch import save_file

    _save_params(model, folder)
    save_file(meta_state(model), folder / "consolidated.safetensors")
    return folder


def gguf_state(model):
    import gguf

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, model.config.num_hidden_layers)
    state = {
        names.get_name(name, try_suffixes=[".weight"]): weight.numpy()
        for name, weight in _interleaved(model).items()
    }
    if model.config.tie_word_embeddings:
        del state["output.weight"]
    return state


def save_gguf(model, path, tokenizer=None, types=None, **options):
    """``types`` maps tensor names to such as "Q8_0". Options go to GGUFWriter."""
    import gguf

    config = model.config
    path.parent.mkdir(parents=True, exist_ok=True)
    writer = gguf.GGUFWriter(path, "llama", **options)
    writer.add_embedding_length(config.hidden_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    if tokenizer is not None:
        _add_tokenizer(writer, tokenizer)
    for name, weight in gguf_state(model).items():
        kind = gguf.GGMLQuantizationType[(types or {}).get(name, "F32")]
        writer.add_tensor(name, gguf.quantize(weight, kind), raw_dtype=kind)
    finish_gguf(writer)
    return path


def finish_gguf(writer):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _add_tokenizer(writer, tokenizer):
    from gguf import TokenType

    ids, special = range(len(tokenizer)), tokenizer.all_special_ids
    merges = json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list(tokenizer.convert_ids_to_tokens(list(ids)))
    writer.add_token_types([TokenType.CONTROL if i in special else TokenType.NORMAL for i in ids])
    writer.add_token_merges([" ".join(pair) for pair in merges])
    writer.add_eos_token_id(tokenizer.eos_token_id)
    if tokenizer.chat_template:
        writer.add_chat_template(tokenizer.chat_template)


def write_adapter(folder, base, value=0.01, width=32):
    import numpy as np
    from safetensors.numpy import save_file

    folder.mkdir(parents=True)
    module = "base_model.model.model.layers.0.self_attn.q_proj"
    factors = {
        f"{module}.lora_A.weight": np.full((2, width), value, np.float32),
        f"{module}.lora_B.weight": np.full((width, 2), value, np.float32),
    }
    save_file(factors, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": 2, "lora_alpha": 2, "base_model_name_or_path": base}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return folder
