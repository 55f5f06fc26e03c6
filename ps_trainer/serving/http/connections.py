"""Accepts connections, and closes those that are silent for too long or too many.

aiohttp parses HTTP, and stops reading from a client that sends requests faster than it takes the replies.
"""

import asyncio
import resource
import signal
import socket
import time
from collections import OrderedDict
from collections.abc import Awaitable, Callable

from aiohttp import web

from ps_trainer.serving.http.limits import MAX_HEADER_BYTES, MAX_HEADERS

MAX_CONNECTIONS = 10_000
FIRST_REQUEST_SECONDS = 30.0
IDLE_SECONDS = 620.0  # longer than proxies keep an idle connection, so they are the ones to close it
DRAIN_SECONDS = 20.0
_SWEEP_SECONDS = 1.0
_BACKLOG = 2048
_READ_AHEAD_BYTES = 64 << 10

Handler = Callable[[web.BaseRequest], Awaitable[web.Response]]


class _Connection(web.RequestHandler):
    def handle_error(
        self,
        request: web.BaseRequest,
        status: int = 500,
        exc: BaseException | None = None,
        message: str | None = None,
    ) -> web.StreamResponse:
        """Answers what cannot be parsed in JSON, as any other error is, and logs no traceback."""
        if status != 400:
            return super().handle_error(request, status, exc, message)
        problem = (
            f"this is not HTTP/1.1 within the limit of {MAX_HEADERS} headers of {MAX_HEADER_BYTES:,} bytes "
            f"each: {message!s:.100}"
        )
        reply = web.json_response({"error": problem}, status=status)
        reply.force_close()
        return reply


class HttpServer(web.Server):
    def __init__(self, handler: Handler) -> None:
        super().__init__(self._answer)
        self._handler, self._in_flight, self._stopping = handler, 0, asyncio.Event()
        # Half of the descriptors stay free, since each table of each dump takes some.
        self._most = min(MAX_CONNECTIONS, resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 2)
        # With the time at which each was opened, or at which its last request began. The oldest is first.
        self._unused: OrderedDict[web.RequestHandler, float] = OrderedDict()
        self._used: OrderedDict[web.RequestHandler, float] = OrderedDict()

    async def run(self, listener: socket.socket) -> None:
        """Serves until SIGTERM, and then finishes the requests in flight."""
        loop = asyncio.get_running_loop()
        loop.add_signal_handler(signal.SIGTERM, self._stopping.set)
        accepting = await loop.create_server(self, sock=listener, backlog=_BACKLOG)
        sweeping = asyncio.create_task(self._close_idle_connections())
        await self._stopping.wait()
        accepting.close()
        deadline = time.monotonic() + DRAIN_SECONDS
        while self._in_flight and time.monotonic() < deadline:  # aiohttp would cut off bodies that arrive
            await asyncio.sleep(0.01)
        sweeping.cancel()
        self.pre_shutdown()
        await self.shutdown(1.0)

    def __call__(self) -> web.RequestHandler:
        return _Connection(
            self,
            loop=asyncio.get_running_loop(),
            access_log=None,  # type: ignore[arg-type]  # documented, but missing from the annotation
            max_headers=MAX_HEADERS,
            max_field_size=MAX_HEADER_BYTES,
            read_bufsize=_READ_AHEAD_BYTES,
            auto_decompress=False,
        )

    def connection_made(self, handler: web.RequestHandler, transport: asyncio.Transport) -> None:
        super().connection_made(handler, transport)
        if len(self._unused) + len(self._used) >= self._most:
            # A flood of one kind must not close the connections of the other.
            _close_oldest(max(self._unused, self._used, key=len))
        self._unused[handler] = time.monotonic()

    def connection_lost(self, handler: web.RequestHandler, exc: BaseException | None = None) -> None:
        super().connection_lost(handler, exc)
        self._unused.pop(handler, None)
        self._used.pop(handler, None)

    async def _answer(self, request: web.BaseRequest) -> web.Response:
        if self._unused.pop(request.protocol, None) or self._used.pop(request.protocol, None):
            self._used[request.protocol] = time.monotonic()
        self._in_flight += 1
        try:
            reply = await self._handler(request)
        finally:
            self._in_flight -= 1
        # If the client gives up on a refused body, its next request would be taken for the rest of that.
        if self._stopping.is_set() or not request.content.is_eof():
            reply.force_close()
        return reply

    async def _close_idle_connections(self) -> None:
        while True:
            await asyncio.sleep(_SWEEP_SECONDS)
            for connections, seconds in (self._unused, FIRST_REQUEST_SECONDS), (self._used, IDLE_SECONDS):
                while connections and next(iter(connections.values())) < time.monotonic() - seconds:
                    _close_oldest(connections)


def _close_oldest(connections: OrderedDict[web.RequestHandler, float]) -> None:
    if transport := connections.popitem(last=False)[0].transport:
        transport.abort()  # `close` would wait until the client has read its replies
