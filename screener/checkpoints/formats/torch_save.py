"""A ``torch.save`` file: a state dict, alone or inside a Lightning, nanoGPT or home-made one."""

from collections.abc import Mapping
from typing import Any

from screener.checkpoints.checkpoint import WeightSet
from screener.checkpoints.formats.archives import open_archive
from screener.checkpoints.formats.containers import CutShortError, settings_from
from screener.checkpoints.formats.pickled_tensors import build_tensors, find_tensors
from screener.checkpoints.formats.pickles import entries
from screener.checkpoints.formats.state_dicts import model_weights, saved_step
from screener.checkpoints.formats.unsupported import refusal
from screener.sources.files import File

LAYOUT = "torch"
_NANOGPT_KEYS = {
    "vocab_size": "vocab_size",
    "n_embd": "n_embd",
    "n_layer": "n_layer",
    "n_head": "n_head",
    "block_size": "n_positions",
}


def read_torch_save(file: File) -> WeightSet:
    try:
        archive = open_archive(file)
    except CutShortError as cut:
        return cut.weights(LAYOUT, file)
    saved = entries(archive.root)
    if "checkpoint_version" in saved and "args" in saved:
        raise refusal(file.name, "legacy Megatron")
    tensors = build_tensors(archive, model_weights(find_tensors(file.name, archive.root)))
    config = _nanogpt_config(entries(saved.get("model_args")))
    layout = "nanogpt" if config else LAYOUT
    return WeightSet(layout, tensors, (file,), config=config, step=saved_step(saved))


def _nanogpt_config(arguments: Mapping[Any, Any]) -> dict[str, Any]:
    sizes = settings_from(arguments, _NANOGPT_KEYS)
    if len(sizes) < len(_NANOGPT_KEYS):
        return {}
    return {"model_type": "gpt2", "activation_function": "gelu", **sizes}
