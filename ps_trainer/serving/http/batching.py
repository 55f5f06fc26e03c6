"""Scores the requests that have arrived together in one call of the net, and refuses what waits too long."""

import asyncio
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple, cast

import numpy as np

from ps_trainer.data.requests import Request, RequestReader
from ps_trainer.metrics.features import no_counts
from ps_trainer.serving.http.limits import Rejection, overloaded
from ps_trainer.serving.http.metrics import ServerMetrics
from ps_trainer.serving.http.retrieve import Retrieved, Retriever
from ps_trainer.serving.model import ServedModel

MAX_WAITING = 1024
MAX_WAIT_SECONDS = 2.0
_BATCH_ROWS = 512  # a batch is closed once it has this many rows
_READING_SECONDS = 0.01  # a batch is also closed once parsing its requests has taken this long

Read = Callable[[RequestReader], Request]


class ScoredRows(NamedTuple):
    scores: np.ndarray
    dump: str
    lacking: frozenset[str]  # the added columns that the request left out


class _Waiter(NamedTuple):
    work: Callable[[], Request | Retrieved]  # gives rows to score with the batch, or else the answer
    since: float
    answer: asyncio.Future[Any]


class Batcher:
    """Scores on the event loop's own thread, one batch in each turn of the loop.

    No request waits for others to arrive: a batch holds those that arrived while the last was scored.
    """

    def __init__(self, metrics: ServerMetrics) -> None:
        self.model: ServedModel | None = None
        self._retriever: Retriever | None = None
        self._metrics = metrics
        self._waiting: deque[_Waiter] = deque()
        self._scoring = threading.Lock()

    def switch_to(self, model: ServedModel, retriever: Retriever | None = None) -> None:
        """Called from another thread, so that unmapping the old model does not block the event loop."""
        with self._scoring:
            self._metrics.make_room(model.spec.data)
            _old, self.model, self._retriever = (self.model, self._retriever), model, retriever

    def score(self, read: Read) -> asyncio.Future[ScoredRows]:
        """`read` is called only when the request's turn has come, since the columns depend on the model."""
        return self._enqueue(lambda: read(cast(ServedModel, self.model).requests))

    def retrieve(self, body: bytes) -> asyncio.Future[Retrieved]:
        """It waits its turn among the requests for scores, and is answered on its own."""

        def answer() -> Retrieved:
            assert self._retriever
            found = self._retriever.answer(body)
            self._metrics.count_ids(found.counts)
            return found

        return self._enqueue(answer)

    def _enqueue(self, work: Callable[[], Request | Retrieved]) -> asyncio.Future[Any]:
        if len(self._waiting) >= MAX_WAITING:
            raise overloaded()
        loop = asyncio.get_running_loop()
        if not self._waiting:
            loop.call_soon(self._take_turn)
        self._waiting.append(_Waiter(work, time.monotonic(), loop.create_future()))
        return self._waiting[-1].answer

    def _take_turn(self) -> None:
        with self._scoring:
            assert self.model
            if batch := self._next_batch():
                self._answer(self.model, batch)
        if self._waiting:
            asyncio.get_running_loop().call_soon(self._take_turn)

    def _next_batch(self) -> list[tuple[Request, asyncio.Future[ScoredRows]]]:
        batch, rows, start = [], 0, time.monotonic()
        while self._waiting and rows < _BATCH_ROWS and time.monotonic() - start < _READING_SECONDS:
            work, since, answer = self._waiting.popleft()
            if answer.cancelled():
                continue
            try:
                if start - since > MAX_WAIT_SECONDS:
                    raise overloaded()
                if isinstance(result := work(), Request):
                    batch.append((result, answer))
                    rows += result.length
                else:
                    answer.set_result(result)
            except Exception as error:
                answer.set_exception(error)
        return sorted(batch, key=lambda each: sorted(each[0].lacking))  # each kind takes a call of the net

    def _answer(self, model: ServedModel, batch: list[tuple[Request, asyncio.Future[ScoredRows]]]) -> None:
        try:
            counts = no_counts(model.spec.data)
            scores = model.score_requests([request for request, _ in batch], counts)
            for row in np.flatnonzero(~np.isfinite(scores).all(axis=1))[:1]:
                raise Rejection(422, f"row {row + 1}: the model gives it no finite score; check its numbers")
        except Exception as error:
            if len(batch) == 1:
                batch[0][1].set_exception(error)
                return
            for each in batch:  # one at a time, so that only the request at fault fails
                self._answer(model, [each])
            return
        self._metrics.count_batch(scores, counts)
        scores, start = scores[:, 0] if scores.shape[1] == 1 else scores, 0
        for request, answer in batch:
            answer.set_result(ScoredRows(scores[start : start + request.rows], model.name, request.lacking))
            start += request.rows
