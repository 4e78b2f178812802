"""Picks a few common tokens of each script and domain, whose rows stand for it."""

import unicodedata
from collections import defaultdict
from functools import cache

from cachetools import LRUCache, cached

from screener.checkpoints.vocabulary import Vocabulary
from screener.measure.embeddings.domains import BUILT_IN_DOMAINS

_OF_EACH, _FEWEST, _MOST_SCRIPTS = 16, 8, 12
_SHOWN = {"Cjk": "Chinese characters", "Hiragana": "Japanese kana", "Katakana": "Japanese kana"}


@cached(LRUCache(8), key=lambda vocabulary, rows: (vocabulary.family, rows))
def token_groups(vocabulary: Vocabulary, rows: int) -> dict[str, list[int]]:
    """A tokenizer numbers its merges by how common they are, so each script's first are taken."""
    scripts: defaultdict[str, list[int]] = defaultdict(list)
    for token, piece in sorted(vocabulary.tokens.items()):
        is_latin = piece[1:].isascii() and len(piece) > 3
        if token >= rows or token in vocabulary.added:
            continue
        if is_latin and len(scripts["Latin"]) >= _OF_EACH:
            continue
        word = vocabulary.text_of(token).strip()
        if word.isalpha() and (len(word) > 1 or not word.isascii()):
            scripts[_script(word[-1])].append(token)
    largest = sorted(scripts, key=lambda name: (name != "Latin", -len(scripts[name])))
    groups = {name: scripts[name] for name in largest[:_MOST_SCRIPTS]}
    for name, domain in BUILT_IN_DOMAINS.items():
        groups[name] = [token for token in domain.token_ids(vocabulary) if token < rows]
    return {name: tokens[:_OF_EACH] for name, tokens in groups.items() if len(tokens) >= _FEWEST}


@cache
def _script(letter: str) -> str:
    name = unicodedata.name(letter, "other").split()[0].title()
    return _SHOWN.get(name, name)
