"""The server's routes, as an ASGI application. A web framework would cost more than scoring a row."""

import asyncio
import hmac
import logging
import re
import time
from collections.abc import Awaitable, Callable
from functools import partial
from importlib.metadata import version
from typing import Any, NamedTuple

import msgspec
from prometheus_client import generate_latest

from ps_trainer.errors import UserError
from ps_trainer.serving.http import open_inference, plain
from ps_trainer.serving.http.batching import Batcher, overloaded
from ps_trainer.serving.http.limits import MAX_BODY_BYTES, Rejection, check_size
from ps_trainer.serving.http.metrics import ServerMetrics
from ps_trainer.serving.model import ServedModel

log = logging.getLogger("ps_trainer")

MAX_HELD_BYTES = 64 << 20  # the total size of the bodies that one scorer is receiving or answering
BODY_SECONDS = 30.0

_MODEL_PATH = re.compile(
    r"/v2/models/(?P<name>[^/]+)(/versions/(?P<version>[^/]+))?(/(?P<verb>ready|infer))?"
)
_JSON = (b"content-type", b"application/json")
_WITH_STATUS = {401: [(b"www-authenticate", b"Bearer")], 503: [(b"retry-after", b"1")]}

Receive = Callable[[], Awaitable[dict[str, Any]]]
Headers = dict[bytes, bytes]


class HttpReply(NamedTuple):
    body: bytes
    status: int = 200
    headers: tuple[tuple[bytes, bytes], ...] = (_JSON,)


class App:
    def __init__(self, name: str, token: bytes | None, batcher: Batcher, metrics: ServerMetrics) -> None:
        self._name, self._token, self._batcher, self._metrics = name, token, batcher, metrics
        self._held_bytes = 0

    async def __call__(self, scope: dict[str, Any], receive: Receive, send: Callable[..., Any]) -> None:
        start, path = time.perf_counter(), scope["path"].rstrip("/")
        try:
            reply = await self._route(scope["method"], path, dict(scope["headers"]), receive)
        except UserError as error:
            reply = _json({"error": str(error)}, error.status if isinstance(error, Rejection) else 400)
        except Exception:
            log.exception("a request failed")
            reply = _json({"error": "the server failed; its log has the cause"}, 500)
        route = "predict" if path == "/predict" else "infer" if path.endswith("/infer") else "other"
        self._metrics.count_request(route, reply.status, time.perf_counter() - start)
        headers = [
            *reply.headers,
            *_WITH_STATUS.get(reply.status, ()),
            (b"content-length", b"%d" % len(reply.body)),
        ]
        await send({"type": "http.response.start", "status": reply.status, "headers": headers})
        await send({"type": "http.response.body", "body": reply.body})

    async def _route(self, method: str, path: str, headers: Headers, receive: Receive) -> HttpReply:
        if path in ("/v2/health/live", "/v2/health/ready"):  # probes carry no token
            ready = self._metrics.is_ready
            return _json({"live": True, "ready": ready}, 200 if ready or path.endswith("live") else 503)
        self._check_token(headers)
        if path == "/predict":
            return await self._with_body(method, headers, receive, self._predict)
        if path == "/metrics":
            return HttpReply(
                generate_latest(self._metrics), 200, ((b"content-type", b"text/plain; version=0.0.4"),)
            )
        if path == "/v2":
            return _json(
                {"name": "ps-trainer", "version": version("ps-trainer"), "extensions": ["binary_tensor_data"]}
            )
        if not (named := _MODEL_PATH.fullmatch(path)):
            raise Rejection(404, f"there is no such route; try POST /predict, or GET /v2/models/{self._name}")
        if named["name"] != self._name or named["version"] not in (None, open_inference.VERSION):
            raise Rejection(404, f'the only model is "{self._name}", of version {open_inference.VERSION}')
        if named["verb"] == "infer":
            return await self._with_body(method, headers, receive, partial(self._infer, headers))
        if named["verb"] == "ready":
            ready = self._metrics.is_ready
            return _json({"name": self._name, "ready": ready}, 200 if ready else 503)
        return _json(open_inference.describe(self._name, self._model()))

    async def _predict(self, body: bytes) -> HttpReply:
        return HttpReply(plain.write_reply(*await self._batcher.score(partial(plain.read_request, body))))

    async def _infer(self, headers: Headers, body: bytes) -> HttpReply:
        call = open_inference.Inference(body, headers.get(open_inference.JSON_LENGTH))
        text, binary = call.write_reply(self._name, *await self._batcher.score(call.read_request))
        if not binary:
            return HttpReply(text)
        length = (open_inference.JSON_LENGTH, b"%d" % len(text))
        return HttpReply(text + binary, 200, ((b"content-type", b"application/octet-stream"), length))

    async def _with_body(
        self, method: str, headers: Headers, receive: Receive, answer: Callable[[bytes], Awaitable[HttpReply]]
    ) -> HttpReply:
        """Receives the body and answers it. Its bytes count towards MAX_HELD_BYTES until then."""
        if method != "POST":
            return _json({"error": "send this with POST"}, 405)._replace(headers=(_JSON, (b"allow", b"POST")))
        if headers.get(b"content-encoding", b"identity") != b"identity":
            raise Rejection(415, "the body must not be compressed")
        check_size(int(headers.get(b"content-length", 0)), MAX_BODY_BYTES, "bytes")
        self._model()
        body, more = bytearray(), True
        try:
            async with asyncio.timeout(BODY_SECONDS):
                while more:
                    message = await receive()
                    if message["type"] == "http.disconnect":
                        raise Rejection(499, "the client hung up")
                    body += message["body"]
                    self._held_bytes += len(message["body"])
                    check_size(len(body), MAX_BODY_BYTES, "bytes")
                    if self._held_bytes > MAX_HELD_BYTES:
                        raise overloaded()
                    more = message["more_body"]
            return await answer(bytes(body))
        except TimeoutError:
            raise Rejection(408, f"the body did not arrive within {BODY_SECONDS:g} seconds") from None
        finally:
            self._held_bytes -= len(body)

    def _check_token(self, headers: Headers) -> None:
        if self._token:
            scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
            if scheme.lower() != b"bearer" or not hmac.compare_digest(token.strip(), self._token):
                raise Rejection(401, "send the server's token in the header Authorization: Bearer TOKEN")

    def _model(self) -> ServedModel:
        if self._batcher.model is None:
            raise Rejection(503, "no model is loaded yet; the server's log says what it waits for")
        return self._batcher.model


def _json(content: dict[str, Any], status: int = 200) -> HttpReply:
    return HttpReply(msgspec.json.encode(content), status)
