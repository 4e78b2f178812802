"""What the worker is told of a checkpoint: plain data, with nothing that can run or fetch code."""

import codecs
import json
import re
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from screener.checkpoints.checkpoint import Checkpoint
from screener.checkpoints.config import (
    Config,
    architecture,
    model_type,
    needs_head,
    prediction_layers,
)
from screener.checkpoints.conversion import convert, why_unmerged
from screener.checkpoints.dequantization import can_expand, quantization
from screener.checkpoints.documents import read_bytes, read_object
from screener.checkpoints.formats.lora import LoraTensor
from screener.checkpoints.formats.stored import StoredTensor
from screener.checkpoints.formats.views import View
from screener.checkpoints.opening import base_files
from screener.checkpoints.tensor import Tensor
from screener.core.errors import UnsupportedError
from screener.core.text import name_some
from screener.measure.chat.template import ChatTemplate
from screener.sources.files import Folder, Span


def why_not(checkpoint: Checkpoint) -> str | None:
    """The reason why no probe is possible. None means that it is worth trying."""
    weights = checkpoint.weights
    if weights.adapter and weights.adapter.base is None:
        return weights.adapter.no_base or "the adapter's base was not found; pass --base"
    # An adapter is merged into a quantized base only once that has been expanded.
    if not can_expand(checkpoint.config) and (reason := why_unmerged(weights)):
        return reason
    if absent := [*weights.truncated, *weights.missing]:
        return f"weights are missing or cut short ({name_some(absent, 3)})"
    if weights.unmapped:
        return weights.unmapped
    if reason := _unfit_config(checkpoint.config):
        return reason
    if checkpoint.embeddings.output is None and checkpoint.embeddings.input is not None:
        return checkpoint.embeddings.no_output
    if checkpoint.vocabulary is None:
        return checkpoint.no_vocabulary
    return None


def _unfit_config(config: Config) -> str | None:
    if not model_type(config):
        return "no config.json in the folder, its parents or a base; save one or pass --base"
    name = architecture(config) or model_type(config)
    if config.get("is_encoder_decoder"):
        return f"{name} is an encoder-decoder, which has no next-token loss"
    if name.endswith("ForMaskedLM"):
        return f"{name} is an encoder, which has no next-token loss"
    if needs_head(config) is False:
        return f"{name} does not predict tokens"
    method = quantization(config).get("quant_method")
    if method and not can_expand(config):
        return f"this kind of {method} weights cannot be expanded here; probe the float model"
    return None


_VOCABULARY_FILE = re.compile(
    r"tokenizer\.json|tekken\.json|vocab\.(json|txt)|merges\.txt"
    r"|(tokenizer|spiece|spm|tiktoken|sentencepiece\.bpe)\.model"
)
_TOKENIZER_SETTINGS = ("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json")
PROCESSOR_FILES = (
    "preprocessor_config.json",
    "processor_config.json",
    "video_preprocessor_config.json",
)
# Keys that name code, Hub kernels or other files, or that change what a forward pass returns.
_UNSAFE_KEY = re.compile(
    r"_.*|auto_map|custom_pipelines|.*_implementation|.*_files?|transformers_weights"
    r"|(quantization|compression|fusion|distributed|kernel)_config|(use_\w+_)?backbone"
    r"|output_(hidden_states|attentions|router_logits)|return_dict|torchscript"
    r"|chat_template|init_inputs|vocab|merges"
)

_HUGE = re.compile(r"\d(\.\d+)?e\+308(?=[,\]}])")
_TEXT_LAYER = re.compile(r"(?:model\.|language_model\.|backbone\.)*layers\.(\d{1,6})\.")

_DECODED_AT_ONCE = 1 << 21
_MOST_THREADS = 8

Fetch = Callable[[str, Sequence[Span]], NDArray[Any]]
"""Reads spans of the named weight's elements, of its own type, through the checkpoint's reader."""


@dataclass(frozen=True)
class Update:
    """An adapter's ``scale · left · right``, which is to be added to a weight."""

    left: "Weight"
    right: "Weight"
    scale: float


@dataclass(frozen=True)
class Weight:
    name: str
    shape: tuple[int, ...]
    dtype: str
    place: tuple[Path, int] | None
    """Its file and offset, if it is stored as it is used. Otherwise it has to be fetched."""
    inode: int | None = None
    """Tells that file from another that has been put in its place."""
    update: Update | None = None


@dataclass(frozen=True)
class Contents:
    weights: tuple[Weight, ...]
    files: Mapping[str, bytes]
    """The config and the tokenizer."""
    model_type: str
    architecture: str
    brings_code: bool
    """Whether the repository has code of its own for the model. That is never run."""
    overrides: Mapping[str, Any]
    loads_by_name: bool
    tokens: int
    tokenizer_family: str
    is_rebuilt: bool
    """Whether screener wrote the tokenizer's files, from what the weights file says."""
    template: ChatTemplate | None
    """Only ever rendered in its sandbox."""
    version: str
    """Changes with anything that the weights' values depend on, so equal contents are one model."""


