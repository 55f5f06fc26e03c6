"""A worker: takes splits from the pass loop, and steps through them."""

import time
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future
from itertools import islice
from pkgutil import resolve_name
from queue import SimpleQueue
from typing import NoReturn

from ps_trainer import progress
from ps_trainer.config import Config
from ps_trainer.data.reader import Reader
from ps_trainer.metrics.features import FeatureCounter
from ps_trainer.models.build import build_model
from ps_trainer.models.network import Network, pick_device
from ps_trainer.strategies import STRATEGIES
from ps_trainer.table.lookup import Lookup
from ps_trainer.wire.messages import Assignment, NextSplit, Work, WorkDone
from ps_trainer.wire.transport import Handlers, Transport, TransportError
from worker.chunks import read_chunks
from worker.client import Client, IndexedChunk, Result
from worker.strategies.base import Computation
from worker.strategies.scoring import Scoring


class Worker:
    def __init__(self, config: Config, transport: Transport, index: int, index_on_host: int = 0) -> None:
        self._transport, self._index, self._device = (
            transport,
            index,
            pick_device(config.train, index_on_host),
        )
        self._set_up(config)
        self._training: type[Computation] = resolve_name(STRATEGIES[config.train.strategy].computation)
        self._inbox: SimpleQueue[tuple[Work, Future]] = SimpleQueue()
        self._readers: dict[tuple[bool, float], Reader] = {}

    def handlers(self) -> Handlers:
        return {Work: self._enqueue}

    def run(self) -> NoReturn:
        """Does each `Work` that arrives. A failure becomes the answer, and only a TransportError ends it."""
        while True:
            with progress.waiting():
                work, answer = self._inbox.get()
            try:
                answer.set_result(self.do(work))
            except TransportError:
                raise
            except Exception as error:
                answer.set_exception(error)

    def do(self, work: Work) -> WorkDone:
        # Only server 0 reads the settings that the output was started with, so they arrive with the task.
        if work.task.choices != self._config.choices:
            self._set_up(self._config.choosing(work.task.choices))
        started, bytes_before = time.perf_counter(), self._client.bytes_sent
        config, task = self._config.at(work.task.pass_), work.task
        computation = (self._training if task.learn else Scoring)(config, work, self._lookup, self._network)
        chunks = read_chunks(
            self._reader(config, task.learn),
            self._assignments(work),
            computation.batches_per_push,
            cross_splits=computation.cross_splits,
            limit=task.batches_per_split,
        )
        self._step_through(map(self._client.index, chunks), computation)
        return WorkDone(time.perf_counter() - started, self._client.bytes_sent - bytes_before)

    def _set_up(self, config: Config) -> None:
        self._config, self._lookup = config, Lookup(config)
        self._network = Network(config, build_model(config), self._device)
        self._counter = FeatureCounter(config, self._lookup.feature_groups)
        servers, dense_size = config.cluster.servers, len(self._network.state.weights)
        self._client = Client(self._transport, self._index, servers, self._lookup, dense_size)

    def _step_through(self, chunks: Iterator[IndexedChunk], computation: Computation) -> None:
        """Each call pushes one chunk's result, and pulls the weights for a later chunk."""
        client, paused = self._client, False
        in_flight = deque(client.send(None, chunk) for chunk in islice(chunks, computation.calls_in_flight))
        while in_flight:
            upcoming = None if paused else next(chunks, None)  # parsed while the servers work
            exchange = in_flight.popleft()
            weights = client.wait(exchange)
            if exchange.pulled and weights:
                paused = paused or weights.pause
                self._network.state.load(weights.dense, weights.buffers)
                _, chunk, indexed = exchange.pulled
                update, report = computation.compute(chunk, indexed, weights)
                if report.scored:
                    counts = self._counter.count(chunk.rows, indexed.places, weights.absent)
                    report = report._replace(features=counts)
                result = Result(exchange.pulled, update, report)
                in_flight.append(client.send(result, None if paused else upcoming))

    def _assignments(self, work: Work) -> Iterator[Assignment]:
        yield from work.assignments
        request = NextSplit(work.task.number)
        while work.ask_for_more and (assignment := self._transport.call(0, request).answer()):
            yield assignment

    def _reader(self, config: Config, training: bool) -> Reader:
        key = training, config.data.negative_rate  # a stage can change no other setting of a reader
        if key not in self._readers:
            self._readers[key] = Reader(
                config.data,
                batch_size=config.train.batch_size,
                seed=config.seed,
                regression=config.train.regression,
                training=training,
            )
        return self._readers[key]

    def _enqueue(self, work: Work) -> Future:
        answer: Future = Future()
        self._inbox.put((work, answer))
        return answer
