"""Which tokens a model is certain to meet or to need."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import replace

from screener.checkpoints.vocabulary import MAX_TOKENS, Role, Vocabulary
from screener.core.errors import CorruptError

_MAX_SEARCH = 2_500_000_000  # Characters times tokens: 250,000 characters for most tokenizers.
_JINJA_COMMENT = re.compile(r"\{#.{0,2000}?#\}", re.DOTALL)
# A placeholder's row is replaced by image or audio features, so it rightly never trains.
_MEDIA = re.compile(r"image|img|vision|video|audio", re.IGNORECASE)


def with_roles(
    vocabulary: Vocabulary, declared: Mapping[Role, Iterable[object]], chat_template: str
) -> Vocabulary:
    """``declared`` holds ids as a file gave them. A token with several roles gets the first."""
    ids = {**declared, Role.CHAT: _template_tokens(vocabulary, chat_template)}
    in_use: dict[int, str] = {}
    for role in Role:
        for token in ids.get(role, ()):
            if type(token) is int and 0 <= token < MAX_TOKENS and token in vocabulary.tokens:
                in_use.setdefault(token, role)
    return replace(vocabulary, in_use=in_use, chat_template=chat_template)


def _template_tokens(vocabulary: Vocabulary, template: str) -> list[int]:
    """The added tokens that the template spells out. It is searched, never rendered."""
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
