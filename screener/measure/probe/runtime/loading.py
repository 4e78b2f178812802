"""Builds a model whose weights stay in their files, and refuses one that they do not all fit."""

import json
import math
import re
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers
from tokenizers import Tokenizer
from transformers import (
    AutoConfig,
    AutoTokenizer,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
    PreTrainedTokenizerFast,
)
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from screener.checkpoints.checkpoint import Checkpoint
from screener.core.conversations import asking
from screener.core.errors import ScreenerError, UnloadableError, UnsupportedError
from screener.core.resources import Resources
from screener.core.text import name_some
from screener.measure.chat.template import AnswerFrame, ChatTemplate
from screener.measure.probe.contents import PROCESSOR_FILES, Contents, Fetch, Weight, prepare
from screener.measure.probe.runtime.batches import out_of_memory
from screener.measure.probe.runtime.lazy import Lazy
from screener.measure.probe.runtime.model import LanguageModel
from screener.measure.probe.runtime.passages import start_tokens
from screener.measure.probe.runtime.placement import choose_devices, move_weights, place
from screener.measure.probe.runtime.stream import Stream

_BAD_TOKENIZER = "transformers cannot load the tokenizer from these files; save a tokenizer.json"
_INERT: dict[str, Any] = {"trust_remote_code": False, "local_files_only": True}
_CAUSAL_TYPES = {name: kind for kind, name in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.items()}
_TEXT_PREFIX = re.compile(r"(model\.)?language_model\.(model\.)?")
_LONGEST_VECTOR = 1 << 20


@contextmanager
def open_model(
    checkpoint: Checkpoint, resources: Resources, *, keep: bool = False, **options: Any
) -> Iterator[LanguageModel]:
    """Load and place a model in this process. ``keep`` is for work that makes many passes."""
    model = load(*prepare(checkpoint, resources.thread_count), resources, **options)
    try:
        place(model, resources, host_bytes=math.inf if keep else 0)
        yield model
    finally:
        model.stream.feed.drain()


def load(
    contents: Contents,
    fetch: Fetch,
    resources: Resources,
    *,
    exact: bool = False,
    stream_type: type[Stream] = Stream,
) -> LanguageModel:
    """The model, with its matrices streamed. ``exact`` rules out bfloat16."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory(prefix="screener-") as name:
        folder = Path(name)
        for file, content in contents.files.items():
            (folder / file).write_bytes(content)
        with _blaming(contents, "config.json"):
            config = _load_config(contents, folder)
        architecture = _architecture(config)
        named = contents.architecture
        if contents.brings_code and named and _letters(named) != _letters(architecture.__name__):
            raise UnsupportedError(f"{named} needs the repository's code, which is never run")
        tokenizer = _load_tokenizer(contents, folder, config)
        processor = _load_processor(contents, folder) if hasattr(config, "vision_config") else None
    weights = {weight.name: weight for weight in contents.weights}
    try:
        _rehearse(contents, architecture, config, weights)
    except ImportError as error:  # Gemma 3n's vision tower needs timm.
        if config.get_text_config() is config:
            raise
        config, weights = config.get_text_config(), _text_half(weights)
        architecture, processor = _architecture(config), f"{' '.join(str(error).split()):.120}"
        _rehearse(contents, architecture, config, weights)
    device = choose_devices(resources.device)[0]
    stream = stream_type(fetch, device, exact=exact, threads=resources.thread_count)
    lazy = {name: Lazy(_blank(each), each, stream) for name, each in weights.items()}
    vectors = {name: each.load() for name, each in lazy.items() if _is_small(each)}
    network, _ = _build(architecture, config, lazy | vectors)
    move_weights(network, {"": device}, stream=True)
    return LanguageModel(
        network,
        tokenizer,
        stream,
        template=contents.template,
        tokenizer_family=contents.tokenizer_family,
        processor=processor,
        tokenizer_json=contents.files.get("tokenizer.json"),
    )


def _build(
    architecture: Any, config: PreTrainedConfig, state: dict[str, Any], **options: Any
) -> Any:
    return architecture.from_pretrained(
        None,
        config=config,
        state_dict=state,
        dtype=torch.float32,
        use_kernels=False,
        experts_implementation="eager",  # One expert at a time, and only those that are chosen.
        generation_config=transformers.GenerationConfig(),
        ignore_mismatched_sizes=True,  # So that they are reported, and refused by name.
        output_loading_info=True,
        **_INERT | options,
    )


def _rehearse(
    contents: Contents, architecture: Any, config: PreTrainedConfig, weights: Mapping[str, Weight]
) -> None:
    """A dry run comes first, because transformers would fill all that is missing, in memory."""
    blanks = {name: _blank(weight) for name, weight in weights.items()}
    with _blaming(contents, "a model with this config.json"):
        dry_run = _build(architecture, config, blanks, device_map="meta")
    if problem := _load_problem(*dry_run):
        raise _load_error(contents, problem)


def _text_half(weights: Mapping[str, Weight]) -> dict[str, Weight]:
    return {
        "lm_head.weight" if "lm_head" in name else _TEXT_PREFIX.sub("model.", name): weight
        for name, weight in weights.items()
        if "lm_head" in name or _TEXT_PREFIX.match(name)
    }


@contextmanager
def _blaming(contents: Contents, what: str) -> Iterator[None]:
    """Says what could not be loaded, unless the trouble is this machine's."""
    try:
        yield
    except Exception as error:
        if isinstance(error, ScreenerError | ImportError | OSError) or out_of_memory(error):
            raise
        words = " ".join(f"{type(error).__name__}: {error}".split())
        raise _load_error(contents, f"transformers cannot load {what} ({words:.300}).") from error


