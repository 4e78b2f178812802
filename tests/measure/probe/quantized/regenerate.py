"""Quantizes one layer with each library, and saves the weight that the library gets back from it.

pip install bitsandbytes compressed-tensors nvidia-modelopt
pip install --no-deps auto-gptq autoawq
python tests/measure/probe/quantized/regenerate.py
"""

import importlib.util
import os
import sys
import tempfile
from pathlib import Path

import bitsandbytes as bnb
import torch
import transformers
from compressed_tensors import compressors, quantization
from safetensors.torch import load_file, save_file

OUTPUTS, INPUTS, GROUP = 32, 64, 32


def linear(outputs=OUTPUTS):
    torch.manual_seed(0)
    return torch.nn.Linear(INPUTS, outputs, bias=False).requires_grad_(False)


def save(name, state, expected):
    tensors = {f"layer.{key}": value.contiguous() for key, value in state.items()}
    save_file(tensors | {"expected": expected.float().contiguous()}, f"{name}.safetensors")


def without_its_init(package):
    """These packages import all their model classes, which need an older transformers."""
    sys.modules[package] = importlib.util.module_from_spec(importlib.util.find_spec(package))


def save_4_bits(name, outputs=OUTPUTS, **options):
    codes, state = bnb.functional.quantize_4bit(linear(outputs).weight, **options)
    parts = {f"weight.{key}": value for key, value in state.as_dict(packed=True).items()}
    save(name, parts | {"weight": codes}, bnb.functional.dequantize_4bit(codes, state))


def save_8_bits():
    codes, scales, _ = bnb.functional.int8_vectorwise_quant(linear().weight.half())
    state = {"weight": codes, "SCB": scales, "weight_format": torch.tensor(0, dtype=torch.uint8)}
    save("bitsandbytes-int8", state, bnb.functional.int8_vectorwise_dequant(codes, scales))


def scales_and_zeros(bits):
    shape, middle = (INPUTS // GROUP, OUTPUTS), 2 ** (bits - 1)
    scales = ((1 + torch.rand(shape)) * 0.2 / middle).half()
    return scales, torch.randint(middle - 1, middle + 1, shape).float()


def save_gptq(bits):
    from auto_gptq.nn_modules.qlinear.qlinear_cuda import QuantLinear

    layer = QuantLinear(bits, GROUP, INPUTS, OUTPUTS, bias=True, weight_dtype=torch.float32)
    scales, zeros = scales_and_zeros(bits)
    layer.pack(linear(), scales.T.float(), zeros.T, (torch.randperm(INPUTS) // GROUP).int())
    save(f"gptq-{bits}", layer.state_dict(), layer(torch.eye(INPUTS)).T)


def save_awq():
    from awq.modules.linear.gemm import WQLinear_GEMM, dequantize_gemm

    layer = WQLinear_GEMM.from_linear(linear(), 4, GROUP, False, *scales_and_zeros(4))
    expected = dequantize_gemm(layer.qweight, layer.qzeros, layer.scales.float(), 4, GROUP).T
    save("awq", layer.state_dict(), expected)


def save_compressed(preset):
    layer, scheme = linear(), quantization.preset_name_to_scheme(preset, ["Linear"])
    if scheme.weights.group_size == 128:
        scheme.weights.group_size = GROUP
    if scheme.weights.block_structure:
        scheme.weights.block_structure = [16, GROUP]
    config = quantization.QuantizationConfig(config_groups={"all": scheme})
    quantization.apply_quantization_config(torch.nn.Sequential(layer), config)
    layer.weight_scale.data = torch.empty(layer.weight_scale.shape).uniform_(0.01, 0.02)
    if hasattr(layer, "weight_global_scale"):
        layer.weight_global_scale.data.fill_(8)
        layer.weight_scale.data *= 8
    compressors.compress_module(layer)
    state = {name: tensor.clone() for name, tensor in layer.state_dict().items()}
    compressors.decompress_module(layer)
    state.pop("input_scale", None)  # Never calibrated here.
    save(f"compressed-{preset.lower()}", state, layer.weight.data)


def save_modelopt(name, recipe):
    """A whole model goes through its exporter, and one layer of that is kept."""
    from modelopt.torch import export, quantization

    torch.manual_seed(0)
    sizes = {"hidden_size": INPUTS, "intermediate_size": OUTPUTS, "num_attention_heads": 2}
    config = transformers.LlamaConfig(**sizes, num_hidden_layers=1, vocab_size=32)
    config.architectures = ["LlamaForCausalLM"]
    model = transformers.LlamaForCausalLM(config).bfloat16()
    quantization.quantize(model, getattr(quantization, recipe), lambda m: m(torch.arange(8)[None]))
    with tempfile.TemporaryDirectory() as folder:
        export.export_hf_checkpoint(model, export_dir=folder)
        stored = load_file(f"{folder}/model.safetensors")
    state = {key.rpartition(".")[2]: each for key, each in stored.items() if "up_proj" in key}
    codes, scale, shape = state["weight"], state["weight_scale"], (OUTPUTS, INPUTS)
    if "weight_scale_2" in state:
        expected = quantization.qtensor.NVFP4QTensor(shape, torch.float32, codes).dequantize(
            scale=scale, double_scale=state["weight_scale_2"], block_sizes={-1: 16}
        )
    else:
        scale = scale.view(-1, 1) if scale.ndim else scale
        expected = quantization.qtensor.FP8QTensor(shape, torch.float32, codes).dequantize(
            scale=scale
        )
    save(f"modelopt-{name}", state, expected)


if __name__ == "__main__":
    os.chdir(Path(__file__).parent)
    without_its_init("auto_gptq")
    without_its_init("awq")
    save_4_bits("bitsandbytes-fp4", quant_type="fp4", quant_storage=torch.bfloat16)
    # Enough rows for two blocks of scales.
    save_4_bits("bitsandbytes-nf4", outputs=260, quant_type="nf4", compress_statistics=True)
    save_8_bits()
    save_gptq(4)
    save_gptq(8)
    save_awq()
    for preset in ("W4A16", "W8A16", "W8A8", "FP8", "FP8_BLOCK", "NVFP4A16", "MXFP4A16"):
        save_compressed(preset)
    save_modelopt("fp8", "FP8_DEFAULT_CFG")
    save_modelopt("fp8-rows", "FP8_PER_CHANNEL_PER_TOKEN_CFG")
    save_modelopt("nvfp4", "NVFP4_DEFAULT_CFG")
