"""Receives the bodies of requests, within a bound on the memory that they take together."""

import asyncio
from collections.abc import Awaitable, Callable

from aiohttp import web
from aiohttp.http import HttpProcessingError

from ps_trainer.serving.http.limits import MAX_BODY_BYTES, Rejection, check_size, overloaded

MAX_HELD_BYTES = 64 << 20  # the total size of the bodies that one scorer is receiving or answering
BODY_SECONDS = 30.0


class BodyReceiver:
    def __init__(self) -> None:
        self._held_bytes = 0
        # The pieces of each request's body. The one that has stalled longest is first.
        self._arriving: dict[int, list[bytes]] = {}

    async def receive(
        self, request: web.BaseRequest, answer: Callable[[bytes], Awaitable[web.Response]]
    ) -> web.Response:
        """Passes the body to `answer`. Its bytes count towards MAX_HELD_BYTES until that returns."""
        if request.headers.get("Content-Encoding", "identity") != "identity":
            raise Rejection(415, "the body must not be compressed")
        check_size(request.content_length or 0, MAX_BODY_BYTES, "bytes")
        is_here = request.content.is_eof()  # as most are, which saves them a timer
        body = request.content.read_nowait() if is_here else await self._read(request)
        self._held_bytes += len(body)
        try:
            check_size(len(body), MAX_BODY_BYTES, "bytes")
            self._make_room()
            if self._held_bytes > MAX_HELD_BYTES:
                raise overloaded()
            return await answer(body)
        finally:
            self._held_bytes -= len(body)

    async def _read(self, request: web.BaseRequest) -> bytes:
        key, size = id(request), 0
        self._arriving[key] = []
        try:
            async with asyncio.timeout(BODY_SECONDS):
                if request.headers.get("Expect", "").lower() == "100-continue":
                    await request.writer.write(b"HTTP/1.1 100 Continue\r\n\r\n")
                while piece := await request.content.readany():
                    check_size(size := size + len(piece), MAX_BODY_BYTES, "bytes")
                    self._append(key, piece)
        except TimeoutError:
            raise Rejection(408, f"the body did not arrive within {BODY_SECONDS:g} seconds") from None
        except (OSError, web.RequestPayloadError, HttpProcessingError):
            raise Rejection(499, "the body broke off") from None
        else:
            if key not in self._arriving:
                raise overloaded()
            return b"".join(self._arriving[key])
        finally:
            self._drop(key)

    def _append(self, key: int, piece: bytes) -> None:
        if key in self._arriving:
            self._arriving[key] = self._arriving.pop(key)
            self._arriving[key].append(piece)
            self._held_bytes += len(piece)
        self._make_room()
        if key not in self._arriving:
            raise overloaded()

    def _make_room(self) -> None:
        """Drops the bodies that have stalled longest. They fail if they go on."""
        while self._held_bytes > MAX_HELD_BYTES and self._arriving:
            self._drop(next(iter(self._arriving)))

    def _drop(self, key: int) -> None:
        self._held_bytes -= sum(map(len, self._arriving.pop(key, ())))
