"""Finds the base of a run whose checkpoints name none, as transformers 5 leaves them."""

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path

import numpy as np

from screener.checkpoints import config as configs
from screener.checkpoints.documents import read_object, read_text
from screener.checkpoints.layouts import open_weights
from screener.checkpoints.tensor import Tensor
from screener.core.errors import ScreenerError
from screener.sources.files import Folder
from screener.sources.local.directories import local_folder

# Where trainers leave their arguments, and what they call the model that they start from.
_ARGUMENTS = re.compile(r".*\.ya?ml|(\w*_)?args\.json")
_STARTS_FROM = re.compile(
    r"""^ {0,4}"?(?:model_name_or_path|base_model|model_id_or_path|model)"?: *["']?([^\s"',#]+)""",
    re.MULTILINE,
)
_MAX_ARGUMENTS_BYTES = 200_000
_SIZES = ("hidden_size", "num_hidden_layers", "intermediate_size")
_IN_LAYER = re.compile(r"\b\d+\..*weight")
_TENSORS_READ, _VALUES_READ = 5, 4096
# Fine-tunes lie a few percent from their base, and unrelated models 1.4.
NEAR = 0.2


def named_in_arguments(run: Folder) -> str | None:
    """What a trainer's saved arguments name, if they agree on one path or repo."""
    named = set()
    for name, file in run.files.items():
        if _ARGUMENTS.fullmatch(name) and "merge" not in name and file.size < _MAX_ARGUMENTS_BYTES:
            with suppress(ScreenerError):
                named |= {found for found in _STARTS_FROM.findall(read_text(file)) if "/" in found}
    return named.pop() if len(named) == 1 else None


def nearest_cached(folder: Folder) -> str | None:
    """The model in this machine's Hub cache that these weights are close to, if any is."""
    distances = {}
    with suppress(ScreenerError, OSError):
        config, ours = read_object(folder, "config.json"), None
        for path in _cached_models() if configs.size(config, "hidden_size") else ():
            with suppress(ScreenerError, OSError):
                other = local_folder(path)
                if _shape(read_object(other, "config.json")) == _shape(config):
                    ours = ours or _matrices(folder)
                    distances[str(path)] = _distance(ours, _matrices(other))
    return min(((far, at) for at, far in distances.items() if far < NEAR), default=(0, None))[1]


def _cached_models() -> Iterator[Path]:
    from huggingface_hub import constants

    return Path(constants.HF_HUB_CACHE).glob("models--*/snapshots/*")


def _shape(config: configs.Config) -> list[object]:
    return [configs.model_type(config), *(configs.size(config, key) for key in _SIZES)]


def _matrices(folder: Folder) -> dict[str, Tensor]:
    return {
        found[0]: tensor
        for name, tensor in open_weights(folder, None, lambda: None).tensors.items()
        if (found := _IN_LAYER.search(name)) and len(tensor.shape) == 2 and tensor.is_float
    }


def _distance(ours: Mapping[str, Tensor], theirs: Mapping[str, Tensor]) -> float:
    shared = sorted(
        name for name in ours if name in theirs and ours[name].shape == theirs[name].shape
    )
    if not (chosen := shared[:: len(shared) // _TENSORS_READ or 1]):
        return np.inf
    a, b = (
        np.concatenate([each[n].read(0, min(each[n].size, _VALUES_READ)) for n in chosen]).astype(
            float
        )
        for each in (ours, theirs)
    )
    with np.errstate(all="ignore"):
        return float(np.linalg.norm(a - b) / np.linalg.norm(b))