def prepare(checkpoint: Checkpoint, threads: int = 1) -> tuple[Contents, Fetch]:
    """Raises UnsupportedError if the headers show that the checkpoint cannot be run."""
    if reason := why_not(checkpoint):
        raise UnsupportedError(reason)
    conversion, sent = convert(checkpoint), dict[str, Tensor]()
    drafting = prediction_layers(checkpoint.config)
    weights = tuple(
        _weight(name, tensor, sent)
        for name, tensor in conversion.tensors.items()
        if not ((layer := _TEXT_LAYER.match(name)) and int(layer[1]) in drafting)
    )
    return _contents(checkpoint, weights, conversion.overrides), partial(_fetch, sent, threads)


def _contents(
    checkpoint: Checkpoint, described: tuple[Weight, ...], overrides: Mapping[str, Any]
) -> Contents:
    weights, config = checkpoint.weights, checkpoint.config
    # Some writers of JSON put the largest float64 for infinity, and float32 cannot hold that.
    files = {"config.json": _HUGE.sub("Infinity", json.dumps(_inert(config))).encode()}
    if weights.tokenizer_files:
        files |= weights.tokenizer_files()
    elif checkpoint.tokenizer_folder:
        files |= _tokenizer_files(checkpoint.tokenizer_folder, model_type(config))
    stamps = [(file.stamp, file.seal) for file in (*weights.files, *base_files(checkpoint))]
    return Contents(
        weights=described,
        files=files,
        model_type=model_type(config),
        architecture=architecture(config) or "",
        brings_code="auto_map" in config,
        overrides=overrides,
        loads_by_name=weights.loads_by_name and not (weights.adapter or can_expand(config)),
        tokens=len(checkpoint.vocabulary.tokens) if checkpoint.vocabulary else 0,
        tokenizer_family=checkpoint.vocabulary.family if checkpoint.vocabulary else "",
        is_rebuilt=weights.tokenizer_files is not None,
        template=ChatTemplate.of(checkpoint),
        version=repr((stamps, config, weights.adapter and weights.adapter.config)),
    )


def _weight(name: str, tensor: Tensor, sent: dict[str, Tensor]) -> Weight:
    """Describes a tensor in the form that is cheapest to send, and notes that form in ``sent``."""
    while type(tensor) is View and tensor.is_float == tensor.inner.is_float:  # It only renames.
        tensor = tensor.inner
    if isinstance(tensor, LoraTensor) and not (change := tensor.low_rank).transposed:
        base = _weight(name, tensor.inner, sent)
        if not (change.magnitude or base.update):
            left, right = _weight(f"{name} B", change.b, sent), _weight(f"{name} A", change.a, sent)
            return replace(base, update=Update(left, right, change.scale))
    sent[name] = tensor
    if not isinstance(tensor, StoredTensor):
        return Weight(name, tensor.shape, "float32" if tensor.is_float else tensor.dtype, None)
    path, seal = tensor.source.path, tensor.source.seal
    place = (path.absolute(), tensor.origin() + tensor.offset) if path else None
    return Weight(name, tensor.shape, tensor.dtype, place, seal[1] if seal else None)


def _fetch(
    tensors: Mapping[str, Tensor], threads: int, name: str, spans: Sequence[Span]
) -> NDArray[Any]:
    """Threads share the decoding, if there is any."""
    if isinstance(tensor := tensors[name], StoredTensor):
        return np.frombuffer(b"".join(tensor.stored_bytes(spans)), np.uint8)
    if len(spans) == 1 and (start := spans[0][0]) + _DECODED_AT_ONCE < (stop := spans[0][1]):
        shorter = pairwise([*range(start, stop, _DECODED_AT_ONCE), stop])
        with ThreadPoolExecutor(min(threads, _MOST_THREADS)) as pool:
            parts = list(pool.map(lambda span: tensor.read(*span), shorter))
    else:
        parts = tensor.read_spans(spans)
    return np.concatenate(parts, dtype=np.float32 if tensor.is_float else None)


def _tokenizer_files(folder: Folder, family: str) -> dict[str, bytes]:
    files = {}
    if family in ("llama", "mistral") and "tokenizer.model" in folder.files:
        # Meta and Mistral ship it with no settings, and add the start token in their code. Where
        # "<s>" is not in the file, it gets the first id after the file's, as Llama 3's does.
        files["tokenizer_config.json"] = b'{"add_bos_token": true, "bos_token": "<s>"}'
    for name, file in folder.files.items():
        if name in (*_TOKENIZER_SETTINGS, *PROCESSOR_FILES):
            stated = read_object(folder, name)
            kept = stated if name == "added_tokens.json" else _inert(stated)
            files[name] = json.dumps(kept).encode()
        elif _VOCABULARY_FILE.fullmatch(name):
            files[name] = read_bytes(file).removeprefix(codecs.BOM_UTF8)
    return files


def _inert(settings: Mapping[str, Any]) -> dict[str, Any]:
    """A copy without the unsafe keys, at any depth. ``__type`` and ``__float__`` tag plain data."""
    return {
        key: _inert(value) if isinstance(value, dict) else value
        for key, value in settings.items()
        if key in ("__type", "__float__") or not _UNSAFE_KEY.fullmatch(key)
    }
