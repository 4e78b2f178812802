"""The connections that fetch byte ranges, all served by one event loop in the background.

A sample is hundreds of small requests. With a thread for each, and Python's own header parser,
they cost more CPU than the sample's arithmetic.
"""

import asyncio
import os
import ssl
import string
import threading
from collections.abc import Coroutine
from functools import cached_property
from typing import Any, TypeVar
from urllib.parse import quote, urlsplit
from urllib.request import getproxies, proxy_bypass

import aiohttp
import certifi
from aiohttp.http import HttpProcessingError
from cachetools import cached
from yarl import URL

from screener.core.errors import SourceUnavailableError
from screener.sources.hub import replies
from screener.sources.hub.replies import headers_for, is_hub

T = TypeVar("T")

FAILURES = (aiohttp.ClientError, HttpProcessingError, TimeoutError, ValueError)
"""What a request or its body raises when the network, or an address, lets it down."""

_AT_ONCE = 96  # At 50 ms a request, the 256 spans of a sample take three round trips.
_LONGEST_HEADER = 1 << 16  # A signed address can pass aiohttp's default of 8 kB.


class Connections:
    def __init__(self) -> None:
        self.turns = asyncio.Semaphore(_AT_ONCE)
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._serve, name="hub", daemon=True).start()

    def run(self, work: Coroutine[Any, Any, T]) -> T:
        """From any thread. Ctrl-C cancels the work."""
        future = asyncio.run_coroutine_threadsafe(work, self._loop)
        try:
            return future.result()
        finally:
            future.cancel()

    @cached_property
    def session(self) -> aiohttp.ClientSession:
        """Only for use inside ``run``."""
        trust = ssl.create_default_context()
        trust.load_verify_locations(certifi.where())
        return aiohttp.ClientSession(
            # With no limit here, no time spent waiting for a turn counts as the server's silence.
            connector=aiohttp.TCPConnector(limit=0, ssl=trust),
            cookie_jar=aiohttp.DummyCookieJar(),
            auto_decompress=False,
            max_field_size=_LONGEST_HEADER,
        )

    def _serve(self) -> None:
        """Holds ``self`` to the very end. A session that is collected at exit prints a warning."""
        self._loop.run_forever()


# By process, since a fork does not inherit the loop's thread.
@cached({}, key=os.getpid, condition=threading.Condition())
def connections() -> Connections:
    return Connections()


class Address:
    """A URL, with what every request to it shares worked out once. Only for use inside ``run``."""

    def __init__(self, url: str) -> None:
        self.url = url
        self.is_hub = is_hub(url)
        # A signature covers the address as it is spelled, so its escapes must stay as they are.
        spelled = quote(url, safe=string.punctuation, errors="surrogateescape")
        self._verbatim = URL(spelled, encoded=True)
        self._headers = headers_for(url) | {"Accept-Encoding": "identity"}
        if self._verbatim.user:  # A mirror's login takes the token's place, as in the listings.
            self._headers.pop("Authorization", None)
        self._proxy = _proxy_for(url)
        self._session = connections().session
        silence = replies.TIMEOUT
        self._timeout = aiohttp.ClientTimeout(connect=silence, sock_read=silence)

    async def get(self, start: int, stop: int) -> aiohttp.ClientResponse:
        return await self._session.get(
            self._verbatim,
            headers=self._headers | {"Range": f"bytes={start}-{stop - 1}"},
            proxy=self._proxy,
            timeout=self._timeout,
            allow_redirects=False,
        )


def cause_of(failure: Exception) -> str:
    """aiohttp's own wording can hold cookies, signatures, passwords and raw bytes."""
    match failure:
        case TimeoutError():
            return "timed out"
        case aiohttp.ClientConnectorError():
            return f"{failure.host}: {failure.__cause__ or failure.strerror}"
        case aiohttp.ClientHttpProxyError():
            return f"the proxy answered {failure.status}"
        case aiohttp.ClientResponseError() | HttpProcessingError():
            return "the reply was not valid HTTP"
        case ValueError() | aiohttp.NonHttpUrlClientError():
            return "an address or a login is malformed"
    return "the connection was cut"


def _proxy_for(url: str) -> str | None:
    """aiohttp can look this up itself, but does so again for each request."""
    parts = urlsplit(url)
    proxies = {} if proxy_bypass(parts.netloc) else getproxies()
    if not (proxy := proxies.get(parts.scheme) or proxies.get("all")):
        return None
    scheme, _, place = proxy.rpartition("://")
    if scheme not in ("", "http", "https"):
        raise SourceUnavailableError(
            f"Hub files cannot be read through a {scheme} proxy. Name an HTTP one in HTTPS_PROXY."
        )
    return f"{scheme or 'http'}://{place}"
