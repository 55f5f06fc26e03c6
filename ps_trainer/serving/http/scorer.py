"""A process that answers HTTP requests, with the dumps that the loader hands to it."""

import logging
import os
import socket
import sys
import threading
from multiprocessing.connection import Connection

import uvloop

from ps_trainer.serving.http.app import App, ServeOptions
from ps_trainer.serving.http.batching import Batcher
from ps_trainer.serving.http.connections import HttpServer
from ps_trainer.serving.http.metrics import ServerMetrics
from ps_trainer.serving.http.retrieve import Retriever
from ps_trainer.serving.model import LoadedDump, ServedModel
from ps_trainer.serving.retrieval.index import ItemIndex

log = logging.getLogger("ps_trainer")


def run_scorer(
    number: int,
    listener: socket.socket,
    loader: Connection,
    metrics: ServerMetrics,
    options: ServeOptions,
) -> None:
    """Serves until SIGTERM, and then finishes the requests in flight."""
    sys.setswitchinterval(0.0002)  # the longest that a request waits for the thread that loads a dump
    metrics.count_as(number)
    batcher = Batcher(metrics)
    threading.Thread(target=_take_up_dumps, args=(loader, batcher), daemon=True).start()

    async def serve() -> None:
        await HttpServer(App(options, batcher, metrics)).run(listener)

    uvloop.run(serve())


def _take_up(batcher: Batcher, dump: LoadedDump, index: ItemIndex | None) -> None:
    model = ServedModel(dump)
    model.warm_up()
    if retriever := Retriever(model, index) if index else None:
        retriever.warm_up()
    batcher.switch_to(model, retriever)


def _take_up_dumps(loader: Connection, batcher: Batcher) -> None:
    try:
        while True:
            _take_up(batcher, *loader.recv())
            loader.send(None)
    except (EOFError, ConnectionError, FileNotFoundError):
        return  # the loader has ended, so the server is stopping
    except Exception:
        # The loader has scored with this very dump, so the fault lies with this process.
        log.exception("a scorer cannot take up the dump")
        os._exit(1)
