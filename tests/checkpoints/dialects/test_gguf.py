"""Files from llama.cpp's real converter, against their sources and against llama.cpp itself."""

import pytest
import torch
import transformers
from tokenizers import Tokenizer

import screener
from screener.core.errors import UnsupportedError
from screener.measure.probe.contents import why_not
from tests.support import llama_cpp
from tests.support.layouts import open_path
from tests.support.models import corpus
from tests.support.probing import checkpoint_at

pytestmark = [pytest.mark.slow, pytest.mark.public]

SIZES = {
    "vocab_size": 50_257,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "max_position_embeddings": 256,
    **dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"), 50_256),
}
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
GRANITE = {"embedding_multiplier": 3.0, "residual_multiplier": 0.5, "attention_multiplier": 0.1}
SHORT = {"original_max_position_embeddings": 64, "factor": 4.0}
LLAMA_3 = {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0, **SHORT}
LINEAR = {"rope_type": "linear", "factor": 4.0}
FAMILIES = {
    "llama-3": (
        "llama",
        {"rope_parameters": LLAMA_3 | {"rope_theta": 500_000.0}, "vocab_size": 128_256}
        | {"bos_token_id": 128_000, "eos_token_id": 128_001},
    ),
    "linear": ("llama", {"rope_parameters": LINEAR, "attention_bias": True}),
    "mixtral": ("mixtral", EXPERTS),
    "qwen2": ("qwen2", {"vocab_size": 151_936, "bos_token_id": 151_643, "eos_token_id": 151_643}),
    "qwen3-yarn": ("qwen3", {"head_dim": 64, "rope_parameters": {"rope_type": "yarn", **SHORT}}),
    "qwen3-moe": (
        "qwen3_moe",
        {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
        | {"norm_topk_prob": True},
    ),
    "gemma3": (
        "gemma3_text",
        {"num_hidden_layers": 6, "head_dim": 32, "query_pre_attn_scalar": 32}
        | {"sliding_window": 16, "rope_scaling": LINEAR},
    ),
    "granite": ("granite", GRANITE | {"logits_scaling": 2.0}),
    "granite-moe": ("granitemoe", GRANITE | EXPERTS | {"tie_word_embeddings": True}),
    "smollm3": ("smollm3", {"num_hidden_layers": 4}),
    "gpt-oss": (
        "gpt_oss",
        EXPERTS | {"sliding_window": 16, "rope_parameters": {"rope_type": "yarn", **SHORT}},
    ),
}
VOCABULARIES = {"llama-3": "llama-bpe", "qwen2": "qwen2"}


def vocabulary_file(name):
    llama_cpp.require()
    return open_path(llama_cpp.SOURCE / "models" / f"ggml-vocab-{name}.gguf")


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    llama_cpp.require()
    root = tmp_path_factory.mktemp("converted")
    tokenizer = transformers.AutoTokenizer.from_pretrained("openai-community/gpt2")
    for name, (family, settings) in FAMILIES.items():
        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model(family, **SIZES | settings)
        model = transformers.AutoModelForCausalLM.from_config(config)
        for key, weight in model.named_parameters():  # Large weights make each setting count.
            weight.data.normal_(mean=int("norm" in key and family != "gemma3_text"), std=0.25)
        model.save_pretrained(root / name)
        if name in VOCABULARIES:  # The converter refuses one that splits unlike its original.
            for file, content in vocabulary_file(VOCABULARIES[name]).tokenizer_files().items():
                (root / name / file).write_bytes(content)
        else:
            tokenizer.save_pretrained(root / name)
    llama_cpp.convert({root / name: root / f"{name}.gguf" for name in FAMILIES})
    (root / "text.txt").write_text(corpus()[:4000])
    return root


@pytest.mark.parametrize("name", FAMILIES)
def test_the_loss_is_the_sources_and_llama_cpps(converted, name):
    file, text = converted / f"{name}.gguf", (converted / "text.txt", 128, 2)
    ours = llama_cpp.our_loss(file, *text)
    assert ours == pytest.approx(llama_cpp.our_loss(converted / name, *text), abs=1e-4)
    assert ours == pytest.approx(llama_cpp.their_loss(file, *text), abs=2e-3)


@pytest.mark.parametrize("name", FAMILIES)
def test_every_tensor_and_setting_is_compared(converted, name):
    found = screener.diff(converted / name, converted / f"{name}.gguf", depth="weights")
    assert list(found.unchecked) == ["The predictions"]
    assert max(tensor.relative_change for tensor in found.tensors) < 1e-6
    assert found.objections() == ["The predictions could not be compared: needs depth probe"]


def test_divisors_that_no_usual_setting_gives_are_still_applied(converted, tmp_path):
    theta = {"llama.rope.freq_base": lambda _: 123.0}
    file = llama_cpp.rewrite(converted / "llama-3.gguf", tmp_path / "a.gguf", theta)
    assert open_path(file).config["rope_parameters"]["rope_type"] == "longrope"
    text = (converted / "text.txt", 128, 2)
    assert llama_cpp.our_loss(file, *text) == pytest.approx(
        llama_cpp.their_loss(file, *text), abs=2e-3
    )


@pytest.mark.parametrize(
    ("key", "value"), [("llama.rope.dimension_count", 8), ("llama.rope.scaling.type", "longrope")]
)
def test_a_setting_that_cannot_be_applied_is_named(converted, tmp_path, key, value):
    llama_cpp.rewrite(converted / "linear.gguf", tmp_path / "a.gguf", {key: lambda _: value})
    reason = why_not(checkpoint_at(tmp_path))
    assert key in reason or str(value) in reason


@pytest.mark.parametrize(
    "name", ["llama-bpe", "llama-spm", "phi-3", "qwen2", "gpt-2", "refact", "starcoder", "mpt"]
)
def test_text_splits_as_in_llama_cpps_own_examples(name):
    weights = vocabulary_file(name)
    path = weights.files[0].path
    tokenizer = Tokenizer.from_buffer(weights.tokenizer_files()["tokenizer.json"])
    texts, lines = (
        path.with_suffix(f".gguf.{end}").read_bytes().decode() for end in ("inp", "out")
    )
    pairs = zip(texts.split("\n__ggml_vocab_test__\n")[:-1], lines.splitlines(), strict=True)
    for text, line in pairs:
        assert tokenizer.encode(text, add_special_tokens=False).ids == [*map(int, line.split())]
    assert len(tokenizer.encode("").ids) == (name in ("llama-bpe", "llama-spm", "phi-3"))


def test_an_unknown_way_to_split_is_not_guessed_at():
    weights = vocabulary_file("falcon")
    with pytest.raises(UnsupportedError, match=r"tokenizer\.ggml\.pre is 'falcon'"):
        weights.tokenizer_files()
