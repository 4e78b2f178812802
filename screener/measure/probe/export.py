"""Writes tensors of any format as one safetensors file, a piece at a time."""

import json
import shutil
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from screener.checkpoints.tensor import Tensor
from screener.core.errors import ProbeFailedError, UnsupportedError

_CHUNK_ELEMENTS = 1 << 24
_TYPE_CODES = {
    "bool": "BOOL",
    "uint8": "U8",
    "bfloat16": "BF16",
    "float8_e4m3fn": "F8_E4M3",
    **{f"float{bits}": f"F{bits}" for bits in (16, 32, 64)},
    **{f"int{bits}": f"I{bits}" for bits in (8, 16, 32, 64)},
}
# The disk may be the one that a training job is about to save to.
_SPARE_SHARE = 0.1


def write_safetensors(
    tensors: Mapping[str, Tensor], path: Path, cancelled: threading.Event | None = None
) -> None:
    types = {name: read_stored(tensor, 0, 0).dtype for name, tensor in tensors.items()}
    # Wide types go first, so that every tensor starts on a multiple of its own width.
    names = sorted(tensors, key=lambda name: -types[name].itemsize)
    header, size = {}, 0
    for name in names:
        start, size = size, size + tensors[name].size * types[name].itemsize
        code = _TYPE_CODES.get(tensors[name].dtype) or _TYPE_CODES.get(types[name].name)
        if code is None:
            raise UnsupportedError(f"{name} is {types[name].name}, which the probe cannot load")
        header[name] = {"dtype": code, "shape": tensors[name].shape, "data_offsets": [start, size]}
    _check_room(path.parent, size)

    encoded = json.dumps({"__metadata__": {"format": "pt"}, **header}).encode()
    encoded += b" " * (-len(encoded) % 8)
    with path.open("wb") as file:
        file.write(len(encoded).to_bytes(8, "little") + encoded)
        for tensor in map(tensors.__getitem__, names):
            for start in range(0, tensor.size, _CHUNK_ELEMENTS):
                if cancelled and cancelled.is_set():
                    raise ProbeFailedError("The probe was stopped.")
                chunk = read_stored(tensor, start, min(start + _CHUNK_ELEMENTS, tensor.size))
                file.write(np.ascontiguousarray(chunk).view(np.uint8).data)


def read_stored(tensor: Tensor, start: int, stop: int) -> NDArray[Any]:
    """Narrows bfloat16, which is read as float32, back to its own 16 bits."""
    values = tensor.read(start, stop)
    if tensor.dtype == "bfloat16":
        return (values.view(np.uint32) >> 16).astype(np.uint16)
    return values


def _check_room(folder: Path, size: int) -> None:
    free = shutil.disk_usage(folder).free
    if size > free * (1 - _SPARE_SHARE):
        raise ProbeFailedError(
            f"The probe needs {size / 1e9:.1f} GB in {folder.parent} for a copy of the weights, "
            f"and {free / 1e9:.1f} GB is free. Point TMPDIR at a larger disk."
        )
