"""Writes a tokenizer.json that splits text as llama.cpp does with a GGUF file's metadata."""

from collections.abc import Mapping
from typing import Any

import msgspec

from screener.checkpoints.vocabulary import Spelling, Vocabulary
from screener.core.errors import UnsupportedError

_GPT_2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)"
_CONTRACTION, _LEAD = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)", r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_WORD = rf"{_CONTRACTION}|{_LEAD}\p{{L}}+"
_CASED_WORD = rf"{_LEAD}(?:{_UPPER}*{_LOWER}+|{_UPPER}+{_LOWER}*)"


def _words(word: str, digits: int, after_marks: str = r"\r\n") -> str:
    marks = rf" ?[^\s\p{{L}}\p{{N}}]+[{after_marks}]*"
    return rf"{word}|\p{{N}}{{1,{digits}}}|{marks}|\s*[\r\n]+|\s+(?!\S)|\s+"


_LLAMA_3 = "llama3 llama-v3 llama-bpe falcon3"
# Each value of tokenizer.ggml.pre stands for patterns that cut text, one after another.
_PATTERNS = {
    name: patterns
    for names, patterns in {
        "default": [r"[\p{P}\$\+<=>\^~\|]+", _GPT_2, r"\p{N}+", "[0-9][0-9][0-9]"],
        "gpt-2 phi-2 mpt olmo granite-docling": [_GPT_2],
        "smollm starcoder refact command-r exaone": [r"\p{N}", _GPT_2],
        f"{_LLAMA_3} dbrx smaug-bpe": [_words(_WORD, 3)],
        "qwen2 deepseek-r1-qwen stablelm2 megrez": [_words(_WORD, 1)],
        "gpt-4o llama4": [_words(f"{_CASED_WORD}{_CONTRACTION}?", 3, r"\r\n/")],
        "tekken pixtral": [_words(_CASED_WORD, 1, r"\r\n/")],
    }.items()
    for name in names.split()
}
# These take a whole word that is a token without merging, and start every text with a token.
_AS_TIKTOKEN = (*_LLAMA_3.split(), "tekken", "pixtral")
_USER_DEFINED = 4  # This is a value of gguf.TokenType.
_MARK = Spelling.SENTENCEPIECE.value
_LONGEST_MERGED = 256


def adds_start(metadata: Mapping[str, Any]) -> bool:
    """llama.cpp's default depends on the kind of tokenizer."""
    model, pre = (metadata.get(f"tokenizer.ggml.{key}") for key in ("model", "pre"))
    usual = model == "llama" or pre in _AS_TIKTOKEN
    return model == "gemma4" or bool(metadata.get("tokenizer.ggml.add_bos_token", usual))


def tokenizer_files(metadata: Mapping[str, Any], vocabulary: Vocabulary) -> dict[str, bytes]:
    """Raises UnsupportedError for a kind of tokenizer that is not known here."""
    stated = {key.removeprefix("tokenizer.ggml."): value for key, value in metadata.items()}
    kinds, model = stated.get("token_type"), stated.get("model")
    if model not in ("gpt2", "llama"):
        raise _unknown("model", model)
    try:
        document = (_byte_level if model == "gpt2" else _sentencepiece)(stated, vocabulary)
        document["added_tokens"] = [
            dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
            | {"id": token, "content": vocabulary.tokens[token]}
            | {"special": not kinds or kinds[token] != _USER_DEFINED}
            for token in sorted(vocabulary.added)
        ]
    except (LookupError, TypeError, AttributeError) as error:
        raise UnsupportedError("the GGUF's tokenizer lacks its merges or scores") from error
    document["post_processor"] = _wrapping(vocabulary)
    settings = {"tokenizer_class": "TokenizersBackend", **vocabulary.named}
    return {
        "tokenizer.json": msgspec.json.encode(document),
        "tokenizer_config.json": msgspec.json.encode(settings),
    }


def _byte_level(stated: Mapping[str, Any], vocabulary: Vocabulary) -> dict[str, Any]:
    if (name := str(stated.get("pre") or "default")) not in _PATTERNS:
        raise _unknown("pre", name)
    split = {"type": "Split", "behavior": "Isolated", "invert": False}
    cuts = [split | {"pattern": {"Regex": pattern}} for pattern in _PATTERNS[name]]
    options = dict.fromkeys(("add_prefix_space", "trim_offsets", "use_regex"), False)
    as_bytes = {"type": "ByteLevel", **options}
    merges = [merge.split(" ", 1) for merge in stated["merges"]]
    return {
        "model": _bpe(vocabulary, merges) | {"ignore_merges": name in _AS_TIKTOKEN},
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [*cuts, as_bytes]},
        "decoder": as_bytes,
    }


def _sentencepiece(stated: Mapping[str, Any], vocabulary: Vocabulary) -> dict[str, Any]:
    """SentencePiece joins the pair that gives the piece with the best score."""
    scores, ids = stated["scores"], vocabulary.ids
    merges = [
        [piece[:cut], piece[cut:]]
        for piece in sorted(ids, key=lambda piece: -scores[ids[piece]])
        for cut in range(1, min(len(piece), _LONGEST_MERGED))
        if piece[:cut] in ids and piece[cut:] in ids
    ]
    marking: list[Any] = [{"type": "Replace", "pattern": {"String": " "}, "content": _MARK}]
    unmarking: list[Any] = [{"type": "Replace", "pattern": {"String": _MARK}, "content": " "}]
    unmarking += [{"type": "ByteFallback"}, {"type": "Fuse"}]
    if stated.get("add_space_prefix", True):
        marking.append({"type": "Prepend", "prepend": _MARK})
        unmarking.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
    fallback = {"byte_fallback": True, "unk_token": vocabulary.named.get("unk_token")}
    return {
        "model": _bpe(vocabulary, merges) | fallback,
        "normalizer": {"type": "Sequence", "normalizers": marking},
        "decoder": {"type": "Sequence", "decoders": unmarking},
    }


def _bpe(vocabulary: Vocabulary, merges: list[list[str]]) -> dict[str, Any]:
    return {"type": "BPE", "vocab": vocabulary.ids, "merges": merges}


def _wrapping(vocabulary: Vocabulary) -> dict[str, Any]:
    pieces = vocabulary.settings["wrapping"].split(" ")
    parts = [
        {"Sequence": {"id": "A", "type_id": 0}}
        if piece == "$A"
        else {"SpecialToken": {"id": piece, "type_id": 0}}
        for piece in pieces
    ]
    specials = {
        piece: {"id": piece, "ids": [vocabulary.ids[piece]], "tokens": [piece]}
        for piece in pieces
        if piece in vocabulary.ids
    }
    return {
        "type": "TemplateProcessing",
        "single": parts,
        "pair": parts,
        "special_tokens": specials,
    }


def _unknown(key: str, value: object) -> UnsupportedError:
    return UnsupportedError(
        f"screener cannot split text as llama.cpp does when tokenizer.ggml.{key} is "
        f"{value!r:.40}; probe the model that this file was converted from"
    )
