"""Looks in the Hub cache for a base, since the checkpoints of transformers 5 name none."""

import logging
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

import numpy as np

from screener.checkpoints import config as configs
from screener.checkpoints.documents import read_card, read_object
from screener.checkpoints.layouts import open_weights
from screener.checkpoints.origins import Candidate, Save, Weights, origin, possible_origins
from screener.checkpoints.tensor import Tensor
from screener.core.errors import ScreenerError
from screener.core.text import name_some
from screener.sources.conventions import weights_of
from screener.sources.files import Folder
from screener.sources.local.directories import local_folder
from screener.sources.steps import is_numbered_save, is_save, parse_step

log = logging.getLogger(__name__)

TRAINER_FILES = {"trainer_state.json", "training_args.bin"}
_CONFIG, _WRITER = "config.json", "transformers_version"
_SIZES = ("hidden_size", "num_hidden_layers", "intermediate_size")
_IN_LAYER = re.compile(r"\b\d+\..*weight")
_TENSORS_READ, _VALUES_READ = 5, 4096
_TENSORS_FOR_A_RELATIVE = 200  # An adapter may have changed only one kind.
_BFLOAT16_STEP, _RELATED = 2**-7, 0.5

_Shapes = Mapping[str, tuple[int, ...]]


def nearest_cached(folder: Folder) -> str | None:
    """The model in this machine's Hub cache that this save's run began from, if that shows."""
    with suppress(ScreenerError, OSError), np.errstate(all="ignore"):
        config = read_object(folder, _CONFIG)
        if not (alike := list(_cached_like(config))):
            return None
        shapes = _some_shapes(folder)
        run = (folder.parent if is_save(folder.leaf) else None) or folder
        if not (saves := list(_saves(run, folder, shapes))):
            return None
        models = [
            Candidate(str(model.path), _saved_at(model), weights, _is_tune(model))
            for model, _ in alike
            if (weights := _sample(model, shapes)) is not None
        ]
        possible = possible_origins(saves, models)
        # Loading a model caches neither its card nor its trainer's files. A tune then shows only
        # in that the run's own version of transformers wrote it, and not the others.
        recent = {str(m.path) for m, theirs in alike if theirs.get(_WRITER) == config.get(_WRITER)}
        if any(model.target not in recent for model in possible):
            possible = [m._replace(is_tune=m.is_tune or m.target in recent) for m in possible]
        if found := origin(saves, possible):
            return found.target
        if possible:
            _point_out(run.name, name_some([model.target for model in possible]))
    return None


def nearest_relative(folder: Folder) -> str | None:
    """The cached model that is nearest to this one in its weights, without being a copy of it."""
    with suppress(ScreenerError, OSError), np.errstate(all="ignore"):
        alike = list(_cached_like(read_object(folder, _CONFIG)))
        shapes = _some_shapes(folder, _TENSORS_FOR_A_RELATIVE) if alike else {}
        if (ours := _sample(folder, shapes)) is None:
            return None
        distances = {
            str(model.path): np.linalg.norm(ours - theirs) / np.linalg.norm(ours)
            for model, _ in alike
            if (theirs := _sample(model, shapes)) is not None
            and not np.allclose(ours, theirs, rtol=_BFLOAT16_STEP / 2, atol=1e-7)
        }
        nearest = min(distances, key=distances.__getitem__, default=None)
        return nearest if nearest and distances[nearest] < _RELATED else None
    return None


def _some_shapes(folder: Folder, count: int = _TENSORS_READ) -> _Shapes:
    ours = _matrices(folder)
    return {name: ours[name].shape for name in sorted(ours)[:: len(ours) // count or 1]}


@lru_cache(maxsize=1000)  # So that each save of a run does not repeat it.
def _point_out(run: str, candidates: str) -> None:
    log.warning(
        "%s names no base, and nothing shows whether it began from %s. If it did, pass that as "
        "--base, or give it in the watch entry.",
        run,
        candidates,
    )


def _cached_like(config: configs.Config) -> Iterator[tuple[Folder, configs.Config]]:
    from huggingface_hub import constants

    cached = Path(constants.HF_HUB_CACHE).glob("models--*/snapshots/*")
    for path in cached if configs.size(config, "hidden_size") else ():
        with suppress(ScreenerError, OSError):
            theirs = read_object(model := local_folder(path), _CONFIG)
            if _shape(theirs) == _shape(config):
                yield model, theirs


def _saves(run: Folder, own: Folder, shapes: _Shapes) -> Iterator[Save]:
    """The run's first two saves, its last and this one, which together show where it is heading."""
    steps = {name: parse_step(name)[1] for name in run.folders if is_numbered_save(name)}
    in_order = sorted(steps, key=lambda name: steps[name] or 0)
    chosen = {*in_order[:2], *in_order[-1:], own.leaf}
    folders = [(steps[name], run.folders[name]) for name in in_order if name in chosen]
    for step, save in folders if own.leaf in steps else [*folders, (None, own)]:
        if (weights := _sample(save, shapes)) is not None:
            yield Save(step, _saved_at(save), weights)


def _is_tune(model: Folder) -> bool:
    """A release may be a tune too, but it has a card that somebody wrote, with a licence."""
    if "generated_from_trainer" in str(read_card(model, "tags")):
        return True
    was_trained = model.files.keys() & TRAINER_FILES or read_card(model, "base_model")
    return bool(was_trained) and not read_card(model, "license")


def _saved_at(folder: Folder) -> float:
    times = (file.modified_at for file in weights_of(folder, None).values())
    return max((time.timestamp() for time in times if time), default=0)


def _shape(config: configs.Config) -> list[object]:
    return [configs.model_type(config), *(configs.size(config, key) for key in _SIZES)]


def _matrices(folder: Folder) -> dict[str, Tensor]:
    return {
        found[0]: tensor
        for name, tensor in open_weights(folder, None, lambda: None).tensors.items()
        if (found := _IN_LAYER.search(name)) and len(tensor.shape) == 2 and tensor.is_float
    }


def _sample(folder: Folder, shapes: _Shapes) -> Weights | None:
    """The first values of these matrices, if the model has them all and they are finite."""
    with suppress(ScreenerError, OSError):
        held = _matrices(folder)
        if shapes and all(name in held and held[name].shape == shapes[name] for name in shapes):
            parts = [held[name].read(0, min(held[name].size, _VALUES_READ)) for name in shapes]
            values = np.hstack(parts, dtype=np.float64)
            return values if np.isfinite(values).all() else None
    return None
