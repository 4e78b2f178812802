"""Makes outside text safe to log, store and show, and words parts of messages."""

import os
import re
import unicodedata
from collections.abc import Iterable, Sequence
from difflib import get_close_matches
from pathlib import Path

from screener.core.settings import PathArgument, expand_home

_SECRET_VARIABLES = (
    "HF_TOKEN",
    "SLACK_BOT_TOKEN",
    "SLACK_WEBHOOK_URL",
    "SCREENER_WEBHOOK_URL",
    "SCREENER_HUB_WEBHOOK_SECRET",
    "WANDB_API_KEY",
    "MLFLOW_TRACKING_TOKEN",
    "MLFLOW_TRACKING_PASSWORD",
    "DATABRICKS_TOKEN",
    "AWS_SECRET_ACCESS_KEY",
    "AWS_SESSION_TOKEN",
    "AZURE_STORAGE_ACCOUNT_KEY",
    "AZURE_STORAGE_KEY",
    "AZURE_STORAGE_SAS_TOKEN",
    "AZURE_CLIENT_SECRET",
)
_SHORTEST_SECRET = 8  # Masking anything shorter would garble ordinary words.
_SECRET_SHAPES = re.compile(
    r"\bhf_[A-Za-z0-9]{30,}|\bxox[a-z]-[\w-]+|https://hooks\.slack\.com/[^\s'\"]+"
)
_URL_QUERY = re.compile(r"(https?://[^\s?'\"]+)\?[^\s'\"]+")
_URL_LOGIN = re.compile(r"(https?://)[^\s/@]+@")
_JOINERS = "\u200c\u200d"  # Part of ordinary spelling in Persian, Indic scripts and emoji.
_UNDECODED = re.compile("[\ud800-\udfff]")


def redact(text: str) -> str:
    """Mask tokens, webhook URLs and the signatures of signed URLs."""
    for variable in _SECRET_VARIABLES:
        secret = os.environ.get(variable, "").strip()
        if len(secret) >= _SHORTEST_SECRET:
            text = text.replace(secret, "[secret]")
    text = _SECRET_SHAPES.sub("[secret]", text)
    return _URL_LOGIN.sub(r"\1", _URL_QUERY.sub(r"\1", text))


def printable(text: str) -> str:
    """Spell out control characters, so that a name cannot drive a terminal or forge a line."""
    if text.isprintable():
        return text
    return "".join(c if _is_harmless(c) else ascii(c)[1:-1] for c in text)


def _is_harmless(char: str) -> bool:
    return char.isprintable() or char in _JOINERS or unicodedata.category(char) == "Zs"


def is_utf8(path: str) -> bool:
    """False for a name whose bytes Python could not decode, and so cannot store or send."""
    return not _UNDECODED.search(path)


def name_some(names: Iterable[object], limit: int = 5) -> str:
    """List the first few names and count the rest: ``a, b and 3 more``."""
    spelled = [str(name) for name in names]
    shown = ", ".join(spelled[:limit])
    return shown if len(spelled) <= limit else f"{shown} and {len(spelled) - limit:,} more"


def listed(names: Sequence[str]) -> str:
    """All of the names, as in ``a, b and c``."""
    return " and ".join(filter(None, (", ".join(names[:-1]), *names[-1:])))


def did_you_mean(typed: str, known: Iterable[str]) -> str:
    """Suggest the nearest known word, in a sentence for an error. It is empty if none is near."""
    nearest = get_close_matches(typed, list(known), n=1)
    return f" Did you mean {nearest[0]!r}?" if nearest else ""


def sql_literal(text: str) -> str:
    """Quote text as an SQL literal, for the few statements that take no parameters."""
    return "'" + text.replace("'", "''") + "'"


def nearest_path(typed: PathArgument, *, suffix: str = "") -> str:
    """Suggest a path, in a sentence for an error. It is empty if there is nothing to suggest.

    With ``suffix``, only such a file is suggested.
    """
    meant, corrected = Path(), False
    for part in Path(typed).parts:
        if not os.path.lexists(expand_home(meant / part)):
            if (near := _nearest_in(expand_home(meant), part)) is None:
                break
            part, corrected = near, True
        meant /= part
    return f" Did you mean {str(meant)!r}?" if corrected and meant.name.endswith(suffix) else ""


def _nearest_in(folder: Path, name: str) -> str | None:
    try:
        names = {each.name.casefold(): each.name for each in folder.iterdir()}
    except (OSError, ValueError):
        return None
    return next((names[near] for near in get_close_matches(name.casefold(), names, n=1)), None)
