"""Which settings differ from those of the base or of the step before, and how much that matters."""

import json
import re
from collections.abc import Callable, Sequence
from typing import Any

from screener.checkpoints.model_settings import ModelSettings, differences
from screener.core.conversations import shared_length
from screener.core.text import name_some, printable
from screener.measure.measurement import Measurement
from screener.measure.readings import Reading
from screener.measure.splits import SAMPLES, Split, splits_in

# Sizes that the tensors bear out, or that a tune changes for good reasons.
_SHAPE = re.compile(
    r".*_size|num_hidden_layers|max_.*|n_(ctx|inner)|.*layer_types|tie_word_embeddings"
)
# These may be meant, and are not flagged. But if the model is ruined, they are the likely cause.
_STRUCTURE = re.compile(
    r"model_type|num_hidden_layers|intermediate_size|num_(local_)?experts|.*bias|rope_.*"
)
# The keys that are known to enter the arithmetic. Any other draws only a notice.
_ARITHMETIC = re.compile(
    r"rope_.*|partial_rotary_factor|.*_eps(ilon)?|hidden_act(ivation)?|activation_function"
    r"|num_(attention|key_value)_heads|head_dim|sliding_window|.*softcapping|.*_multiplier"
    r"|use_parallel_residual|num_experts_per_tok|norm_topk_prob|scale_.*|.*_scal(e|ar|ing_factor)"
    r"|clip_qkv|alibi|do_layer_norm_before|processor\..*"
)
_SPLIT = "split of "
_MOST_SPLITS = 2  # Each takes a line to show.
_HEAD_DROPPED = ("tie_word_embeddings", False, True)
_SPLITTING = re.compile(r"tokenizer\.(vocabulary|merges|normalizer|pre_tokenizer|dropout|id of .*)")
# These shape a conversation, and so cannot be to blame for the loss on prose.
_TURNS = re.compile(r"chat_template|generation\.eos_token_id|tokenizer\.(eos_token|id of .*)")
_IDLE = re.compile(r"generation\.(?!eos).*|tokenizer\.(pad_token|truncation)|quantization")
# Tunes often bring their own temperature and top_p. These values go far beyond such choices.
_STIFLING: dict[str, Callable[[Any], object]] = {
    "generation.top_k": lambda k: 0 < k < 3,
    "generation.top_p": lambda p: p < 0.1,
    "generation.min_p": lambda p: p > 0.7,
    "generation.temperature": lambda t: t > 1.5,
    "generation.repetition_penalty": lambda penalty: not 1 <= penalty <= 1.4,
    "generation.no_repeat_ngram_size": lambda n: 0 < n < 4,
    "generation.max_new_tokens": lambda n: n < 64,
    "generation.min_new_tokens": lambda n: n > 16,
    "generation.min_length": lambda n: n > 64,
}

_Difference = tuple[str, Any, Any]


def setting_changes(now: Measurement, sources: Sequence[Measurement]) -> dict[str, Reading]:
    """Each count is against the first source that gives any."""
    found: dict[str, Reading] = {}
    ours = now.description.settings
    for source in sources:
        theirs = source.description.settings
        # A sketch's key stands for the names and shapes of the matrices, or for the tokens' ids.
        shared = now.signature.sketches.keys() & source.signature.sketches.keys()
        alike = {key.partition(":")[0] for key in shared}
        related = "body" in alike or ours.get("model_type") == theirs.get("model_type")
        if ours and theirs and related:
            splits = _split_changes(source, now)
            for metric, changed in _sort(theirs, ours, splits, "input_rows" in alike).items():
                if metric not in found or not found[metric].value:
                    found[metric] = _reading(changed, source)
    return found


def changes_in_words(now: Measurement, source: Measurement) -> list[str]:
    """Every setting that differs, whether or not it is known to matter."""
    settings = differences(source.description.settings, now.description.settings)
    return [*map(spell_change, settings)]


def _split_changes(source: Measurement, now: Measurement) -> list[_Difference]:
    """A GGUF's tokenizer is rebuilt to be run here, so it may split otherwise than in llama.cpp."""
    if "gguf" in (source.description.layout, now.description.layout):
        return []
    theirs, changed = splits_in(source.readings), {}
    for (reader, kind), new in splits_in(now.readings).items():
        old = theirs.get((reader, kind))
        if old and (old.pieces != new.pieces or old.comes_back > new.comes_back):
            changed[kind] = f"{_SPLIT}{kind}", old, new
    return [*changed.values()][:_MOST_SPLITS]


