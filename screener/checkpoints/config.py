"""What a transformers config says about the language model inside it."""

import re
from collections.abc import Mapping
from typing import Any

Config = Mapping[str, Any]

_TEXT_SECTIONS = ("text_config", "llm_config", "language_config", "decoder", "thinker_config")
_ALIASES = {
    "vocab_size": ("vocab_size", "padded_vocab_size"),
    "hidden_size": ("hidden_size", "n_embd", "d_model", "dim"),
    "num_hidden_layers": ("num_hidden_layers", "n_layer", "n_layers"),
}
_GENERATES = re.compile(r"LM$|LMHead|ConditionalGeneration|DoubleHeads|(EncoderDecoder|MT)Model$")
_HEADLESS = re.compile(r"Model$|Encoder$|Classification|QuestionAnswering|MultipleChoice|Reward")
# These families' config classes tie, or do not tie, the head when the flag is left out.
_TIED_BY_DEFAULT = frozenset({
    "bloom", "falcon", "gemma", "gemma2", "gpt2", "gpt_bigcode", "gpt_neo", "mamba", "opt",
    "starcoder2",
})  # fmt: skip
_UNTIED_BY_DEFAULT = frozenset({
    "deepseek_v3", "gpt_neox", "gpt_oss", "gptj", "granite", "llama", "mistral", "mixtral", "olmo",
    "olmo2", "phi", "phi3", "qwen2", "qwen3",
})  # fmt: skip


def sections(config: Config) -> list[Config]:
    """Returns the config and then each nested config of the text model, the innermost last."""
    found = [config]
    while nested := [s for key in _TEXT_SECTIONS if isinstance(s := found[-1].get(key), dict)]:
        found.append(nested[0])
    return found


def text_config(config: Config) -> Config:
    return sections(config)[-1]


def size(config: Config, key: str) -> int | None:
    """Returns one of the text model's sizes, looking under each of its usual keys."""
    for section in reversed(sections(config)):
        for alias in _ALIASES.get(key, (key,)):
            value = section.get(alias)
            if type(value) is int and value > 0:
                return value
    return None


def prediction_layers(config: Config) -> range:
    """The numbers of the layers that only draft further tokens. They follow the model's own."""
    if (count := size(config, "num_hidden_layers")) is None:
        return range(0)
    return range(count, count + (size(config, "num_nextn_predict_layers") or 0))


def model_type(config: Config) -> str:
    return str(config.get("model_type") or "")


def architecture(config: Config) -> str | None:
    names = config.get("architectures")
    return str(names[0]) if isinstance(names, list) and names else None


def ties_head(config: Config) -> bool | None:
    """Whether a loader would use the input matrix as the head; None if the config does not say."""
    flags = [section.get("tie_word_embeddings") for section in sections(config)]
    stated = [flag for flag in flags if isinstance(flag, bool)]
    if stated:
        return any(stated)
    family = model_type(config)
    return family in _TIED_BY_DEFAULT if family in _TIED_BY_DEFAULT | _UNTIED_BY_DEFAULT else None


def needs_head(config: Config) -> bool | None:
    """Whether the model's class predicts tokens; None if its name does not tell."""
    name = architecture(config) or ""
    if _GENERATES.search(name):
        return True
    return False if _HEADLESS.search(name) else None


def predicts_text(config: Config) -> bool:
    """False for encoders, encoder-decoders and classifiers, which have no next-token loss."""
    masked = (architecture(config) or "").endswith("ForMaskedLM")
    return not (masked or config.get("is_encoder_decoder") or needs_head(config) is False)


def llama_3_rope(factor: Any, low: Any = 1, high: Any = 4, length: Any = 8192) -> dict[str, Any]:
    return {
        "rope_type": "llama3",
        "factor": float(factor),
        "low_freq_factor": float(low),
        "high_freq_factor": float(high),
        "original_max_position_embeddings": int(length),
    }
