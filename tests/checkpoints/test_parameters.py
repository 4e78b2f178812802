"""A quantized model has as many parameters as its float original."""

from pathlib import Path

import gguf
import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from screener.checkpoints.formats.stored import StoredTensor
from screener.checkpoints.parameters import count_parameters
from tests.support.layouts import WRITTEN, finish_gguf, open_path

LAYERS = Path(__file__).parents[1] / "measure/probe/quantized"
FP8 = torch.float8_e4m3fn


def count(path, config=None):
    return count_parameters(open_path(path).tensors, config or {})


@pytest.mark.parametrize("folder", sorted(WRITTEN.glob("[bc]*")), ids=lambda path: path.name)
def test_models_written_by_quantizers(folder):
    assert count(folder) == count(WRITTEN / "untied")


@pytest.mark.parametrize("file", sorted(LAYERS.glob("*.safetensors")), ids=lambda path: path.stem)
def test_layers_written_by_quantizers(file):
    tensors = dict(open_path(file).tensors)
    original, _ = tensors.pop("expected"), tensors.pop("layer.bias", None)
    assert count_parameters(tensors, {}) == original.size


@pytest.mark.parametrize(
    ("layer", "expected"),
    [
        (
            {
                "up_blocks": (torch.uint8, 4, 8, 2, 16),
                "up_scales": (torch.uint8, 4, 8, 2),
                "up_bias": (torch.bfloat16, 4, 8),
            },
            4 * 8 * 65,
        ),
        (
            {
                "weight": (torch.uint8, 8, 32),
                "weight_scale": (FP8, 8, 4),
                "weight_scale_2": (torch.float32, 1),
            },
            8 * 64,
        ),
        (
            {
                "weight_packed": (torch.uint8, 8, 32),
                "weight_scale": (FP8, 8, 4),
                "input_global_scale": (torch.float32, 1),
            },
            8 * 64,
        ),
        ({"weight": (torch.float4_e2m1fn_x2, 8, 32), "weight_scale": (FP8, 8, 4)}, 8 * 64),
        ({"up": (FP8, 4, 8, 64), "up_scale_inv": (torch.float32, 4, 1, 1)}, 4 * 8 * 64),
        (
            {
                "qweight": (torch.int32, 6, 32),
                "qzeros": (torch.int32, 2, 3),
                "scales": (torch.float16, 2, 32),
            },
            64 * 32,
        ),
        (
            {
                "layer_scale": (torch.float32, 8),
                "bias": (torch.uint8, 8, 8),
                "k_scale": (torch.float32, 1),
            },
            8,
        ),
    ],
    ids=["mxfp4", "nvfp4", "compressed-nvfp4", "f4", "fused-fp8", "gptq-3", "float"],
)
def test_other_packings(tmp_path, layer, expected):
    tensors = {
        f"m.{part}": torch.empty(shape, dtype=kind) for part, (kind, *shape) in layer.items()
    }
    save_file(tensors, tmp_path / "model.safetensors")
    assert count(tmp_path) == expected


def test_every_gguf_type_counts_its_values(tmp_path):
    writer = gguf.GGUFWriter(tmp_path / "model.gguf", "llama")
    kinds = {kind: sizes for kind, sizes in gguf.GGML_QUANT_SIZES.items() if sizes[0] > 1}
    for kind, (length, width) in kinds.items():
        blocks = np.zeros((3, 256 // length * width), np.uint8)
        writer.add_tensor(f"{kind.name}.weight", blocks, raw_dtype=kind)
    finish_gguf(writer)
    assert count(tmp_path) == len(kinds) * 3 * 256


def test_deepseek_v3_has_671_billion():
    (file,) = open_path(WRITTEN / "untied").files
    width, tensors = 7168, {}

    def add(name, shape, dtype):
        tensors[name] = StoredTensor(name, shape, dtype, file, 0)

    for name in ("embed_tokens", "lm_head"):
        add(f"{name}.weight", (129280, width), "bfloat16")
    attention = [(1536, width), (24576, 1536), (576, width), (32768, 512), (width, 16384)]
    for layer in range(61):
        feed_forward = [(18432, width)] * 3 if layer < 3 else [(2048, width)] * 3 * 257
        for n, (rows, columns) in enumerate(attention + feed_forward):
            add(f"{layer}.{n}.weight", (rows, columns), "float8_e4m3fn")
            add(f"{layer}.{n}.weight_scale_inv", (-(-rows // 128), columns // 128), "float32")
    assert round(count_parameters(tensors, {}) / 1e9) == 671
