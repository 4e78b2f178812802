"""One tiny model of each kind that publishers save in a way of their own."""

import json

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import screener
from screener.measure.probe.runtime.loading import open_model
from screener.measure.probe.runtime.passages import start_tokens
from tests.support.chats import CHATML, OPEN, chat_llama, chat_tokenizer, save_chat
from tests.support.models import save, tiny_llama
from tests.support.probing import CPU, checkpoint_at
from tests.support.published import conformance


def default(family, **changes):
    return transformers.AutoConfig.for_model(family).to_diff_dict() | changes


def modelopt(algorithm, **more):
    return {"hf_quant_config.json": {"quantization": {"quant_algo": algorithm, **more}}}


def compressed(bits, kind, **more):
    weights = {"num_bits": bits, "type": kind, "symmetric": True}
    groups = {"config_groups": {"group_0": {"weights": weights}}}
    return {"quantization_config": {"quant_method": "compressed-tensors", **groups, **more}}


BLOCKS = {"quant_method": "fp8", "weight_block_size": [128, 128]}
LAYERS = {"mlp": {"quant_algo": "W4A16_NVFP4"}, "attention": {"quant_algo": "FP8"}}
HYBRID = {
    "layers_block_type": ["mamba", "moe", "attention", "moe"] * 2,
    "time_step_limit": [0.0, 1e308],
}
OWN_CODE = {"auto_map": {"AutoConfig": "configuration.Config"}}
KINDS = {
    "fp8 in a side file": (default("llama"), modelopt("FP8")),
    "nvfp4 in the config": (default("qwen3_moe", quantization_config={"quant_algo": "NVFP4"}), {}),
    "mixed": (default("qwen3"), modelopt("MIXED_PRECISION", quantized_layers=LAYERS)),
    "mxfp4": (default("gpt_oss", quantization_config={"quant_method": "mxfp4"}), {}),
    "prediction layer": (default("glm4_moe", num_nextn_predict_layers=1), {}),
    "no count of layers": (default("nemotron_h", **HYBRID, num_nextn_predict_layers=1), {}),
    "scales as exponents": (
        default("qwen3", quantization_config=BLOCKS | {"scale_fmt": "ue8m0"}),
        {},
    ),
    "llama 4's experts apart": (default("llama4", **compressed(8, "float")), {}),
    "another model_type": (
        default("deepseek_v3", model_type="kimi_k2", architectures=["DeepseekV3ForCausalLM"])
        | OWN_CODE
        | {"quantization_config": BLOCKS},
        {},
    ),
    "another spelling of the class": (
        default("kimi_k25", architectures=["KimiK25ForConditionalGeneration"], **OWN_CODE)
        | compressed(4, "int", format="pack-quantized"),
        {},
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_it_is_probed_as_its_plain_twin_is(kind, tmp_path):
    config, others = json.loads(json.dumps(KINDS[kind]))
    error, findings = conformance({"config.json": config, **others}, tmp_path)
    assert (findings, error < 1e-5) == ({}, True)


@pytest.mark.parametrize(
    ("changes", "verdict", "words"),
    [
        ({}, "critical", "does not load"),
        ({"transformers_version": "99.0.0"}, "warning", "saved by transformers 99.0.0, so upgrade"),
        (OWN_CODE, "warning", "made for code of its own"),
        ({"architectures": ["NewLlamaForCausalLM"]}, "warning", "made for code of its own"),
    ],
)
def test_a_model_that_is_made_for_another_loader_is_not_at_fault(tmp_path, changes, verdict, words):
    path = save(tiny_llama(), tmp_path / "m") / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"hidden_act": "new"} | changes))
    found = screener.screen(path.parent)
    assert (found.verdict, words in found.findings[0].message) == (verdict, True)


def test_a_tower_that_needs_an_absent_package_is_left_out(tmp_path):
    """Gemma 3n's needs timm."""
    text = transformers.Gemma3nTextConfig(
        **dict.fromkeys(("vocab_size", "vocab_size_per_layer_input"), 768),
        **dict.fromkeys(("hidden_size", "intermediate_size"), 32),
        **dict.fromkeys(("num_attention_heads", "num_key_value_heads", "num_hidden_layers"), 2),
        **dict.fromkeys(("head_dim", "hidden_size_per_layer_input", "laurel_rank"), 8),
        num_kv_shared_layers=0,
    )
    model = transformers.Gemma3nForCausalLM(text)
    alone, whole = (save(model, tmp_path / name / "m") for name in ("alone", "whole"))
    transformers.Gemma3nConfig(text_config=text).save_pretrained(whole)
    state = load_file(whole / "model.safetensors")
    state = {name.replace("model.", "model.language_model.", 1): t for name, t in state.items()}
    state["model.vision_tower.timm_model.conv_stem.conv.weight"] = torch.rand(8, 3, 3, 3)
    save_file(state, whole / "model.safetensors")
    ours, theirs = (screener.screen(at).metrics["bits_per_byte_prose"] for at in (whole, alone))
    assert ours == pytest.approx(theirs)


@pytest.mark.parametrize(
    ("start", "template", "expected"),
    [("<bos>", "{{ bos_token }}" + CHATML, ["<bos>"]), ("<bos>", CHATML, []), (OPEN, CHATML, [])],
)
def test_plain_text_gets_a_start_token_that_only_the_template_writes(
    tmp_path, start, template, expected
):
    tokenizer = chat_tokenizer(template)
    tokenizer.add_special_tokens({"bos_token": start})
    folder = save(chat_llama(vocab_size=len(tokenizer)), tmp_path / "m", tokenizer=tokenizer)
    with open_model(checkpoint_at(folder), CPU) as model:
        assert tokenizer.convert_ids_to_tokens(start_tokens(model.tokenizer)) == expected


def test_a_template_for_other_input_is_unchecked_and_not_broken(tmp_path):
    refusal = "{{ raise_exception('Give source_lang_code') }}"
    found = screener.screen(save_chat(tmp_path / "m", refusal))
    assert found.metrics["template_broken"] is None
    assert found.metrics["bits_per_byte_prose"] > 0
    assert {finding.rule for finding in found.findings} <= {"untrained"}
    assert "Give source_lang_code" in found.measurement.readings.unchecked["template_broken"]
