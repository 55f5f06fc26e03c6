"""A worker's life: take a piece of work from the pass loop, and step through it."""

import time
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future
from itertools import islice
from queue import SimpleQueue
from typing import NoReturn

from ps_trainer.config import Config
from ps_trainer.data.reader import Reader
from ps_trainer.models.build import build_model
from ps_trainer.models.network import Network, pick_device
from ps_trainer.table.lookup import Lookup
from ps_trainer.wire.messages import Assignment, Effort, NextSplit, Work
from ps_trainer.wire.transport import Call, Handlers, TransportError
from worker.chunks import read_chunks
from worker.computation import Computation
from worker.fanout import Prepared, Result, Servers
from worker.geo import LocalTraining
from worker.gradients import MergedGradients, PipelinedGradients
from worker.scoring import Scoring

STRATEGIES: dict[str, type[Computation]] = {
    "async": PipelinedGradients,
    "sync": MergedGradients,
    "half_async": MergedGradients,
    "geo": LocalTraining,
}


class Worker:
    def __init__(self, config: Config, index: int, index_on_host: int) -> None:
        self._config, self._lookup = config, Lookup(config)
        self._network = Network(config, build_model(config), pick_device(config.train, index_on_host))
        self._servers = Servers(index, config.cluster.servers, self._lookup, len(self._network.state.weights))
        self._inbox: SimpleQueue[tuple[Work, Future]] = SimpleQueue()
        self._readers: dict[tuple[bool, float], Reader] = {}

    def handlers(self) -> Handlers:
        return {Work: self._enqueue}

    def run(self) -> NoReturn:
        """Ends only by a TransportError. Any other failure is the answer to the work that met it."""
        while True:
            work, answer = self._inbox.get()
            try:
                answer.set_result(self._do(work))
            except TransportError:
                raise
            except Exception as error:
                answer.set_exception(error)

    def _step_through(self, chunks: Iterator[Prepared], computation: Computation) -> None:
        """Each call pushes one chunk's result and pulls the weights for a later chunk."""
        servers, with_state, paused = self._servers, computation.with_state, False
        first = islice(chunks, computation.calls_in_flight)
        in_flight = deque(servers.send(None, chunk, with_state) for chunk in first)
        while in_flight:
            upcoming = None if paused else next(chunks, None)  # is read while the servers work
            exchange = in_flight.popleft()
            weights = servers.wait(exchange)
            if exchange.pulled and weights:
                paused = paused or weights.pause
                self._network.state.load(weights.dense, weights.buffers)
                _, chunk, indexed = exchange.pulled
                result = Result(exchange.pulled, *computation.compute(chunk, indexed, weights))
                in_flight.append(servers.send(result, None if paused else upcoming, with_state))

    def _do(self, work: Work) -> Effort:
        started, bytes_before = time.perf_counter(), self._servers.bytes_sent
        config = self._config.at(work.task.pass_)
        kind = STRATEGIES[config.train.strategy] if work.task.learn else Scoring
        computation = kind(config, work, self._lookup, self._network)
        chunks = read_chunks(
            self._reader(config, work.task.learn),
            _assignments(work),
            work.task.batches_per_push,
            cross_splits=computation.cross_splits,
            limit=work.task.batches_per_split,
        )
        self._step_through(map(self._servers.prepare, chunks), computation)
        return Effort(time.perf_counter() - started, self._servers.bytes_sent - bytes_before)

    def _reader(self, config: Config, training: bool) -> Reader:
        key = training, config.data.negative_rate  # all that a stage can change for a reader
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


def _assignments(work: Work) -> Iterator[Assignment]:
    yield from work.assignments
    while work.ask_for_more and (assignment := Call(0, NextSplit()).answer()):
        yield assignment
