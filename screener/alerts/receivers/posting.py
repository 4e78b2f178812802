"""One POST, with a deadline for the whole of it, and errors that cannot hold a credential."""

import asyncio
import json
import os
import re
from collections.abc import Mapping
from contextlib import closing
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit
from urllib.request import getproxies, proxy_bypass

from screener.alerts.receivers.receiver import DeliveryError
from screener.core.errors import UsageError

_LONGEST_RETRY_AFTER = 3600.0
_LONGEST_BODY = 1 << 20  # Slack echoes the message, which is a fiftieth of this.


@dataclass(frozen=True)
class Reply:
    status: int
    text: str
    retry_after: float | None

    @property
    def is_success(self) -> bool:
        return 200 <= self.status < 300

    @property
    def fields(self) -> dict[str, Any]:
        """Empty unless the body is a JSON object."""
        try:
            parsed = json.loads(self.text)
        except (ValueError, RecursionError):
            return {}
        return parsed if isinstance(parsed, dict) else {}


def post(
    url: str, *, to: str, deadline: float, headers: Mapping[str, str] | None = None, **body: Any
) -> Reply:
    """``body`` is aiohttp's ``json`` or ``data``. ``to`` names the other side in an error."""
    headers = {"User-Agent": "screener", **(headers or {})}
    try:
        # asyncio.run would wait, past the deadline, for a name lookup that hangs.
        with closing(asyncio.new_event_loop()) as loop:
            return loop.run_until_complete(_post(url, deadline, headers, body))
    except TimeoutError:
        reason = f"no whole answer within {deadline:g} s"
    except Exception as error:  # Its own text may quote the URL or a header.
        cause = getattr(error, "os_error", None)
        reason = getattr(cause, "strerror", None) or type(error).__name__
    raise DeliveryError(f"Cannot reach {to} ({reason}). Check the network and the address.")


async def _post(url: str, deadline: float, headers: dict[str, str], body: dict[str, Any]) -> Reply:
    import aiohttp  # Slow to import, and most commands send nothing.
    from yarl import URL

    parts = urlsplit(url)
    proxy = (
        None if proxy_bypass(parts.netloc.rpartition("@")[2]) else getproxies().get(parts.scheme)
    )
    if proxy and "://" not in proxy:
        proxy = f"http://{proxy}"
    verbatim = URL(url, encoded=True)  # A signature may cover the escapes as they are spelled.
    async with (
        asyncio.timeout(deadline),
        aiohttp.ClientSession(headers=headers) as session,
        # A redirect would be followed with a GET, dropping the message and reporting success.
        session.post(verbatim, proxy=proxy, allow_redirects=False, **body) as response,
    ):
        content = b""
        while chunk := await response.content.read(_LONGEST_BODY - len(content)):
            content += chunk
        asked = response.headers.get("Retry-After", "").strip()
        retry_after = min(float(asked), _LONGEST_RETRY_AFTER) if asked.isdecimal() else None
        return Reply(response.status, content.decode(errors="replace").strip(), retry_after)


def variable(name: str) -> str | None:
    return os.environ.get(name, "").strip() or None


def url_variable(name: str) -> str | None:
    url = variable(name)
    if url and not _is_url(url):
        raise UsageError(
            f"{name} is not a URL. Set it to the whole address, from https:// on, "
            "with no quotes or spaces."
        )
    return url


def _is_url(text: str) -> bool:
    try:
        parts = urlsplit(text)
        return bool(re.fullmatch(r"https?://[!#-~]+", text) and parts.hostname and parts.port != 0)
    except ValueError:
        return False
