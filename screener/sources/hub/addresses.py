"""Where a request goes: the Hub's address, and the token and proxy that belong with a URL."""

import os
import re
import string
from urllib.parse import quote, urlsplit
from urllib.request import getproxies, proxy_bypass

from huggingface_hub import constants, get_token
from yarl import URL

from screener.core.errors import AccessDeniedError, SourceUnavailableError, UsageError


def endpoint() -> str:
    """Read at each call, where huggingface_hub reads it once, at import."""
    address = (os.environ.get("HF_ENDPOINT", "").strip() or "https://huggingface.co").rstrip("/")
    if not address.startswith(("http://", "https://")):
        raise UsageError(f"HF_ENDPOINT is {address!r}. Give a URL that begins with https://.")
    return address


def file_url(repo: str, commit: str, path: str) -> str:
    return f"{endpoint()}/{quote(repo)}/resolve/{commit}/{quote(path)}"


class Address:
    """A URL, with what every request to it shares worked out once."""

    def __init__(self, url: str) -> None:
        # A signature covers the address as it is spelled, so its escapes must stay as they are.
        self.url = URL(quote(url, safe=string.punctuation, errors="surrogateescape"), encoded=True)
        parts = urlsplit(url)
        self.host, self.path = _host(url), parts.path
        self.is_hub = self.host == _host(endpoint())
        self.quota = "files" if re.search("/resolve(-cache)?/", self.path) else "listings"
        """The Hub counts the two separately."""
        self.proxy = _proxy_for(parts.scheme, parts.netloc)
        self.headers = {"User-Agent": "screener"}
        # The token never goes to a CDN or another host. A mirror's own login takes its place.
        if self.is_hub and not self.url.user and (token := _token()):
            self.headers["Authorization"] = f"Bearer {token}"


def _host(url: str) -> str:
    parts = urlsplit(url)
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}"


def _token() -> str | None:
    token = None if constants.HF_HUB_DISABLE_IMPLICIT_TOKEN else get_token()
    if token and not re.fullmatch(r"[!-~]+", token):
        raise AccessDeniedError("The Hub token holds a stray character. Set HF_TOKEN again.")
    return token


def _proxy_for(scheme: str, host: str) -> str | None:
    """aiohttp can look this up itself, but does so again for each request."""
    proxies = {} if proxy_bypass(host) else getproxies()
    if not (proxy := proxies.get(scheme) or proxies.get("all")):
        return None
    kind, _, place = proxy.rpartition("://")
    if kind not in ("", "http", "https"):
        raise SourceUnavailableError(
            f"The Hub cannot be read through a {kind} proxy. Name an HTTP one in HTTPS_PROXY."
        )
    return f"{kind or 'http'}://{place}"
