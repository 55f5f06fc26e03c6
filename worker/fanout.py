"""One call to each server for a step: cuts a push and a pull into their shares, and joins the answers."""

from itertools import count
from typing import NamedTuple

import numpy as np

from ps_trainer.table.keys import Keys
from ps_trainer.table.lookup import Indexed, Lookup
from ps_trainer.wire.messages import Pull, Push, Report, SparseUpdate, Step, Update, Weights
from ps_trainer.wire.routing import dense_slices
from ps_trainer.wire.transport import Call
from worker.chunks import Chunk

_NO_BUFFERS = np.empty(0)


class Prepared(NamedTuple):
    ticket: int
    chunk: Chunk
    indexed: Indexed


class Result(NamedTuple):
    of: Prepared
    update: Update | None
    report: Report


class Exchange(NamedTuple):
    pulled: Prepared | None
    calls: list[Call]


class Servers:
    def __init__(self, worker: int, servers: int, lookup: Lookup, dense_size: int) -> None:
        self.bytes_sent = 0
        self._worker, self._lookup = worker, lookup
        self._slices = dense_slices(dense_size, servers)
        self._tickets = count()

    def prepare(self, chunk: Chunk) -> Prepared:
        return Prepared(next(self._tickets), chunk, self._lookup.index(chunk.rows, len(self._slices)))

    def send(self, push: Result | None, pull: Prepared | None, with_state: bool) -> Exchange:
        calls = []
        for server in range(len(self._slices)):
            pushed = self._push(push, server) if push else None
            pulled = Pull(pull.ticket, _keys(pull.indexed, server), with_state) if pull else None
            calls.append(Call(server, Step(self._worker, pushed, pulled)))
        return Exchange(pull, calls)

    def wait(self, exchange: Exchange) -> Weights | None:
        answers = [call.answer() for call in exchange.calls]
        self.bytes_sent += sum(call.bytes for call in exchange.calls)
        first: Weights | None = answers[0]
        if first is None or len(answers) == 1:
            return first
        sparse = [np.concatenate(shares) for shares in zip(*(each.sparse for each in answers), strict=True)]
        return first._replace(sparse=sparse, dense=np.concatenate([each.dense for each in answers]))

    def _push(self, result: Result, server: int) -> Push:
        """Buffers and the report go to server 0 alone."""
        prepared, update, report = result
        if update and len(self._slices) > 1:
            sparse = [
                SparseUpdate(*(column[cuts[server] : cuts[server + 1]] for column in group))
                for group, cuts in zip(update.sparse, prepared.indexed.cuts, strict=True)
            ]
            buffers = _NO_BUFFERS if server else update.buffers
            update = update._replace(sparse=sparse, dense=update.dense[self._slices[server]], buffers=buffers)
        return Push(prepared.ticket, prepared.chunk.spans, update, None if server else report)


def _keys(indexed: Indexed, server: int) -> list[Keys]:
    return [
        Keys(ids[cuts[server] : cuts[server + 1]], tables[cuts[server] : cuts[server + 1]])
        for (ids, tables), cuts in zip(indexed.keys, indexed.cuts, strict=True)
    ]