def _sort(
    theirs: ModelSettings, ours: ModelSettings, splits: list[_Difference], same_ids: bool
) -> dict[str, list[_Difference]]:
    every = differences(theirs, ours)
    changed = splits + [each for each in every if not _IDLE.fullmatch(each[0])]
    keys = {key for key, _, _ in changed}
    longer = _exceeds(ours.get("max_position_embeddings"), theirs.get("max_position_embeddings"))
    stretched = longer or (ours.get("rope_scaling") and not theirs.get("rope_scaling"))
    arithmetic = [
        each
        for each in changed
        if _ARITHMETIC.fullmatch(each[0])
        and not (stretched and each[0].startswith(("rope_", "sliding_window")))
    ]
    # A vocabulary that was extended or replaced on purpose comes with another number of rows.
    rebuilt = {"vocab_size", "tokenizer.vocabulary"} <= keys and not same_ids
    splitting = [] if rebuilt else [each for each in changed if _spoils_splitting(each, ours)]
    structure = [c for c in changed if _STRUCTURE.fullmatch(c[0]) or c == _HEAD_DROPPED]
    return {
        "changed_settings": [
            c
            for c in changed
            if c in structure or not (_SHAPE.fullmatch(c[0]) or _TURNS.fullmatch(c[0]))
        ],
        "changed_structure": structure,
        "changed_arithmetic": arithmetic,
        "changed_tokenizer": splitting,
        "changed_token_ids": [each for each in splitting if each[0] == "tokenizer.vocabulary"],
        "changed_ending": [each for each in changed if _spoils_ending(each, theirs, keys)],
        "changed_sampling": list(filter(_spoils_sampling, every)),
        "changed_template": [c for c in changed if c[0] == "chat_template" and all(c[1:])],
        "lost_rows": [c for c in changed if c[0] == "vocab_size" and _exceeds(*c[1:])],
    }


def _spoils_splitting(change: _Difference, ours: ModelSettings) -> bool:
    """A library may add the start token on saving, and a chat template may write it instead."""
    key, old, new = change
    if key != "tokenizer.wrapping":
        return bool(_SPLITTING.fullmatch(key)) or key.startswith(_SPLIT)
    ends_every_text = old.endswith("$A") and not new.endswith("$A")
    lost_start = new.startswith("$A") and not old.startswith("$A")
    return bool(ends_every_text or (lost_start and not ours.get("chat_template")))


def _spoils_ending(change: _Difference, theirs: ModelSettings, keys: set[str]) -> bool:
    """A chat tune rightly brings a new template, or ends on a token that the old one used."""
    key, old, new = change
    if key == "chat_template":
        return new is None
    if keys & {"chat_template", "vocab_size"}:
        return False
    if key == "tokenizer.eos_token":
        return f"tokenizer.id of {new}" not in theirs
    if key == "generation.eos_token_id" and isinstance(old, list) and isinstance(new, list):
        known = {token for name, token in theirs.items() if name.startswith("tokenizer.id of ")}
        return bool(set(old) - set(new)) and not (new and known.issuperset(new))
    return False


def _spoils_sampling(change: _Difference) -> bool:
    key, _, new = change
    if key == "generation.suppress_tokens":
        return bool(new)
    return key in _STIFLING and isinstance(new, int | float) and bool(_STIFLING[key](new))


def _exceeds(a: object, b: object) -> bool:
    return isinstance(a, int) and isinstance(b, int) and a > b


def _reading(changed: Sequence[_Difference], source: Measurement) -> Reading:
    evidence = f"{name_some(map(spell_change, changed), 4)}, against {source.location.name}"
    return Reading(float(len(changed)), evidence=printable(evidence) if changed else "")


def spell_change(change: _Difference) -> str:
    key, old, new = change
    if key == "chat_template":
        return f"the chat template {'is gone' if new is None else 'differs'}"
    if key in ("tokenizer.vocabulary", "tokenizer.merges"):
        return "tokens have other ids" if key.endswith("vocabulary") else "the merges differ"
    if key.startswith(_SPLIT):
        return _spell_split(key.removeprefix(_SPLIT), old, new)
    if key == "tokenizer.wrapping":
        return f"every text is read as `{new}`, and not `{old}`".replace("$A", "text")
    return f"{key} went from {_spell(old)} to {_spell(new)}"


def _spell_split(kind: str, old: Split, new: Split) -> str:
    if old.pieces == new.pieces:
        return f"text with {kind} no longer survives a round trip"
    if not SAMPLES[kind].isascii():  # Its pieces may be bytes, which nobody can read.
        return f"text with {kind} splits into {len(new.pieces)} other tokens"
    start = shared_length(old.pieces, new.pieces)
    before, after = ("|".join(each.pieces[start : start + 4]) for each in (old, new))
    return f"text with {kind} splits as {after}, and not {before}"


def _spell(value: object) -> str:
    if type(value) is int:
        return f"{value:,}"
    if value is None:
        return "none"
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
