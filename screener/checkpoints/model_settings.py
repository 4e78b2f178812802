"""Collects the settings that change what a model does, under one name whoever saved them."""

import math
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

import xxhash

from screener.checkpoints import config as configs
from screener.checkpoints.checkpoint import Checkpoint
from screener.checkpoints.dequantization import quantization
from screener.checkpoints.documents import read_object
from screener.checkpoints.vocabulary import Role, Vocabulary
from screener.core.errors import UnreadableError

ModelSettings = Mapping[str, Any]
"""Maps a setting to a JSON value. An absent setting is unknown, and None means that it is off."""

_SAMPLING = {
    "do_sample": False,
    "temperature": 1,
    "top_k": 50,
    "top_p": 1,
    "min_p": None,
    "repetition_penalty": 1,
    "no_repeat_ngram_size": 0,
    "num_beams": 1,
    "max_new_tokens": None,
    "min_new_tokens": None,
    "min_length": 0,
    "suppress_tokens": None,
}
_PIXELS = ("do_normalize", "do_rescale", "image_mean", "image_std", "rescale_factor")
# These keys matter only to training, loading or other tasks, or are handled separately below.
_IGNORED = re.compile(
    r"_.*|.*version|.*dtype|.*drop.*|.*_token_id|.*_implementation|.*loss.*|.*jitter.*"
    r"|init(ializer)?_.*|output_.*|summary_.*|unsloth.*|.*label.*|use_(cache|flash.*|.*kernels?)"
    r"|architectures|name_or_path|gradient_checkpointing|pretraining_tp|return_dict|torchscript"
    r"|(max|min)_length|problem_type|tokenizer_class|use_sliding_window|rope_(scaling|parameters)"
)
_RENAMED = {
    "rotary_emb_base": "rope_theta",
    "rotary_pct": "partial_rotary_factor",
    "n_embd": "hidden_size",
    "n_head": "num_attention_heads",
    "n_layer": "num_hidden_layers",
    "n_positions": "max_position_embeddings",
}
_ROPE_RENAMED = {"default": None, "mrope": None, "su": "longrope"}
_NULL_IS_OFF = re.compile(r"sliding_window|.*softcapping|clip_qkv")
_AS_LLAMA = {"rope_theta": 10_000, "rms_norm_eps": 1e-6, "sliding_window": None}
# The defaults that each family's config class uses when a key is missing.
ASSUMED: dict[str, ModelSettings] = {
    **dict.fromkeys(("gemma", "llama", "qwen2", "qwen3"), _AS_LLAMA),
    **dict.fromkeys(("gemma2", "mistral"), _AS_LLAMA | {"sliding_window": 4096}),
    "gpt_neox": {"rope_theta": 10_000},
}
_PACKED = re.compile(r"[IT]?Q\d|(MX|NV)FP|float8|affine", re.IGNORECASE)
_MAX_SETTINGS = 200
_MAX_CHARACTERS = 120


def read_model_settings(checkpoint: Checkpoint) -> dict[str, Any]:
    """Config keys keep their names. The others have a prefix, such as ``generation.``."""
    found = _model_settings(checkpoint) | _generation(checkpoint)
    found |= _pictures(checkpoint)
    found["quantization"] = _quantization(checkpoint)
    if checkpoint.vocabulary:
        found |= _tokenization(checkpoint.vocabulary)
    return {key: _normalized(value) for key, value in sorted(found.items())}


def differences(a: ModelSettings, b: ModelSettings) -> list[tuple[str, Any, Any]]:
    """Compares only settings that both state, since transformers versions save different ones."""
    return [(key, a[key], b[key]) for key in sorted(a.keys() & b.keys()) if a[key] != b[key]]


def stop_tokens(checkpoint: Checkpoint) -> frozenset[int]:
    """Returns the tokens that stop generation. Servers fall back on the tokenizer's end token."""
    if (vocabulary := checkpoint.vocabulary) is None:
        return frozenset()
    stated = vocabulary.stops or _generation(checkpoint).get("generation.eos_token_id")
    end = vocabulary.ids.get(vocabulary.named.get("eos_token", ""))
    return frozenset(stated or ([] if end is None else [end]))


def side_files_digest(checkpoint: Checkpoint) -> str:
    """Hashes the configs and how the files are laid out, to tell rewritten files from copies."""
    files = checkpoint.tokenizer_folder.files if checkpoint.tokenizer_folder else {}
    sizes = sorted((name, file.size) for name, file in files.items() if "tokenizer" in name)
    shards = [file.name for file in checkpoint.weights.files]
    settings = checkpoint.config, _generation(checkpoint), _pictures(checkpoint)
    return _digest(repr((settings, sizes, shards)))


