"""A process that answers HTTP requests, with the dumps that the loader hands to it."""

import logging
import os
import socket
import sys
import threading
from multiprocessing.connection import Connection

import uvicorn
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from ps_trainer.serving.http.app import App
from ps_trainer.serving.http.batching import Batcher
from ps_trainer.serving.http.limits import MAX_HEADER_BYTES
from ps_trainer.serving.http.metrics import ServerMetrics
from ps_trainer.serving.model import ServedModel

log = logging.getLogger("ps_trainer")

DRAIN_SECONDS = 20
_KEEP_ALIVE_SECONDS = 620  # longer than proxies keep an idle connection, so they are the ones to close it


class _BoundedHttp(HttpToolsProtocol):
    """Limits the size of a request's headers, which uvicorn's httptools parser does not."""

    _bytes_outside_bodies = 0

    def data_received(self, data: bytes) -> None:
        self._bytes_outside_bodies += len(data)
        super().data_received(data)
        if self._bytes_outside_bodies > MAX_HEADER_BYTES and not self.transport.is_closing():
            self.send_400_response(f"the headers are longer than the limit of {MAX_HEADER_BYTES:,} bytes")

    def on_body(self, body: bytes) -> None:
        self._bytes_outside_bodies = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        self._bytes_outside_bodies = 0
        super().on_message_complete()


def run_scorer(
    number: int,
    listener: socket.socket,
    loader: Connection,
    metrics: ServerMetrics,
    name: str,
    token: bytes | None,
) -> None:
    """Serves until SIGTERM or SIGINT, and then finishes the requests in flight."""
    sys.setswitchinterval(0.0002)  # the longest that a request waits for the thread that loads a dump
    metrics.count_as(number)
    batcher = Batcher(metrics)
    threading.Thread(target=_take_up_dumps, args=(loader, batcher), daemon=True).start()
    config = uvicorn.Config(
        App(name, token, batcher, metrics),
        loop="uvloop",
        http=_BoundedHttp,
        ws="none",
        lifespan="off",
        log_config=None,
        log_level="error",
        access_log=False,
        proxy_headers=False,
        server_header=False,
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=DRAIN_SECONDS,
    )
    uvicorn.Server(config).run([listener])


def _take_up_dumps(loader: Connection, batcher: Batcher) -> None:
    try:
        while True:
            model = ServedModel(loader.recv())
            model.warm_up()
            batcher.switch_to(model)
            loader.send(None)
    except (EOFError, ConnectionError, FileNotFoundError):
        return  # the loader has ended, so the server is stopping
    except Exception:
        # The loader has scored with this very dump, so the fault lies with this process.
        log.exception("a scorer cannot take up the dump")
        os._exit(1)
