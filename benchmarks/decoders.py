"""Times each quantized format's decoder on one core, and counts the bytes that it reads.

python -m benchmarks.decoders

The matrix is a 70B model's MLP's, and for gpt-oss one layer's experts. The codes are random.
"""

import json
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import psutil
import torch
from safetensors.torch import save_file

from benchmarks.harness import print_table
from screener.checkpoints.dequantization import expand
from screener.checkpoints.tensor import Tensor
from tests.support.layouts import finish_gguf, open_path

ROWS, WIDTH = 28_672, 8192
_PIECE = 1 << 21  # As the probe asks for them.
_GGUF = ("Q8_0", "Q6_K", "Q5_K", "Q4_K", "Q3_K", "Q4_0", "MXFP4", "IQ4_XS", "IQ3_S")
FP8, INT32, UINT8 = torch.float8_e4m3fn, torch.int32, torch.uint8


def _codes(kind: torch.dtype, *shape: int) -> torch.Tensor:
    return torch.randint(100, 120, (*shape[:-1], shape[-1] * kind.itemsize), dtype=UINT8).view(kind)


def _scales(*shape: int) -> torch.Tensor:
    return (torch.rand(shape) + 1).half()


def _layers() -> Iterator[tuple[str, dict[str, Any], dict[str, torch.Tensor]]]:
    groups, one = WIDTH // 128, torch.ones(())
    zeros = {"qzeros": _codes(INT32, groups, ROWS // 8), "scales": _scales(groups, ROWS)}
    gptq, parts = {"quant_method": "gptq", "bits": 4}, {"qweight": _codes(INT32, WIDTH // 8, ROWS)}
    yield "GPTQ", gptq, parts | zeros
    yield (
        "GPTQ, by activation",
        gptq,
        parts | zeros | {"g_idx": (torch.randperm(WIDTH) // 128).int()},
    )
    yield "AWQ", {"quant_method": "awq"}, {"qweight": _codes(INT32, WIDTH, ROWS // 8)} | zeros
    parts, modelopt = {"weight": _codes(FP8, ROWS, WIDTH)}, {"quant_method": "modelopt"}
    blocks = {"weight_scale_inv": _scales(ROWS // 128, groups)}
    yield "FP8 in blocks", {"quant_method": "fp8"}, parts | blocks
    yield "ModelOpt FP8", modelopt, parts | {"weight_scale": one}
    parts = {"weight": _codes(UINT8, ROWS, WIDTH // 2), "weight_scale_2": one}
    yield "NVFP4", modelopt, parts | {"weight_scale": _codes(FP8, ROWS, WIDTH // 16)}
    parts = {"up_proj_blocks": _codes(UINT8, 32, 5760, 90, 16)}
    yield (
        "gpt-oss",
        {"quant_method": "mxfp4"},
        parts | {"up_proj_scales": _codes(UINT8, 32, 5760, 90)},
    )
    stated = {
        "quant_method": "compressed-tensors",
        "config_groups": {"": {"weights": {"num_bits": 4}}},
    }
    parts = {
        "weight_packed": _codes(INT32, ROWS, WIDTH // 8),
        "weight_scale": _scales(ROWS, groups),
    }
    yield "compressed-tensors", stated, parts | {"weight_shape": torch.tensor([ROWS, WIDTH])}
    state = {"shape": [ROWS, WIDTH], "blocksize": 64, "quant_type": "nf4"}
    parts = {"weight": _codes(UINT8, ROWS * WIDTH // 2, 1), "weight.quant_map": torch.rand(16)}
    parts["weight.absmax"] = torch.rand(ROWS * WIDTH // 64)
    parts["weight.quant_state.nf4"] = torch.tensor([*json.dumps(state).encode()], dtype=UINT8)
    yield "bitsandbytes", {"quant_method": "bitsandbytes"}, parts


def _files(folder: Path) -> Iterator[tuple[str, Path, Tensor]]:
    for name, stated, parts in _layers():
        save_file(
            {f"a.{key}": each for key, each in parts.items()}, path := folder / "a.safetensors"
        )
        yield name, path, *expand(open_path(path).tensors, stated).values()
    for name in _GGUF:
        length, size = gguf.GGML_QUANT_SIZES[kind := gguf.GGMLQuantizationType[name]]
        blocks = np.random.default_rng(0).integers(20, 60, (ROWS, WIDTH // length * size), np.uint8)
        writer = gguf.GGUFWriter(path := folder / "a.gguf", "llama")
        writer.add_tensor("a", blocks, raw_dtype=kind)
        finish_gguf(writer)
        yield f"GGUF {name}", path, open_path(path).tensors["a"]


def _timed(name: str, path: Path, weight: Tensor) -> tuple[str, str, str]:
    process = psutil.Process()
    before, start = process.io_counters().read_chars, time.process_time()
    count = sum(map(len, weight.chunks(_PIECE)))
    seconds, read = time.process_time() - start, process.io_counters().read_chars - before
    return name, f"{count / seconds / 1e6:.0f}", f"{read / path.stat().st_size:.2f}"


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        rows = (_timed(*each) for each in _files(Path(scratch)))
        print_table(["Format", "Million values a second", "Reads of each byte"], rows)
