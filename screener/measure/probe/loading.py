"""Loads a staged checkpoint in float32, and refuses one whose weights do not all load."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
import transformers
from transformers import (
    AutoConfig,
    AutoTokenizer,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)

from screener.checkpoints.checkpoint import Checkpoint
from screener.core.errors import ProbeFailedError, UnsupportedError
from screener.core.resources import Resources
from screener.core.text import name_some
from screener.measure.probe.model import LanguageModel
from screener.measure.probe.placement import placement
from screener.measure.probe.scratch import scratch_folder
from screener.measure.probe.staging import Staged, stage

_BAD_TOKENIZER = "transformers cannot load the tokenizer from these files; save a tokenizer.json"
_INERT: dict[str, Any] = {"trust_remote_code": False, "local_files_only": True}


@contextmanager
def open_model(checkpoint: Checkpoint, resources: Resources) -> Iterator[LanguageModel]:
    """Stage and load a checkpoint in this process. Its weights files must be on this machine."""
    with scratch_folder() as scratch:
        yield LanguageModel(*load(stage(checkpoint, scratch), resources))


def load(staged: Staged, resources: Resources) -> tuple[PreTrainedModel, PreTrainedTokenizerBase]:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    if resources.threads:
        torch.set_num_threads(resources.threads)
    config = _load_config(staged)
    architecture = _architecture(config)
    if staged.own_class and staged.own_class.casefold() != architecture.__name__.casefold():
        raise UnsupportedError(
            f"{staged.own_class} needs the repository's code, which is never run"
        )
    tokenizer = _load_tokenizer(staged, config)
    network, report = architecture.from_pretrained(
        staged.folder,
        config=config,
        dtype=torch.float32,
        use_safetensors=True,
        use_kernels=False,
        generation_config=transformers.GenerationConfig(),
        ignore_mismatched_sizes=True,  # So that they are reported, and refused below by name.
        output_loading_info=True,
        **placement(resources, staged.float32_bytes, staged.folder / "offload"),
        **_INERT,
    )
    if problem := _load_problem(network, report):
        # A folder saved for transformers that transformers cannot load is at fault itself.
        raise (ProbeFailedError if staged.loads_by_name else UnsupportedError)(problem)
    return network, tokenizer


def _load_config(staged: Staged) -> PreTrainedConfig:
    if staged.model_type not in transformers.CONFIG_MAPPING:
        raise UnsupportedError(
            f"transformers {transformers.__version__} has no {staged.model_type!r} model, "
            "and a repository's own code is never run"
        )
    source = {} if (staged.folder / "config.json").exists() else {"gguf_file": staged.gguf}
    config: PreTrainedConfig = AutoConfig.from_pretrained(staged.folder, **source, **_INERT)
    for part in (config, config.get_text_config()):
        part.update(dict(staged.overrides))
    return config


def _architecture(config: PreTrainedConfig) -> Any:
    """The transformers class that predicts text for this config."""
    kind, name = type(config), config.model_type
    if config.is_encoder_decoder:
        raise UnsupportedError(f"{name} is an encoder-decoder, which has no next-token loss")
    masked = kind in transformers.MODEL_FOR_MASKED_LM_MAPPING
    if masked and not getattr(config, "is_decoder", False):
        raise UnsupportedError(f"{name} is an encoder, which has no next-token loss")
    mappings = [
        transformers.MODEL_FOR_CAUSAL_LM_MAPPING,
        transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    ]
    candidates: list[Any] = [mapping[kind] for mapping in mappings if kind in mapping]
    # Some vision-language configs also map to their text half, which has other tensor names.
    for candidate in candidates:
        if candidate.config_class is kind:
            return candidate
    raise UnsupportedError(f"{name} is not a causal language model")


def _load_tokenizer(staged: Staged, config: PreTrainedConfig) -> PreTrainedTokenizerBase:
    source = {"config": config} if staged.has_tokenizer else {"gguf_file": staged.gguf}
    try:
        tokenizer: PreTrainedTokenizerBase = AutoTokenizer.from_pretrained(
            staged.folder, **source, **_INERT
        )
    except Exception as error:  # The tokenizers library raises bare Exceptions.
        raise UnsupportedError(_BAD_TOKENIZER) from error
    # Given files that its class does not read, transformers makes an empty tokenizer.
    if len(tokenizer) < staged.tokens / 2:
        raise UnsupportedError(_BAD_TOKENIZER)
    return tokenizer


def _load_problem(network: PreTrainedModel, report: Mapping[str, Any]) -> str | None:
    name = type(network).__name__
    if misshapen := sorted(key for key, *_ in report["mismatched_keys"]):
        return f"The config gives {name} other shapes for {name_some(misshapen, 3)}."
    if missing := sorted(report["missing_keys"]):
        return f"The weights lack {name_some(missing, 3)}, which {name} would fill at random."
    if unused := sorted(key for key in report["unexpected_keys"] if _belongs(network, key)):
        return f"The config gives {name} no place for {name_some(unused, 3)}."
    return None


def _belongs(network: PreTrainedModel, key: str) -> bool:
    """Whether a tensor is a weight of the blocks, and not an old buffer or an extra head."""
    modules = dict(network.named_modules())
    for path in (key, f"{network.base_model_prefix}.{key}"):
        owner, _, leaf = path.rpartition(".")
        if isinstance(modules.get(owner), torch.nn.Linear) and leaf == "bias":
            return True
        stacks = (name for name, m in modules.items() if isinstance(m, torch.nn.ModuleList))
        if leaf.startswith("weight") and any(path.startswith(f"{name}.") for name in stacks):
            return True
    return False
