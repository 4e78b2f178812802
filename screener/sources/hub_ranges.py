"""Byte ranges of one Hub file."""

import asyncio
import re
from collections.abc import Sequence
from urllib.parse import urljoin

from aiohttp import ClientResponse

from screener.errors import GoneError, NotFoundError, SourceUnavailableError
from screener.sources import hub_replies
from screener.sources.files import Span
from screener.sources.hub_connections import FAILURES, Address, connections
from screener.sources.hub_replies import BlipError, check_reply, seconds_until_turn

_MOST_REDIRECTS = 5  # A renamed repo's large file takes two.
_LARGEST_KEPT_WHOLE = 64 << 20  # Above any tokenizer.
_CONTENT_RANGE = re.compile(r"bytes (\d+)-(\d+)/(\d+|\*)")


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
        for pause in hub_replies.pauses():
            try:
                return await self._attempt(start, stop)
            except BlipError:
                await asyncio.sleep(pause)
        return await self._attempt(start, stop)

    async def _attempt(self, start: int, stop: int) -> bytes:
        """At least the first of these bytes."""
        try:
            reply = await self._open(start, stop)
            if reply is None:
                return (self.whole or b"")[start:stop]
            if received := await self._body(reply, most=stop - start):
                return received
        except FAILURES as error:
            raise hub_replies.unreachable(self._subject, error) from error
        raise BlipError(f"The Hub sent no bytes for {self._subject}. Try again later.")

    async def _open(self, start: int, stop: int) -> ClientResponse | None:
        """A reply whose body begins at ``start``; None once the whole file is at hand."""
        known = self._address
        if known is None:
            earlier_failure = self._failure
            async with self._resolving:
                if self._failure is not None and self._failure is not earlier_failure:
                    raise self._failure  # Or each waiting span would sit through its own timeout.
                if (known := self._address) is None:
                    return await self._resolve(start, stop)
        if self.whole is not None:
            return None
        reply = await self._request(known, start, stop)
        if reply.status in (200, 206):
            return await self._checked(reply, start, stop)
        reply.release()
        if self._address is known:
            self._address = None
        raise BlipError(f"The address of {self._subject} expired ({reply.status}). Try again.")

    async def _resolve(self, start: int, stop: int) -> ClientResponse | None:
        try:
            address = Address(self._url)
            for _ in range(_MOST_REDIRECTS):
                reply = await self._request(address, start, stop)
                if reply.status in (200, 206):
                    checked = await self._checked(reply, start, stop)
                    self._address = address
                    return checked
                reply.release()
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

    async def _checked(self, reply: ClientResponse, start: int, stop: int) -> ClientResponse | None:
        if reply.headers.get("Content-Encoding", "identity") != "identity":
            raise self._wrong_bytes(reply)
        if reply.status == 200:
            await self._keep_whole(reply)
            return None
        given = _CONTENT_RANGE.fullmatch(reply.headers.get("Content-Range", ""))
        fits = given and int(given[1]) == start and int(given[2]) < stop
        if not (given and fits and given[3] in ("*", str(self._size))):
            raise self._wrong_bytes(reply)
        if reply.content_length not in (None, int(given[2]) + 1 - start):
            raise self._wrong_bytes(reply)
        return reply

    async def _keep_whole(self, reply: ClientResponse) -> None:
        if self._size > _LARGEST_KEPT_WHOLE:
            reply.release()
            raise SourceUnavailableError(
                f"The server ignores Range requests for {self._subject}, so it cannot be read in "
                "part. Bypass the proxy or mirror, or download the model and screen its folder."
            )
        whole = await self._body(reply, most=self._size)
        if len(whole) != self._size:
            raise self._wrong_bytes(reply)
        self.whole = whole

    async def _body(self, reply: ClientResponse, most: int) -> bytes:
        """As much as arrives before any cut."""
        chunks: list[bytes] = []
        try:
            while chunk := await reply.content.readany():
                chunks.append(chunk)
                if (most := most - len(chunk)) < 0:
                    raise self._wrong_bytes(reply)
        except FAILURES:
            if not chunks:
                raise
        finally:
            reply.release()
        return b"".join(chunks)

    def _wrong_bytes(self, reply: ClientResponse) -> BlipError:
        reply.release()
        return BlipError(
            f"The server sent other bytes of {self._subject} than were asked for. "
            "Check HF_ENDPOINT and any proxy."
        )
