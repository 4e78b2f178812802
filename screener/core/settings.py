"""How to screen: the one set of options behind the commands, the config file and the API."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Literal, TypedDict

from screener.core.resources import Resources

PathArgument = str | os.PathLike[str]


class Settings(TypedDict, total=False):
    """Each key means the same as the command-line option or config key of that name."""

    base: PathArgument | Literal[False] | None
    domain: str | None
    depth: str | None
    policy: PathArgument | Sequence[PathArgument]
    params: Mapping[str, float]
    reference_text: Mapping[str, PathArgument]
    domain_tokens: Mapping[str, PathArgument]
    input_tensor: str | None
    output_tensor: str | None
    probe_tokens: int | None
    headroom: bool
    device: str
    threads: int | None
    memory: str | None
    resources: Resources
    """The config's section of that name. The three keys before it override it."""
    db: PathArgument | None


MACHINE_KEYS = ("device", "threads", "memory", "resources", "db")
"""They say where to screen, and so are no part of whose verdict it is."""


def database_file(db: PathArgument | None) -> Path | None:
    """The store's path, or None if the store is in memory."""
    return None if db is None or os.fspath(db) == ":memory:" else expand_home(db)


def expand_home(path: PathArgument) -> Path:
    return Path(os.path.expanduser(path))  # noqa: PTH111 (pathlib's raises on ~typo)


def as_list(values: PathArgument | Sequence[PathArgument] | None) -> list[str]:
    """Wrap a single name in a list, so that it is not taken for a sequence of letters."""
    if isinstance(values, str | os.PathLike):
        return [os.fspath(values)]
    return [os.fspath(value) for value in values or ()]
