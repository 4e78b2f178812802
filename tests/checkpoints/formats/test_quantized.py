"""GGUF, and quantized transformers folders."""

import gguf
import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from screener.core.errors import UnsupportedError
from tests.support.layouts import (
    WRITTEN,
    all_values,
    assert_holds,
    cut,
    finish_gguf,
    open_path,
    save_gguf,
    values,
)
from tests.support.models import END, tiny_llama, tiny_tokenizer


def state_of(model):
    return {name: weight.detach().numpy() for name, weight in model.named_parameters()}


@pytest.mark.parametrize("tied", [False, True])
def test_gguf_with_its_config_and_vocabulary(tied, tmp_path):
    model, tokenizer = tiny_llama(tie_word_embeddings=tied), tiny_tokenizer()
    weights = open_path(save_gguf(model, tmp_path / "model.gguf", tokenizer).parent)
    assert_holds(weights, state_of(model))
    assert {"model_type", "vocab_size", "hidden_size", "tie_word_embeddings"} < set(weights.config)
    for key, value in weights.config.items():
        assert value == pytest.approx(getattr(model.config, key))
    assert weights.vocabulary.ids == tokenizer.get_vocab()
    assert weights.vocabulary.ids[END] in weights.vocabulary.in_use


def test_quantized_embeddings_are_near_the_originals(tmp_path):
    model, types = tiny_llama(), {"token_embd.weight": "Q4_0", "output.weight": "Q8_0"}
    weights = open_path(save_gguf(model, tmp_path / "model.gguf", types=types))
    assert_holds(weights, state_of(model), tolerance=0.01)
    found = [weights.tensors[f"{name}.weight"].dtype for name in ("model.embed_tokens", "lm_head")]
    assert found == [*types.values()]


@pytest.mark.parametrize(
    "kind", [kind for kind, (length, _) in gguf.GGML_QUANT_SIZES.items() if length > 1]
)
def test_every_block_type_decodes_as_the_library_does(kind, tmp_path):
    rows = 1100  # Enough that reading all of them takes more than one call to the library.
    length, width = gguf.GGML_QUANT_SIZES[kind]
    blocks = np.random.default_rng(0).integers(0, 100, (rows, 256 // length * width), np.uint8)
    writer = gguf.GGUFWriter(tmp_path / "model.gguf", "llama")
    writer.add_tensor("w", blocks, raw_dtype=kind)
    finish_gguf(writer)
    tensor = open_path(tmp_path).tensors["w"]
    try:
        expected = gguf.dequantize(blocks, kind).ravel()
    except NotImplementedError:
        assert not tensor.is_float
        return
    assert (tensor.shape, tensor.is_float) == ((rows, 256), True)
    for start, stop in [(0, rows * 256), (5, 300), (256, 512), (700, 701), (32, 32)]:
        np.testing.assert_array_equal(tensor.read(start, stop), expected[start:stop])


@pytest.mark.parametrize("small_first_shard", [False, True])
def test_gguf_splits(small_first_shard, tmp_path):
    model = tiny_llama()
    options = {"split_max_tensors": 8, "small_first_shard": small_first_shard}
    save_gguf(model, tmp_path / "model.gguf", tiny_tokenizer(), **options)
    *_, second, last = sorted(tmp_path.iterdir())
    for target in (tmp_path, second):
        weights = open_path(target)
        assert_holds(weights, state_of(model))
        assert weights.vocabulary is not None
    last.unlink()
    weights = open_path(tmp_path)
    assert weights.missing == (last.name,)
    assert "tie_word_embeddings" not in weights.config  # The head may be in the lost file.


@pytest.mark.parametrize("count", [100, 275_000])
def test_a_cut_gguf(count, tmp_path):
    cut(save_gguf(tiny_llama(), tmp_path / "model.gguf", tiny_tokenizer()), count)
    weights = open_path(tmp_path)
    assert list(weights.truncated) == ["model.gguf"]
    assert "lm_head.weight" not in weights.tensors


@pytest.mark.parametrize(
    "name",
    [
        "bitsandbytes-4bit",
        "bitsandbytes-fsdp",
        "bitsandbytes-8bit",
        "compressed-fp8",
        "compressed-int4",
    ],
)
def test_floats_are_read_and_codes_are_marked(name):
    weights, original = open_path(WRITTEN / name), all_values(open_path(WRITTEN / "untied"))
    floats = {n: t for n, t in weights.tensors.items() if n in original and t.is_float}
    assert set(floats) == {name for name in original if "_proj" not in name}
    for key, tensor in floats.items():
        np.testing.assert_array_equal(values(tensor), original[key])


def test_gptq_and_awq(tmp_path):
    packed = {f"q.{name}": torch.ones(4, 8, dtype=torch.int32) for name in ("qweight", "qzeros")}
    floats = {"q.scales": torch.ones(1, 8).half(), "lm_head.weight": torch.ones(16, 8).half()}
    save_file(packed | floats, tmp_path / "gptq_model-4bit-128g.safetensors")
    assert {n for n, t in open_path(tmp_path).tensors.items() if t.is_float} == set(floats)


def test_quantized_mlx_is_named(tmp_path):
    codes = torch.ones(16, 1, dtype=torch.int32).view(torch.uint32)
    state = {"embed.weight": codes, "embed.scales": torch.ones(16, 1)}
    save_file(state, tmp_path / "model.safetensors")
    with pytest.raises(UnsupportedError, match="quantized MLX"):
        open_path(tmp_path)
