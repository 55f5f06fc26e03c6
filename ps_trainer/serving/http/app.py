"""The server's routes. They take the requests of aiohttp's low-level server."""

import hmac
import logging
import re
import time
from collections.abc import Awaitable, Callable
from functools import partial
from importlib.metadata import version
from typing import Any, NamedTuple

import msgspec
import numpy as np
from aiohttp.web import BaseRequest, Response
from prometheus_client import generate_latest

from ps_trainer.errors import UserError
from ps_trainer.serving.http import open_inference, plain
from ps_trainer.serving.http.batching import Batcher, Read
from ps_trainer.serving.http.bodies import BodyReceiver
from ps_trainer.serving.http.limits import Rejection
from ps_trainer.serving.http.metrics import ServerMetrics
from ps_trainer.serving.model import ServedModel

log = logging.getLogger("ps_trainer")

_MODEL_PATH = re.compile(
    r"/v2/models/(?P<name>[^/]+)(/versions/(?P<version>[^/]+))?(/(?P<verb>ready|config|infer))?"
)
_WITH_STATUS = {401: {"WWW-Authenticate": "Bearer"}, 405: {"Allow": "POST"}, 503: {"Retry-After": "1"}}


class ServeOptions(NamedTuple):
    name: str = "model"  # under /v2
    token: bytes | None = None
    items: str | None = None  # the path of a catalogue


class App:
    def __init__(self, options: ServeOptions, batcher: Batcher, metrics: ServerMetrics) -> None:
        self._name, self._token, self._has_items = options.name, options.token, bool(options.items)
        self._batcher, self._metrics = batcher, metrics
        self._bodies = BodyReceiver()

    async def __call__(self, request: BaseRequest) -> Response:
        start, path = time.perf_counter(), request.path.rstrip("/")
        try:
            reply = await self._route(request, path)
        except UserError as error:
            reply = _json({"error": str(error)}, error.status if isinstance(error, Rejection) else 400)
        except Exception:
            log.exception("a request failed")
            reply = _json({"error": "the server failed; its log has the cause"}, 500)
        route = (
            path[1:] if path in ("/predict", "/retrieve") else "infer" if path.endswith("/infer") else "other"
        )
        self._metrics.count_request(route, reply.status, time.perf_counter() - start)
        return reply

    async def _route(self, request: BaseRequest, path: str) -> Response:
        if path in ("/v2/health/live", "/v2/health/ready"):  # probes carry no token
            ready = self._metrics.is_ready
            return _json({"live": True, "ready": ready}, 200 if ready or path.endswith("live") else 503)
        self._check_token(request)
        if path == "/predict":
            return await self._post(request, self._predict)
        if path == "/retrieve":
            if not self._has_items:
                raise Rejection(404, "the server has no catalogue; start it with --items FILE")
            return await self._post(request, self._retrieve)
        if path == "/metrics":
            return Response(body=generate_latest(self._metrics), content_type="text/plain; version=0.0.4")
        if path == "/v2":
            extensions = ["binary_tensor_data", "model_configuration"]
            return _json({"name": "ps-trainer", "version": version("ps-trainer"), "extensions": extensions})
        if not (named := _MODEL_PATH.fullmatch(path)):
            raise Rejection(404, f"there is no such route; try POST /predict, or GET /v2/models/{self._name}")
        if named["name"] != self._name or named["version"] not in (None, open_inference.VERSION):
            raise Rejection(404, f'the only model is "{self._name}", of version {open_inference.VERSION}')
        if named["verb"] == "infer":
            return await self._post(request, self._infer)
        if named["verb"] == "ready":
            ready = self._metrics.is_ready
            return _json({"name": self._name, "ready": ready}, 200 if ready else 503)
        describe = open_inference.configuration if named["verb"] else open_inference.describe
        return _json(describe(self._name, self._model()))

    async def _post(
        self, request: BaseRequest, answer: Callable[[BaseRequest, bytes], Awaitable[Response]]
    ) -> Response:
        if request.method != "POST":
            raise Rejection(405, "send this with POST")
        self._model()
        return await self._bodies.receive(request, partial(answer, request))

    async def _predict(self, request: BaseRequest, body: bytes) -> Response:
        scores, dump = await self._score(request, partial(plain.read_request, body))
        return _json({"scores": scores.tolist(), "dump": dump})

    async def _infer(self, request: BaseRequest, body: bytes) -> Response:
        call = open_inference.Inference(body, request.headers.get(open_inference.JSON_LENGTH))
        reply, binary = call.write_reply(self._name, *await self._score(request, call.read_request))
        if not binary:
            return _json(reply)
        text = msgspec.json.encode(reply)
        return Response(body=text + binary, headers={open_inference.JSON_LENGTH: str(len(text))})

    async def _score(self, request: BaseRequest, read: Read) -> tuple[np.ndarray, str]:
        scores, dump, lacking = await self._batcher.score(read)
        self._note_lacking(request, lacking)
        return scores, dump

    async def _retrieve(self, request: BaseRequest, body: bytes) -> Response:
        found = await self._batcher.retrieve(body)
        self._note_lacking(request, found.lacking)
        return _json(found.reply)

    def _note_lacking(self, request: BaseRequest, lacking: frozenset[str]) -> None:
        if lacking:
            agent = request.headers.get("User-Agent", "")
            self._metrics.lagging_callers.count(lacking, request.remote or "", agent)

    def _check_token(self, request: BaseRequest) -> None:
        if self._token:
            header = request.headers.get("Authorization", "").encode(errors="surrogateescape")
            scheme, _, token = header.partition(b" ")
            if scheme.lower() != b"bearer" or not hmac.compare_digest(token.strip(), self._token):
                raise Rejection(401, "send the server's token in the header Authorization: Bearer TOKEN")

    def _model(self) -> ServedModel:
        if self._batcher.model is None:
            raise Rejection(503, "no model is loaded yet; the server's log says what it waits for")
        return self._batcher.model


def _json(content: Any, status: int = 200) -> Response:
    body, headers = msgspec.json.encode(content), _WITH_STATUS.get(status)
    return Response(body=body, status=status, headers=headers, content_type="application/json")
