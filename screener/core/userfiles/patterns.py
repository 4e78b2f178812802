"""Glob patterns, as people type them."""

import re

from screener.core.errors import UsageError

_CLASS = re.compile(r"\[[^\]\s'\"*]{1,20}\]")
# Sweeps name their folders lr=0.1,seed=2, so a comma before a key is part of a name.
_SEVERAL = re.compile(r",(?![\w.+]+=)|[;|]|\*\s+\S*\*")


def check_pattern(pattern: str) -> str:
    """Refuses several patterns typed as one, which would match nothing."""
    if _SEVERAL.search(_CLASS.sub("?", pattern)):
        raise UsageError(
            f"{pattern!r:.60} is read as one pattern. For several, repeat the option, or in YAML "
            'write a list: ["a*", "b*"]. To match the separator itself, put ? in its place.'
        )
    return pattern
