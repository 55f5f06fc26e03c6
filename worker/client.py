"""Calls all servers for a step: cuts a push and a pull into their shares, and joins the answers."""

from collections.abc import Iterable
from itertools import count
from typing import NamedTuple

import numpy as np

from ps_trainer.table.lookup import Indexed, Lookup
from ps_trainer.wire.messages import Pull, Push, Report, Step, Update, Weights
from ps_trainer.wire.transport import Call, Transport
from worker.chunks import Chunk

_NO_BUFFERS = np.empty(0)


class IndexedChunk(NamedTuple):
    """A chunk with its distinct keys, ready to be pulled."""

    ticket: int
    chunk: Chunk
    indexed: Indexed


class Result(NamedTuple):
    source: IndexedChunk
    update: Update | None
    report: Report


class Exchange(NamedTuple):
    """The calls of one step, and the chunk whose weights they bring back."""

    pulled: IndexedChunk | None
    calls: list[Call]


class Client:
    """An instance lasts for one `Work` request. `slices` cuts an update's dense part among the servers."""

    def __init__(
        self, transport: Transport, worker: int, lookup: Lookup, slices: list[slice], with_shows: bool
    ) -> None:
        self.bytes_sent = 0
        self._transport, self._worker, self._lookup = transport, worker, lookup
        self._slices, self._tickets, self._with_shows = slices, count(), with_shows

    def index(self, chunk: Chunk) -> IndexedChunk:
        return IndexedChunk(next(self._tickets), chunk, self._lookup.index(chunk.rows, len(self._slices)))

    def send(self, push: Result | None, pull: IndexedChunk | None) -> Exchange:
        calls = []
        for server in range(len(self._slices)):
            pushed = self._push(push, server) if push else None
            pulled = self._pull(pull, server) if pull else None
            calls.append(self._transport.call(server, Step(self._worker, pushed, pulled)))
        return Exchange(pull, calls)

    def wait(self, exchange: Exchange) -> Weights | None:
        answers = [call.answer() for call in exchange.calls]
        self.bytes_sent += sum(call.bytes for call in exchange.calls)
        first: Weights | None = answers[0]
        if first is None or len(answers) == 1:
            return first
        return first._replace(
            sparse=_joined(each.sparse for each in answers),
            counts=_joined(each.counts for each in answers),
            absent=_joined(each.absent for each in answers),
            shows=_joined(each.shows for each in answers),
            dense=np.concatenate([each.dense for each in answers]),
        )

    def _pull(self, source: IndexedChunk, server: int) -> Pull:
        keys = [
            group.take(slice(cuts[server], cuts[server + 1]))
            for group, cuts in zip(source.indexed.keys, source.indexed.cuts, strict=True)
        ]
        return Pull(source.ticket, keys, self._with_shows, whole_net=source.ticket == 0)

    def _push(self, result: Result, server: int) -> Push:
        """Buffers and the report go to server 0 alone."""
        source, update, report = result
        if update and len(self._slices) > 1:
            sparse = [
                group.take(slice(cuts[server], cuts[server + 1]))
                for group, cuts in zip(update.sparse, source.indexed.cuts, strict=True)
            ]
            buffers = _NO_BUFFERS if server else update.buffers
            update = update._replace(sparse=sparse, dense=update.dense[self._slices[server]], buffers=buffers)
        return Push(source.ticket, source.chunk.batches, update, None if server else report)


def _joined(by_server: Iterable[list[np.ndarray]]) -> list[np.ndarray]:
    return [np.concatenate(shares) for shares in zip(*by_server, strict=True)]