def _model_settings(checkpoint: Checkpoint) -> dict[str, Any]:
    text = configs.text_config(checkpoint.config)
    stated = [
        (_RENAMED.get(key, key), value)
        for key, value in text.items()
        if len(key) < _MAX_CHARACTERS
        and not (isinstance(value, dict) or _IGNORED.fullmatch(key) or key in _SAMPLING)
        and (value is not None or _NULL_IS_OFF.fullmatch(key))
    ]
    found = dict(stated[:_MAX_SETTINGS])
    if text.get("use_sliding_window") is False:
        found["sliding_window"] = None
    if (tied := configs.ties_head(checkpoint.config)) is not None:
        found["tie_word_embeddings"] = tied
    # The config inside a weights file is partial, so defaults apply only to a config.json.
    if checkpoint.config_folder:
        found = {**ASSUMED.get(configs.model_type(text), {}), **found}
    if checkpoint.config_folder or "rope_parameters" in text:
        found |= dict(_rotary(text))
    return found


def _quantization(checkpoint: Checkpoint) -> str | None:
    """The method that the config declares, or else the type of most of the packed tensors."""
    if stated := quantization(checkpoint.config):
        bits = stated.get("bits")
        return f"{stated['quant_method']}{f', {bits} bits' if bits else ''}"
    types = Counter(t.dtype for t in checkpoint.weights.tensors.values() if len(t.shape) > 1)
    return next((name for name, _ in types.most_common(1) if _PACKED.match(name)), None)


def _rotary(text: configs.Config) -> Iterator[tuple[str, Any]]:
    """transformers 5 gathers ``rope_theta`` and ``rope_scaling`` in ``rope_parameters``."""
    stated = text.get("rope_parameters") or text.get("rope_scaling")
    rope = dict(stated) if isinstance(stated, dict) else {}
    if isinstance(local := rope.pop("sliding_attention", None), dict):
        yield "rope_local_base_freq", local.get("rope_theta")
    if isinstance(rope.get("full_attention"), dict):
        rope = dict(rope["full_attention"])
    kind = rope.pop("rope_type", None) or rope.get("type")
    yield "rope_scaling", _ROPE_RENAMED.get(str(kind), kind)
    for key, value in list(rope.items())[:_MAX_SETTINGS]:
        if key in ("rope_theta", "partial_rotary_factor"):
            yield key, value
        elif key != "type":
            yield f"rope_scaling.{key:.{_MAX_CHARACTERS}}", value


def _generation(checkpoint: Checkpoint) -> dict[str, Any]:
    folder = checkpoint.config_folder or checkpoint.folder
    stated: Mapping[str, Any] = {}
    with suppress(UnreadableError):  # The integrity checks report it.
        stated = read_object(folder, "generation_config.json")
    found = {}
    if checkpoint.config_folder:
        found = {
            key: off if stated.get(key) is None else stated[key] for key, off in _SAMPLING.items()
        }
    for source in (*configs.sections(checkpoint.config), stated):
        if (stops := source.get("eos_token_id")) is not None:
            listed = stops if isinstance(stops, list) else [stops]
            found["eos_token_id"] = sorted({token for token in listed if type(token) is int})
    return {f"generation.{key}": value for key, value in found.items()}


def _pictures(checkpoint: Checkpoint) -> dict[str, Any]:
    """How the image processor scales a picture's values. transformers 5 nests these."""
    folder = checkpoint.config_folder or checkpoint.folder
    stated: dict[str, Any] = {}
    with suppress(UnreadableError):
        stated |= read_object(folder, "preprocessor_config.json")
        nested = read_object(folder, "processor_config.json").get("image_processor")
        stated |= nested if isinstance(nested, dict) else {}
    return {f"processor.{key}": stated[key] for key in _PIXELS if stated.get(key) is not None}


def _tokenization(vocabulary: Vocabulary) -> dict[str, Any]:
    found = {"vocabulary": vocabulary.family, **vocabulary.settings}
    # Record the ids of the tokens in use, so that reordering the added tokens shows as a change.
    for token, role in list(vocabulary.in_use.items())[:_MAX_SETTINGS]:
        if role != Role.PADDING:
            found[f"id of {vocabulary.tokens[token]:.{_MAX_CHARACTERS}}"] = token
    template = "\n".join(vocabulary.chat_template.strip().splitlines())
    named = {f"tokenizer.{key}": value for key, value in found.items()}
    return named | {"chat_template": _digest(template) if template else None}


def _normalized(value: Any) -> Any:
    """Shortens a value, and makes 1e4 equal to 10000 and a float equal to its float32 rounding."""
    if isinstance(value, float):
        if not math.isfinite(value):
            return str(value)
        return int(value) if value.is_integer() else float(f"{value:.6g}")
    if isinstance(value, list):
        value = [each if isinstance(each, list) else _normalized(each) for each in value]
    return value if len(text := str(value)) <= _MAX_CHARACTERS else _digest(text)


def _digest(text: str) -> str:
    return f"{len(text):,} characters ({xxhash.xxh32_hexdigest(text.encode(errors='replace'))})"
