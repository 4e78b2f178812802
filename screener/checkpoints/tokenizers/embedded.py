"""Reads the vocabulary that a GGUF file carries in its metadata."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from screener.checkpoints.tokenizers.rebuilding import adds_start
from screener.checkpoints.vocabulary import (
    MAX_TOKENS,
    Role,
    Vocabulary,
    build_vocabulary,
    with_roles,
)

_NORMAL, _UNUSED, _BYTE = 1, 5, 6  # These are values of gguf.TokenType.
_ROLE_KEYS = {Role.END: ("eos", "eot"), Role.START: ("bos",), Role.PADDING: ("padding",)}
_NAMES = {"bos_token": "bos", "eos_token": "eos", "pad_token": "padding", "unk_token": "unknown"}
# llama.cpp takes these for special tokens, and stops at them, whatever the metadata says.
_KNOWN_STOPS = frozenset({
    *("<|eot_id|>", "<|eom_id|>", "<|im_end|>", "<|end|>", "<|return|>", "<|call|>", "</s>"),
    *("<end_of_turn>", "<turn|>", "<eos>", "<|endoftext|>", "<|end_of_text|>", "<EOT>", "[EOT]"),
    *("[EOS]", "[e~[", "<end_of_utterance>", "<\uff5cend▁of▁sentence\uff5c>"),
})  # fmt: skip
_TEMPLATE = "tokenizer.chat_template"


def gguf_vocabulary(metadata: Mapping[str, Any]) -> Vocabulary | None:
    """Reads the ``tokenizer.*`` keys. Returns None if they hold no usable tokens."""
    pieces = metadata.get("tokenizer.ggml.tokens")
    if not isinstance(pieces, list) or not all(isinstance(piece, str) for piece in pieces):
        return None
    kinds = metadata.get("tokenizer.ggml.token_type")
    if not isinstance(kinds, list) or len(kinds) != len(pieces):
        kinds = [_NORMAL] * len(pieces)
    ordinary = [token for token, kind in enumerate(kinds) if kind in (_NORMAL, _BYTE)]
    if not ordinary or len(pieces) > MAX_TOKENS:
        return None
    # Converters append the added tokens, then fill the padding rows with unused ones.
    table = dict(enumerate(pieces[: ordinary[-1] + 1]))
    added = {
        token: piece
        for token, (piece, kind) in enumerate(zip(pieces, kinds, strict=True))
        if kind not in (_NORMAL, _BYTE, _UNUSED) or piece in _KNOWN_STOPS
    }
    declared = {
        role: [metadata.get(f"tokenizer.ggml.{key}_token_id") for key in keys]
        for role, keys in _ROLE_KEYS.items()
    }
    named_templates = (value for key, value in metadata.items() if key.startswith(f"{_TEMPLATE}."))
    template = str(metadata.get(_TEMPLATE) or next(named_templates, ""))
    try:
        vocabulary = with_roles(build_vocabulary(table, added), declared, template)
    except ValueError:
        return None

    def piece(key: str) -> str:
        token = metadata.get(f"tokenizer.ggml.{key}_token_id")
        return vocabulary.tokens.get(token, "") if type(token) is int else ""

    stops = {*map(piece, ("eos", "eot", "eom")), *_KNOWN_STOPS} & vocabulary.ids.keys() - {""}
    if {"<|return|>", "<|call|>"} <= stops:  # In gpt-oss, more of the answer follows this one.
        stops.discard("<|end|>")
    start = piece("bos") if adds_start(metadata) else ""
    end = piece("eos") if metadata.get("tokenizer.ggml.add_eos_token") else ""
    return replace(
        vocabulary,
        named={name: piece(key) for name, key in _NAMES.items() if piece(key)},
        stops=frozenset(vocabulary.ids[each] for each in stops),
        settings={"wrapping": f"{start} $A {end}".strip()},
    )
