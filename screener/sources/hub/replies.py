"""What the Hub's refusals mean, and when to ask again."""

import os
import random
import re
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import Literal
from urllib.parse import urlsplit

from huggingface_hub import constants, get_token

from screener.core.errors import (
    AccessDeniedError,
    NotFoundError,
    SourceUnavailableError,
    UsageError,
)

Quota = Literal["api", "resolve"]
"""The Hub counts listings and file look-ups separately. Its CDN counts nothing."""

TIMEOUT = 20.0  # Seconds of silence on a connection: twice huggingface_hub's, for downloads.
PAUSES = (0.2, 1.0)  # Between tries. Anything longer is an outage, and the caller's to wait out.
_LONGEST_WAIT = 2.0  # For a rate limit; well within the daemon's 10 s to stop.
_WINDOW = 300.0  # The Hub's quota window.
_LONGEST_BAN = 3600.0  # So that one garbled header cannot silence a source for good.
_RATE_LIMIT = re.compile(r"\br=(\d+)\s*;\s*t=(\d+)")
_PASSING = frozenset({408, 500, 502, 503, 504})

_closed_until: dict[tuple[str, Quota], float] = {}


class BlipError(SourceUnavailableError):
    """A failure that is worth another try at once."""


def endpoint() -> str:
    """Read at each call, where huggingface_hub reads it once, at import."""
    address = (os.environ.get("HF_ENDPOINT", "").strip() or "https://huggingface.co").rstrip("/")
    if not address.startswith(("http://", "https://")):
        raise UsageError(f"HF_ENDPOINT is {address!r}. Give a URL that begins with https://.")
    return address


def headers_for(url: str) -> dict[str, str]:
    """The token goes to the Hub itself, never to a CDN or another host that it points to."""
    headers = {"User-Agent": "screener"}
    if is_hub(url) and not constants.HF_HUB_DISABLE_IMPLICIT_TOKEN and (token := get_token()):
        if not re.fullmatch(r"[!-~]+", token):
            raise AccessDeniedError("The Hub token holds a stray character. Set HF_TOKEN again.")
        headers["Authorization"] = f"Bearer {token}"
    return headers


def is_hub(url: str) -> bool:
    return urlsplit(url)[:2] == urlsplit(endpoint())[:2]


def pauses() -> Iterator[float]:
    """Seconds to wait after each BlipError. The one after the last pause is final."""
    return (pause * random.uniform(0.5, 1.0) for pause in PAUSES)


def unreachable(subject: str, cause: str) -> BlipError:
    return BlipError(
        f"Cannot reach {endpoint()} for {subject} ({cause}). "
        "Check the network, any proxy and HF_ENDPOINT."
    )


def seconds_until_turn(quota: Quota) -> float:
    """Refuses, without a request, while offline or while the quota is known to be spent."""
    if constants.HF_HUB_OFFLINE:
        raise SourceUnavailableError("The Hub is off limits. Unset HF_HUB_OFFLINE to use it.")
    wait = _closed_until.get((endpoint(), quota), 0.0) - time.monotonic()
    if wait > _LONGEST_WAIT:
        raise _rate_limited(wait)
    return max(wait, 0.0)


def check_reply(status: int, headers: Mapping[str, str], subject: str, quota: Quota) -> None:
    """Raises for anything but success or a redirect. ``headers`` must ignore case."""
    if headers.get("X-Error-Code") == "EgressLimitReached":  # Whatever the status, 429 included.
        raise SourceUnavailableError(
            f"The Hub's download allowance ran out at {subject}. Wait, or raise it.", _LONGEST_BAN
        )
    limit = _RATE_LIMIT.search(headers.get("RateLimit", ""))
    spent = limit is not None and int(limit[1]) == 0
    if spent or status == 429:
        # The reset is given in whole seconds, rounded down.
        wait = min(float(limit[2]) + 1 if limit and spent else _retry_after(headers), _LONGEST_BAN)
        _closed_until[endpoint(), quota] = time.monotonic() + wait
        if status == 429:
            raise _rate_limited(wait)
    if status >= 400:
        raise _refusal(status, headers, subject)


def _retry_after(headers: Mapping[str, str]) -> float:
    given = headers.get("Retry-After", "")
    if given.isdecimal():
        return float(given)
    with suppress(ValueError):
        return max(parsedate_to_datetime(given).timestamp() - time.time(), 0.0)
    return _WINDOW / 5


def _rate_limited(wait: float) -> SourceUnavailableError:
    kind = BlipError if wait <= _LONGEST_WAIT else SourceUnavailableError
    return kind(
        f"The Hub's rate limit is reached for another {wait:.0f} s. "
        "Wait, or set HF_TOKEN to an account with a higher limit.",
        retry_after=wait,
    )


def _refusal(status: int, headers: Mapping[str, str], subject: str) -> Exception:
    code, message = headers.get("X-Error-Code", ""), headers.get("X-Error-Message", "")[:200]
    if code == "GatedRepo":
        return AccessDeniedError(
            f"{subject} is gated. Accept its terms on the Hub, and set HF_TOKEN to that account's."
        )
    if code == "RevisionNotFound":
        return NotFoundError(f"{subject}: no such branch, tag or commit. Check the revision.")
    if code == "EntryNotFound":
        return NotFoundError(f"{subject}: no such file on the Hub. Check the name.")
    if "Invalid credentials" in message:
        return AccessDeniedError("The Hub rejected the token. Set HF_TOKEN to a valid one.")
    if "is disabled" in message:
        return AccessDeniedError(f"{subject} has been disabled on the Hub. Ask its owner.")
    if code == "RepoNotFound" or status in (401, 404):
        return NotFoundError(
            f"The Hub has no repo {subject}, or it is private. Check the name, or set HF_TOKEN."
        )
    if status == 407:
        return SourceUnavailableError("The proxy wants a login. Put one in its URL in HTTPS_PROXY.")
    answer = f"{status} {message}".strip()
    if status == 403:
        return AccessDeniedError(f"The Hub refused {subject} ({answer}). Check HF_TOKEN's scope.")
    kind = BlipError if status in _PASSING else SourceUnavailableError
    return kind(f"The Hub answered {answer} for {subject}. Try again later.")
