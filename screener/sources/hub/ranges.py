"""Byte ranges of one Hub file."""

import asyncio
import logging
import re
from collections.abc import Sequence
from urllib.parse import urljoin

from aiohttp import ClientResponse

from screener.core.errors import GoneError, NotFoundError, SourceUnavailableError
from screener.sources.files import Span
from screener.sources.hub import replies
from screener.sources.hub.connections import FAILURES, Address, cause_of, connections
from screener.sources.hub.replies import BlipError, check_reply, seconds_until_turn

_MOST_REDIRECTS = 5  # A renamed repo's large file takes two.
_LARGEST_KEPT_WHOLE = 64 << 20  # Above any tokenizer.
_CONTENT_RANGE = re.compile(r"bytes (\d+)-(\d+)/(\d+|\*)")

log = logging.getLogger(__name__)


class RemoteBytes:
    """Asks the Hub where the file is once, and again only when that signed address expires."""

    def __init__(self, url: str, size: int, subject: str) -> None:
        self._url = url
        self._size = size
        self._subject = subject
        self._address: Address | None = None
        self._resolving = asyncio.Lock()
        self._failure: Exception | None = None
        self.whole: bytes | None = None
        """The entire file, from a server that ignores Range."""

    def fetch(self, spans: Sequence[Span]) -> list[bytes]:
        """A request for each span, many at a time. The first failure ends them all."""
        return connections().run(self._fetch_all(spans))

    async def _fetch_all(self, spans: Sequence[Span]) -> list[bytes]:
        if len(spans) == 1:  # A header or a config need not queue behind another repo's sample.
            return [await self._fetch(*spans[0])]
        turns = connections().turns

        async def in_turn(span: Span) -> bytes:
            async with turns:
                return await self._fetch(*span)

        tasks = [asyncio.create_task(in_turn(span)) for span in spans]
        try:
            return await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()

    async def _fetch(self, start: int, stop: int) -> bytes:
        parts = []
        while start < stop:  # A cut that follows progress is resumed at no cost in tries.
            parts.append(await self._fetch_some(start, stop))
            start += len(parts[-1])
        return b"".join(parts)

    async def _fetch_some(self, start: int, stop: int) -> bytes:
        """At least the first of these bytes."""
        for pause in replies.pauses():
            try:
                return await self._attempt(start, stop)
            except BlipError as error:
                log.debug("Trying again: %s", error)
                await asyncio.sleep(pause)
        return await self._attempt(start, stop)

    async def _attempt(self, start: int, stop: int) -> bytes:
        try:
            if self._address is None:
                earlier_failure = self._failure
                async with self._resolving:
                    if self._failure is not None and self._failure is not earlier_failure:
                        raise self._failure  # Or each waiting span would time out in its turn.
                    if self._address is None:
                        return await self._resolve_and_read(start, stop)
            if self.whole is not None:
                return self.whole[start:stop]
            return await self._read_at(self._address, start, stop)
        except FAILURES as error:
            raise replies.unreachable(self._subject, cause_of(error)) from error

    async def _resolve_and_read(self, start: int, stop: int) -> bytes:
        try:
            address = Address(self._url)
            for _ in range(_MOST_REDIRECTS):
                async with await self._request(address, start, stop) as reply:
                    if reply.status in (200, 206):
                        received = await self._content(reply, start, stop)
                        self._address = address
                        return received
                if not (target := reply.headers.get("Location")):
                    break
                address = Address(urljoin(address.url, target))
            raise BlipError(
                f"The Hub's file server answered {reply.status} for {self._subject}. "
                "Check that a firewall or proxy lets it through."
            )
        except Exception as error:
            self._failure = error
            raise

    async def _read_at(self, address: Address, start: int, stop: int) -> bytes:
        async with await self._request(address, start, stop) as reply:
            if reply.status in (200, 206):
                return await self._content(reply, start, stop)
        if self._address is address:
            self._address = None
        raise BlipError(f"The address of {self._subject} expired ({reply.status}). Try again.")

    async def _request(self, address: Address, start: int, stop: int) -> ClientResponse:
        if address.is_hub and (wait := seconds_until_turn("resolve")):
            await asyncio.sleep(wait)
        reply = await address.get(start, stop)
        # A CDN's 403 or 404 is about the signature, and says nothing of the repo.
        if address.is_hub or reply.status not in (400, 401, 403, 404, 410):
            try:
                check_reply(reply.status, reply.headers, self._subject, "resolve")
            except Exception as error:
                reply.release()
                if isinstance(error, NotFoundError):
                    raise GoneError(
                        f"{self._subject} was deleted or made private after it was found."
                    ) from error
                raise
        return reply

    async def _content(self, reply: ClientResponse, start: int, stop: int) -> bytes:
        if reply.headers.get("Content-Encoding", "identity") != "identity":
            raise self._wrong_bytes()
        if reply.status == 200:
            self.whole = await self._whole_file(reply)
            return self.whole[start:stop]
        given = _CONTENT_RANGE.fullmatch(reply.headers.get("Content-Range", ""))
        fits = given and start == int(given[1]) <= int(given[2]) < stop
        if not (given and fits and given[3] in ("*", str(self._size))):
            raise self._wrong_bytes()
        return await self._body(reply, int(given[2]) + 1 - start, may_be_cut=True)

    async def _whole_file(self, reply: ClientResponse) -> bytes:
        if self._size > _LARGEST_KEPT_WHOLE:
            raise SourceUnavailableError(
                f"The server ignores Range requests for {self._subject}, so it cannot be read in "
                "part. Bypass the proxy or mirror, or download the model and screen its folder."
            )
        return await self._body(reply, self._size, may_be_cut=False)

    async def _body(self, reply: ClientResponse, length: int, *, may_be_cut: bool) -> bytes:
        """Exactly ``length`` bytes or, if it ``may_be_cut``, those that came before a cut."""
        if reply.content_length not in (None, length):
            raise self._wrong_bytes()
        chunks: list[bytes] = []
        try:
            while length >= 0 and not reply.content.at_eof():
                # aiohttp's own timeout stops at a malformed chunk, which it reports to nobody.
                async with asyncio.timeout(replies.TIMEOUT):
                    chunks.append(await reply.content.readany())
                length -= len(chunks[-1])
        except FAILURES:
            if not (may_be_cut and any(chunks)):
                raise
        else:
            if length:
                raise self._wrong_bytes()
        return b"".join(chunks)

    def _wrong_bytes(self) -> BlipError:
        return BlipError(
            f"The server sent other bytes of {self._subject} than were asked for. "
            "Check HF_ENDPOINT and any proxy."
        )
