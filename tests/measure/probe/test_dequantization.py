"""Quantized layers, against what the library that wrote them gets back."""

from functools import partial
from pathlib import Path

import numpy as np
import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

from screener.checkpoints.dequantization import can_expand, expand
from screener.core.errors import UnsupportedError
from tests.support.layouts import WRITTEN, copy_written, open_path, values
from tests.support.models import tiny_tokenizer
from tests.support.probing import weights_at

LAYERS = Path(__file__).parent / "quantized"
BITSANDBYTES, AWQ = {"quant_method": "bitsandbytes"}, {"quant_method": "awq", "bits": 4}
GPTQ, MODELOPT = {"quant_method": "gptq", "bits": 4}, {"quant_method": "modelopt"}


def compressed(bits, kind="int", strategy="channel", symmetric=True):
    weights = {"num_bits": bits, "type": kind, "strategy": strategy, "symmetric": symmetric}
    return {"quant_method": "compressed-tensors", "config_groups": {"all": {"weights": weights}}}


STATED = {
    "bitsandbytes-fp4": BITSANDBYTES,
    "bitsandbytes-nf4": BITSANDBYTES,
    "bitsandbytes-int8": BITSANDBYTES,
    "gptq-4": GPTQ,
    "gptq-8": GPTQ | {"bits": 8},
    "awq": AWQ,
    "compressed-w4a16": compressed(4, strategy="group"),
    "compressed-w8a16": compressed(8),
    "compressed-w8a8": compressed(8),
    "compressed-fp8": compressed(8, "float", "tensor"),
    "compressed-fp8_block": compressed(8, "float", "block"),
    "compressed-nvfp4a16": compressed(4, "float", "tensor_group"),
    "compressed-mxfp4a16": compressed(4, "float", "group"),
    "modelopt-fp8": MODELOPT | {"quant_algo": "FP8"},
    "modelopt-fp8-rows": MODELOPT | {"quant_algo": "FP8_PER_CHANNEL_PER_TOKEN"},
    "modelopt-nvfp4": MODELOPT | {"quant_algo": "NVFP4"},
}


def layer(name):
    return open_path(LAYERS / f"{name}.safetensors").tensors


@pytest.mark.parametrize("name", STATED)
def test_a_layer_expands_as_its_library_expands_it(name):
    assert can_expand({"quantization_config": STATED[name]})
    tensors = expand(layer(name), STATED[name])
    assert set(tensors) == {"layer.weight", "expected"}
    weight, expected = tensors["layer.weight"], values(tensors["expected"])
    # compressed-tensors gives its 4-bit floats back in bfloat16.
    close = partial(np.testing.assert_allclose, atol=1e-7, rtol=2**-8 if "fp4a" in name else 1e-6)
    close(values(weight), expected)
    for start, stop in [(0, 0), (70, 75), (200, 1500), (weight.size - 100, weight.size)]:
        close(weight.read(start, stop), expected.flat[start:stop])


@pytest.mark.parametrize(
    "stated",
    [
        GPTQ | {"bits": 3},
        GPTQ | {"checkpoint_format": "gptq_v2"},
        AWQ | {"version": "gemv"},
        compressed(4, symmetric=False),
        compressed(3),
        {"quant_algo": "W4A8_AWQ"},
        {"quant_algo": "MIXED_PRECISION", "quantized_layers": {"up": {"quant_algo": "INT8"}}},
        compressed(8) | {"transform_config": {"rotation": {}}},
    ],
)
def test_other_variants_are_not_guessed_at(stated):
    assert not can_expand({"quantization_config": stated})


@pytest.mark.parametrize(
    ("name", "stated"), [("awq", GPTQ), ("gptq-4", AWQ), ("gptq-8", GPTQ), ("awq", BITSANDBYTES)]
)
def test_codes_that_do_not_fit_the_config_are_refused(name, stated):
    with pytest.raises(UnsupportedError, match=r"layer\.qweight is quantized in a way"):
        expand(layer(name), stated)


def loaded(folder, base=None):
    tiny_tokenizer().save_pretrained(folder)
    return weights_at(folder, base)


@pytest.mark.parametrize("name", ["bitsandbytes-4bit", "bitsandbytes-8bit", "compressed-int4"])
def test_a_quantized_folder_loads_near_its_original(name, tmp_path):
    found = loaded(copy_written(name, tmp_path / "model"))
    original = load_file(WRITTEN / "untied" / "model.safetensors")
    torch.testing.assert_close(dict(found), original, rtol=0, atol=0.01)


def test_lora_over_a_4_bit_base(tmp_path):
    model = transformers.AutoModelForCausalLM.from_pretrained(WRITTEN / "untied")
    base = copy_written("bitsandbytes-4bit", tmp_path / "a")
    model.load_state_dict(loaded(base))
    config = peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False)
    tuned = peft.get_peft_model(model, config)
    tuned.save_pretrained(tmp_path / "b" / "adapter")
    found = loaded(tmp_path / "b" / "adapter", base)
    torch.testing.assert_close(found, tuned.merge_and_unload().state_dict())
