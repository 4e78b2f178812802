"""Writes large Llama-shaped checkpoints of random bfloat16 values, in little memory."""

import json
import math
import struct
from pathlib import Path

import ml_dtypes
import numpy as np

_POOL_VALUES = 2**22 + 9  # Odd, so that no two rows of a matrix come out equal.
_HEAD_SIZE = 128

Shapes = dict[str, tuple[int, ...]]


def llama_shapes(
    rows: int, width: int, layers: int, inner: int, key_width: int, tied: bool = False
) -> Shapes:
    shapes: Shapes = {"model.embed_tokens.weight": (rows, width)}
    if not tied:
        shapes["lm_head.weight"] = (rows, width)
    shapes["model.norm.weight"] = (width,)
    block: Shapes = {f"self_attn.{name}_proj": (width, width) for name in "qo"}
    block |= {f"self_attn.{name}_proj": (key_width, width) for name in "kv"}
    block |= {f"mlp.{name}_proj": (inner, width) for name in ("gate", "up")}
    block |= {"mlp.down_proj": (width, inner)}
    block |= {"input_layernorm": (width,), "post_attention_layernorm": (width,)}
    for layer in range(layers):
        shapes |= {f"model.layers.{layer}.{name}.weight": shape for name, shape in block.items()}
    return shapes


def write_llama(
    folder: Path,
    *,
    rows: int,
    width: int,
    layers: int,
    inner: int | None = None,
    key_width: int | None = None,
    tied: bool = False,
    body: bool = True,
    seed: int = 0,
) -> int:
    """Returns the size of the weights in bytes. Without ``body``, the layers are left as zeros."""
    inner, key_width = inner or 3 * width, key_width or width
    shapes = llama_shapes(rows, width, layers, inner, key_width, tied)
    filled = None if body else 2 * rows * width * (1 if tied else 2)
    folder.mkdir(parents=True)
    config = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "vocab_size": rows,
        "hidden_size": width,
        "intermediate_size": inner,
        "num_hidden_layers": layers,
        "num_attention_heads": width // _HEAD_SIZE,
        "num_key_value_heads": key_width // _HEAD_SIZE,
        "tie_word_embeddings": tied,
    }
    (folder / "config.json").write_text(json.dumps(config))
    return _write_safetensors(folder / "model.safetensors", shapes, filled, seed)


def write_gguf(
    path: Path, tokenizer: Path, *, rows: int, width: int, layers: int, inner: int, key_width: int
) -> None:
    """The same shape for llama.cpp. ``tokenizer`` is a tokenizer.json of GPT-2's kind."""
    import gguf

    writer = gguf.GGUFWriter(path, "llama")
    writer.add_embedding_length(width)
    writer.add_block_count(layers)
    writer.add_feed_forward_length(inner)
    writer.add_context_length(2048)
    writer.add_head_count(width // _HEAD_SIZE)
    writer.add_head_count_kv(key_width // _HEAD_SIZE)
    writer.add_layer_norm_rms_eps(1e-6)
    model = json.loads(tokenizer.read_text())["model"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list(sorted(model["vocab"], key=model["vocab"].get))
    writer.add_token_merges([m if isinstance(m, str) else " ".join(m) for m in model["merges"]])

    names, pool = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, layers), _pool()
    shapes = llama_shapes(rows, width, layers, inner, key_width)
    for name, shape in shapes.items():
        kind = np.dtype(np.uint16 if len(shape) == 2 else np.float32)
        raw = gguf.GGMLQuantizationType.BF16 if len(shape) == 2 else None
        theirs = names.get_name(name, try_suffixes=[".weight"])
        writer.add_tensor_info(theirs, shape, kind, math.prod(shape) * kind.itemsize, raw)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    for shape in shapes.values():
        values = pool.view(np.uint16) if len(shape) == 2 else pool[:width].astype(np.float32)
        writer.write_tensor_data(np.resize(values, shape))
    writer.close()


def _pool(seed: int = 0) -> np.ndarray:
    return np.random.default_rng(seed).normal(0.005, 0.02, _POOL_VALUES).astype(ml_dtypes.bfloat16)


def _write_safetensors(path: Path, shapes: Shapes, filled: int | None, seed: int) -> int:
    header, size = {}, 0
    for name, shape in shapes.items():
        start, size = size, size + 2 * math.prod(shape)
        header[name] = {"dtype": "BF16", "shape": shape, "data_offsets": [start, size]}
    encoded = json.dumps(header).encode()
    encoded += b" " * (-len(encoded) % 8)
    pool = _pool(seed).tobytes()
    with path.open("wb") as file:
        file.write(struct.pack("<Q", len(encoded)) + encoded)
        for _ in range(0, filled or size, len(pool)):
            file.write(pool)
        file.truncate(8 + len(encoded) + size)
    return size