def _load_error(contents: Contents, problem: str) -> ScreenerError:
    """A folder is at fault only if it was saved for this transformers to load by itself."""
    config = json.loads(contents.files["config.json"])
    saved_by, ours = str(config.get("transformers_version")), transformers.__version__
    if _release(saved_by) > _release(ours):
        help_ = f"It was saved by transformers {saved_by:.20}, so upgrade from {ours}."
    elif contents.brings_code or not hasattr(transformers, contents.architecture or "AutoModel"):
        help_ = "It is made for code of its own, which is never run; save it with transformers'."
    else:
        return (UnloadableError if contents.loads_by_name else UnsupportedError)(problem)
    return UnsupportedError(f"{problem} {help_}")


def _release(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d{1,6}", version)[:2]]


def _letters(name: str) -> str:
    return name.replace("_", "").casefold()


def _blank(weight: Weight) -> torch.Tensor:
    kind = torch.float32 if "float" in weight.dtype else getattr(torch, weight.dtype, torch.uint8)
    return torch.empty(weight.shape, dtype=kind, device="meta")


def _is_small(tensor: torch.Tensor) -> bool:
    return tensor.ndim < 2 and 0 < tensor.numel() <= _LONGEST_VECTOR


def _load_config(contents: Contents, folder: Path) -> PreTrainedConfig:
    config: PreTrainedConfig
    if contents.model_type in transformers.CONFIG_MAPPING:
        config = AutoConfig.from_pretrained(folder, **_INERT)
    elif contents.brings_code and (kind := _CAUSAL_TYPES.get(contents.architecture)):
        # Kimi K2's code is DeepSeek V3's, under another model_type.
        stated = json.loads(contents.files["config.json"]) | {"model_type": kind}
        config = transformers.CONFIG_MAPPING[kind].from_dict(stated)
    else:
        raise UnsupportedError(
            f"transformers {transformers.__version__} has no {contents.model_type!r} model, "
            "and a repository's own code is never run; a newer transformers may have it"
        )
    for part in (config, config.get_text_config()):
        part.update(dict(contents.overrides))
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
        if candidate.config_class is kind or config.get_text_config() is config:
            return candidate
    raise UnsupportedError(f"{name} is not a causal language model")


def _load_tokenizer(
    contents: Contents, folder: Path, config: PreTrainedConfig
) -> PreTrainedTokenizerBase:
    # The family's own class would replace a rebuilt tokenizer's way of splitting with its own.
    kind: Any = PreTrainedTokenizerFast if contents.is_rebuilt else AutoTokenizer
    try:
        tokenizer: PreTrainedTokenizerBase = kind.from_pretrained(folder, config=config, **_INERT)
    except Exception as error:  # The tokenizers library raises bare Exceptions.
        if whole := contents.files.get("tokenizer.json"):
            with _blaming(contents, "tokenizer.json"):
                Tokenizer.from_buffer(whole)
        raise UnsupportedError(_BAD_TOKENIZER) from error
    # Given files that its class does not read, transformers makes an empty tokenizer.
    if len(tokenizer) < contents.tokens / 2:
        raise UnsupportedError(_BAD_TOKENIZER)
    if _leaves_start_to(contents.template, tokenizer):
        tokenizer.add_bos_token = True
    return tokenizer


def _leaves_start_to(template: ChatTemplate | None, tokenizer: PreTrainedTokenizerBase) -> bool:
    """Gemma 4's template writes the start token, without which plain text is noise to it too."""
    start = tokenizer.bos_token
    if not template or template.needs_start or start in (None, tokenizer.eos_token):
        return False
    if start_tokens(tokenizer):
        return False
    [frame] = template.frames([asking("Hello")])
    # A token that opens every turn is a marker, whatever the tokenizer calls it.
    return isinstance(frame, AnswerFrame) and frame.before.rfind(start) == 0


def _load_processor(contents: Contents, folder: Path) -> Any:
    """The processor, or the reason that there is none. The text can be probed without it."""
    if contents.files.keys().isdisjoint(PROCESSOR_FILES):
        return "it has no preprocessor_config.json"
    try:
        return transformers.AutoProcessor.from_pretrained(folder, **_INERT)
    except Exception as error:
        return f"its processor does not load: {' '.join(str(error).split()):.120}"


def _load_problem(network: PreTrainedModel, report: Mapping[str, Any]) -> str | None:
    name = type(network).__name__
    if misshapen := sorted(key for key, *_ in report["mismatched_keys"]):
        return f"The config gives {name} other shapes for {name_some(misshapen, 3)}."
    # transformers lets some learnt weights go missing unreported.
    filled = (n for n, p in network.named_parameters() if p.requires_grad and not _loaded(p))
    if missing := sorted({*report["missing_keys"], *filled}):
        return f"The weights lack {name_some(missing, 3)}, which {name} would fill at random."
    if unused := sorted(key for key in report["unexpected_keys"] if _belongs(network, key)):
        return f"The config gives {name} no place for {name_some(unused, 3)}."
    return None


def _loaded(parameter: torch.Tensor) -> bool:
    return getattr(parameter, "_is_hf_initialized", False)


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
