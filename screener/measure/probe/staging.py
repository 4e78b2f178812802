"""Lays a checkpoint out as a plain transformers folder that holds nothing able to run or fetch."""

import codecs
import json
import re
import threading
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from screener.checkpoints.checkpoint import Checkpoint
from screener.checkpoints.config import architecture, model_type
from screener.checkpoints.documents import read_bytes, read_object
from screener.core.errors import UnsupportedError
from screener.measure.probe.conversion import Conversion, convert
from screener.measure.probe.dequantization import can_expand
from screener.measure.probe.eligibility import why_not
from screener.measure.probe.export import write_safetensors
from screener.sources.files import Folder

_VOCABULARY_FILE = re.compile(
    r"tokenizer\.json|tekken\.json|vocab\.(json|txt)|merges\.txt"
    r"|(tokenizer|spiece|spm|tiktoken|sentencepiece\.bpe)\.model"
)
_TOKENIZER_SETTINGS = ("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json")
# Keys that name code, Hub kernels or other files, or that change what a forward pass returns.
_UNSAFE_KEY = re.compile(
    r"_.*|auto_map|custom_pipelines|.*_implementation|.*_files?|transformers_weights"
    r"|(quantization|compression|fusion|distributed|kernel)_config|(use_\w+_)?backbone"
    r"|output_(hidden_states|attentions|router_logits)|return_dict|torchscript"
    r"|chat_template|init_inputs|vocab|merges"
)
_QUANTIZATION_KEYS = ("quant_method", "activation_scheme", "weight_block_size", "scale_fmt")


@dataclass(frozen=True)
class Staged:
    """The folder, and what the loader needs to know about it. Plain data, for the worker."""

    folder: Path
    model_type: str
    own_class: str | None
    """The model's class, if the repository brings its own code."""
    overrides: Mapping[str, Any]
    loads_by_name: bool
    float32_bytes: int
    tokens: int
    has_tokenizer: bool
    gguf: str | None
    """A GGUF file, whose metadata stands in for an absent config or tokenizer."""


def stage(checkpoint: Checkpoint, into: Path, cancelled: threading.Event | None = None) -> Staged:
    """Fill an empty folder. Plain safetensors files are linked; anything else is written anew."""
    if reason := why_not(checkpoint):
        raise UnsupportedError(reason)
    weights, config = checkpoint.weights, checkpoint.config
    conversion = convert(checkpoint)
    if _can_link(checkpoint, conversion):
        _link_weights(checkpoint, into)
    else:
        write_safetensors(conversion.tensors, into / "model.safetensors", cancelled)

    gguf = _link_gguf(checkpoint, into)
    if checkpoint.config_folder or not gguf:
        _write_json(into / "config.json", _inert(config) | _dequantization(config))
    tokenizer_folder = None if weights.vocabulary and gguf else checkpoint.tokenizer_folder
    if tokenizer_folder:
        _copy_tokenizer(tokenizer_folder, model_type(config), into)
    # Four-bit codes are stored two to a byte.
    values = sum(t.size * (2 if t.dtype == "uint8" else 1) for t in conversion.tensors.values())
    return Staged(
        folder=into,
        model_type=model_type(config),
        own_class=architecture(config) if "auto_map" in config else None,
        overrides=conversion.overrides,
        loads_by_name=weights.loads_by_name and not (weights.adapter or can_expand(config)),
        float32_bytes=4 * values,
        tokens=len(checkpoint.vocabulary.tokens) if checkpoint.vocabulary else 0,
        has_tokenizer=tokenizer_folder is not None,
        gguf=gguf,
    )


def _can_link(checkpoint: Checkpoint, conversion: Conversion) -> bool:
    weights = checkpoint.weights
    return (
        weights.layout == "safetensors"
        and weights.adapter is None
        and conversion.tensors == weights.tensors
        and all(file.path for file in weights.files)
    )


def _link_weights(checkpoint: Checkpoint, into: Path) -> None:
    """Under an index of our own, so that the loader reads just the files that were screened."""
    links = {}
    for number, file in enumerate(checkpoint.weights.files):
        assert file.path
        links[file.name] = f"shard-{number:05}.safetensors"
        (into / links[file.name]).symlink_to(file.path.absolute())
    homes = {name: links[tensor.file] for name, tensor in checkpoint.weights.tensors.items()}
    _write_json(into / "model.safetensors.index.json", {"metadata": {}, "weight_map": homes})


def _link_gguf(checkpoint: Checkpoint, into: Path) -> str | None:
    first = checkpoint.weights.files[0]
    if checkpoint.weights.layout != "gguf" or first.path is None:
        return None
    (into / "metadata.gguf").symlink_to(first.path.absolute())
    return "metadata.gguf"


def _copy_tokenizer(folder: Folder, family: str, into: Path) -> None:
    if family in ("llama", "mistral") and "tokenizer.model" in folder.files:
        # Meta and Mistral ship it with no settings, and add the start token in their code. Where
        # "<s>" is not in the file, it gets the first id after the file's, as Llama 3's does.
        _write_json(into / "tokenizer_config.json", {"add_bos_token": True, "bos_token": "<s>"})
    for name, file in folder.files.items():
        if name in _TOKENIZER_SETTINGS:
            settings = read_object(folder, name)
            _write_json(into / name, settings if name == "added_tokens.json" else _inert(settings))
        elif _VOCABULARY_FILE.fullmatch(name):
            (into / name).write_bytes(read_bytes(file).removeprefix(codecs.BOM_UTF8))


def _inert(settings: Mapping[str, Any]) -> dict[str, Any]:
    """A copy without the unsafe keys, at any depth. ``__type`` and ``__float__`` tag plain data."""
    return {
        key: _inert(value) if isinstance(value, dict) else value
        for key, value in settings.items()
        if key in ("__type", "__float__") or not _UNSAFE_KEY.fullmatch(key)
    }


def _dequantization(config: Mapping[str, Any]) -> dict[str, Any]:
    """Has transformers expand the weights on loading, so that no quantized kernel is fetched."""
    stated = config.get("quantization_config")
    if not stated or can_expand(config):
        return {}
    kept = {key: stated[key] for key in _QUANTIZATION_KEYS if key in stated}
    return {"quantization_config": kept | {"dequantize": True}}


def _write_json(path: Path, content: Mapping[str, Any]) -> None:
    path.write_text(json.dumps(content), encoding="utf-8")
