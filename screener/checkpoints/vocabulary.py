"""Records which token each embedding row stands for, and which tokens the model depends on."""

import hashlib
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from enum import StrEnum
from typing import Any

from screener.core.errors import CorruptError

MAX_TOKENS = 2_000_000  # XLM-V, the largest vocabulary we know of, has 0.9 million.
_MAX_CHARACTERS = 10 * MAX_TOKENS

# Byte-level BPE keeps printable Latin-1 bytes, and moves the others to U+0100 and up.
_UNPRINTABLE = (*range(33), *range(127, 161), 173)
_BYTE_LETTERS = {byte: 256 + place for place, byte in enumerate(_UNPRINTABLE)}
_LETTER_BYTES = {letter: byte for byte, letter in _BYTE_LETTERS.items()}
_MARKUP = re.compile(r"\0[<\[][^\0]*[>\]](?![^\0])")
_MAX_SEARCH = 2_500_000_000  # This limits characters times tokens, and usually allows 250,000.
_JINJA_COMMENT = re.compile(r"\{#.{0,2000}?#\}", re.DOTALL)
# Image or audio features replace a placeholder token's row, so it is never trained.
_MEDIA = re.compile(r"image|img|vision|video|audio", re.IGNORECASE)


class Spelling(StrEnum):
    """How pieces mark word boundaries. Each value is the mark that most often starts a piece."""

    PLAIN = " "
    BYTE_LEVEL = "Ġ"
    SENTENCEPIECE = "▁"
    WORDPIECE = "##"


class Role(StrEnum):
    END = "end token"
    CHAT = "chat template"
    START = "start token"
    PADDING = "padding"


@dataclass(frozen=True)
class Vocabulary:
    tokens: Mapping[int, str]
    """Maps each id, including added ones, to the piece as its file spells it. Ids may have gaps."""
    ids: Mapping[str, int]
    family: str
    """A hash of the ordinary tokens, so that adding tokens does not change it."""
    added: frozenset[int] = frozenset()
    """Special and user-added tokens."""
    in_use: Mapping[int, str] = field(default_factory=dict)
    """The role of each token that the chat template, padding, or the start or end of text uses."""
    spelling: Spelling = Spelling.PLAIN
    chat_template: str = ""
    named: Mapping[str, str] = field(default_factory=dict)
    """The pieces that a chat template may call by name, such as ``bos_token``."""
    stops: frozenset[int] = frozenset()
    """The tokens that end generation, if the weights file decides that instead of a config."""
    settings: Mapping[str, Any] = field(default_factory=dict)
    """The tokenizer's other settings that affect which ids a text gets."""

    def find(self, text: str) -> int | None:
        """Finds the token that decodes to exactly this text, such as ``"7"`` or ``" return"``.

        WordPiece does not record spaces, so there a word has one token with or without its space.
        """
        literal = self.ids.get(text)
        return literal if literal in self.added else self.ids.get(self._spell(text))

    def text_of(self, token: int) -> str:
        """What a token decodes to. Part of a character gives a replacement mark."""
        piece = self.tokens[token]
        if self.spelling is Spelling.BYTE_LEVEL:
            stored = piece.translate(_LETTER_BYTES).encode("latin-1", errors="replace")
            return stored.decode(errors="replace")
        return piece.replace(Spelling.SENTENCEPIECE, " ").removeprefix(Spelling.WORDPIECE)

    def _spell(self, text: str) -> str:
        match self.spelling:
            case Spelling.BYTE_LEVEL:
                return spell_bytes(text.encode(errors="replace"))
            case Spelling.SENTENCEPIECE:
                return text.replace(" ", Spelling.SENTENCEPIECE)
            case Spelling.WORDPIECE:
                return text.removeprefix(" ")
            case Spelling.PLAIN:
                return text


def spell_bytes(token: bytes) -> str:
    """Spells a token's bytes as byte-level BPE files do."""
    return token.decode("latin-1").translate(_BYTE_LETTERS)


def build_vocabulary(table: Mapping[int, str], added: Mapping[int, str]) -> Vocabulary:
    """Combines the tokenizer's own table with the tokens that were added on top of it.

    Raises ValueError if the table is empty or an id is out of range.
    """
    tokens = {**table, **added}
    if not table:
        raise ValueError("it lists no tokens")
    if min(tokens) < 0 or max(tokens) >= MAX_TOKENS:
        raise ValueError(f"it has token ids outside 0 to {MAX_TOKENS:,}")
    if sum(map(len, tokens.values())) > _MAX_CHARACTERS:
        raise ValueError(f"its tokens have over {_MAX_CHARACTERS:,} characters in all")
    listing = _list_ordinary(table)
    spelling = max(Spelling, key=lambda mark: listing.count(f"\0{mark}"))
    # GGUF writes runs of SentencePiece's space mark as real spaces.
    listing = listing.replace(" ", Spelling.SENTENCEPIECE)
    family = hashlib.sha256(listing.encode(errors="replace")).hexdigest()[:16]
    ids = dict(zip(tokens.values(), tokens, strict=True))
    return Vocabulary(tokens, ids, family, frozenset(added), spelling=spelling)


def _list_ordinary(table: Mapping[int, str]) -> str:
    """Joins the pieces in order of id, with blanks for those that look like ``<s>`` or ``[PAD]``.

    Formats disagree on which tokens they list and mark as special, and fine-tunes rename reserved
    ones. Only a piece's appearance identifies special tokens in the same way for all of them.
    """
    places = [""] * (max(table) + 1)
    for token, piece in table.items():
        places[token] = piece
    return _MARKUP.sub("\0", "\0" + "\0".join(places)).rstrip("\0")


def with_roles(
    vocabulary: Vocabulary, declared: Mapping[Role, Iterable[object]], chat_template: str
) -> Vocabulary:
    """``declared`` holds unchecked ids from a file. A token with several roles gets the first."""
    ids = {**declared, Role.CHAT: _template_tokens(vocabulary, chat_template)}
    in_use: dict[int, str] = {}
    for role in Role:
        for token in ids.get(role, ()):
            if type(token) is int and token in vocabulary.tokens:
                in_use.setdefault(token, role)
    return replace(vocabulary, in_use=in_use, chat_template=chat_template)


def _template_tokens(vocabulary: Vocabulary, template: str) -> list[int]:
    """Finds the added tokens that appear in the template's source, without rendering it."""
    if len(template) * max(len(vocabulary.added), 10_000) > _MAX_SEARCH:
        raise CorruptError(
            f"The chat template has {len(template):,} characters, too many to search for "
            f"{len(vocabulary.added):,} added tokens. Restore the tokenizer's files."
        )
    template = _JINJA_COMMENT.sub("", template)
    pieces = ((token, vocabulary.tokens[token].strip()) for token in sorted(vocabulary.added))
    # Added words and runs of spaces would match the template's own code.
    return [
        token
        for token, piece in pieces
        if piece and not piece.isalnum() and piece in template and not _MEDIA.search(piece)
    ]
