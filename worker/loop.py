"""A worker: takes splits from the pass loop, and steps through them."""

import time
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import nullcontext
from itertools import islice
from pkgutil import resolve_name
from queue import SimpleQueue
from typing import Any, NoReturn

from ps_trainer import progress
from ps_trainer.config import Config
from ps_trainer.data.erased import screened
from ps_trainer.data.reader import Reader
from ps_trainer.metrics.features import FeatureCounter
from ps_trainer.models.build import build_model
from ps_trainer.models.contract import Towers
from ps_trainer.models.device import pick_device
from ps_trainer.models.network import Network
from ps_trainer.spec import Dataset
from ps_trainer.strategies import STRATEGIES
from ps_trainer.table.layout import Layout
from ps_trainer.table.lookup import Lookup
from ps_trainer.wire.messages import Assignment, DenseSlice, NextSplit, Rehearse, Work, WorkDone
from ps_trainer.wire.transport import Handlers, Transport, TransportError
from worker.chunks import read_chunks
from worker.client import Client, IndexedChunk, Result
from worker.dense_sync import DenseSync
from worker.rehearsal import rehearse
from worker.strategies.base import Computation
from worker.strategies.scoring import Scoring


class Worker:
    def __init__(self, config: Config, transport: Transport, index: int, index_on_host: int = 0) -> None:
        self._transport, self._index = transport, index
        device, strategy = pick_device(config.train, index_on_host), STRATEGIES[config.train.strategy]
        self._training: type[Computation] = resolve_name(strategy.computation)
        self._config, model = config, build_model(config.spec, scale_labels=config.train.scale_labels)
        # A user's model may name its towers in its code, and a pair would show one tower the other's ids.
        self._lookup = Lookup(config.spec, Layout(config.tables), counts_pairs=not isinstance(model, Towers))
        self._network = Network(config, model, device)
        self._dense: DenseSync = resolve_name(strategy.dense.sync)(config.train, self._network, index)
        self._inbox: SimpleQueue[tuple[object, Future]] = SimpleQueue()
        self._readers: dict[tuple[bool, bool, float], Reader] = {}
        self._handlers = self._dense.handlers() | {Work: self.work, Rehearse: self._rehearse}

    def handlers(self) -> Handlers:
        return dict.fromkeys(self._handlers, self._enqueue)

    def run(self) -> NoReturn:
        """Handles requests in turn. An error becomes the answer, and only a TransportError ends the loop."""
        while True:
            with progress.waiting():
                request, answer = self._inbox.get()
            try:
                answer.set_result(self.do(request))
            except TransportError:
                raise
            except Exception as error:
                answer.set_exception(error)

    def do(self, request: object) -> Any:
        return self._handlers[type(request)](request)

    def work(self, work: Work) -> WorkDone:
        started = time.perf_counter()
        config, task = self._config.at(work.task.pass_).phases[work.task.phase], work.task
        data = config.dataset.replace(ids_by_value=task.ids_by_value)
        kind = self._training if task.learn else Scoring
        computation = kind(config, task, self._lookup, self._network, self._dense)
        chunks = read_chunks(
            self._reader(config, data, task.learn),
            work.assignments,
            computation.batches_per_push,
            more=self._more_assignments(work),
            most_ids=computation.most_ids,
            limit=task.batches_per_split,
            screen=lambda batch: screened(batch, data, task.erased),
        )
        slices = self._dense.begin(task, config.cluster.servers)
        with_shows = self._network.objective.item_feature is not None
        client = Client(self._transport, self._index, self._lookup, slices, with_shows)
        counter = FeatureCounter(data, self._lookup.feature_groups)
        with self._dense.averaged() if task.uses_average else nullcontext():
            self._step_through(client, map(client.index, chunks), computation, counter)
        return WorkDone(time.perf_counter() - started, client.bytes_sent, self._network.why_no_replay)

    def _rehearse(self, request: Rehearse) -> DenseSlice:
        return rehearse(self._config, self._network, request)

    def _step_through(
        self,
        client: Client,
        chunks: Iterator[IndexedChunk],
        computation: Computation,
        counter: FeatureCounter,
    ) -> None:
        """Each call pushes one chunk's result, and pulls the weights for a later chunk."""
        paused = False
        in_flight = deque(client.send(None, chunk) for chunk in islice(chunks, computation.calls_in_flight))
        while in_flight:
            upcoming = None if paused else next(chunks, None)  # parsed while the servers work
            exchange = in_flight.popleft()
            weights = client.wait(exchange)
            if exchange.pulled and weights:
                paused = paused or weights.pause
                self._dense.load(weights)
                _, chunk, indexed = exchange.pulled
                update, report = computation.compute(chunk, indexed, weights)
                if report.counts:
                    counts = counter.count(chunk.rows, indexed.places, weights.absent)
                    report = report._replace(features=counts)
                result = Result(exchange.pulled, update, report)
                in_flight.append(client.send(result, None if paused else upcoming))
                computation.after_push()
        computation.after_last_push()

    def _more_assignments(self, work: Work) -> Iterator[Assignment]:
        request = NextSplit(work.task.number)
        while work.ask_for_more and (assignment := self._transport.call(0, request).answer()):
            yield assignment

    def _reader(self, config: Config, data: Dataset, training: bool) -> Reader:
        key = training, data.ids_by_value, data.negative_rate  # nothing else of a reader can change
        if key not in self._readers:
            self._readers[key] = Reader(
                data,
                batch_size=config.train.batch_size,
                seed=config.seed,
                training=training,
                keeps_groups=training and config.ranks_within_groups,
            )
        return self._readers[key]

    def _enqueue(self, request: object) -> Future:
        answer: Future = Future()
        self._inbox.put((request, answer))
        return answer
