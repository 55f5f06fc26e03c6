"""The interface of an update policy, and the bookkeeping that all of them share."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from concurrent.futures import Future
from typing import NamedTuple

import numpy as np

from ps_trainer.config.training import TrainSettings
from ps_trainer.models.optimizer import rate_factor
from ps_trainer.table.index import ABSENT
from ps_trainer.wire.messages import Applied, Begin, Push, Step, Update, Weights
from server.shard import Shard
from server.sparse import Found
from server.staleness import dense_factor


class Observer(NamedTuple):
    """How server 0 reaches the pass loop, which runs in the same process."""

    on_applied: Callable[[Applied], None]  # called under the server's lock, so it must not block
    wants_pause: Callable[[], bool]  # to stop, or for a command's request


class PendingStep(NamedTuple):
    step: Step
    answer: Future


class _Pulled(NamedTuple):
    found: list[Found]
    steps: int
    updates: int
    buffers: np.ndarray


class UpdatePolicy(ABC):
    """An instance lasts from one `Begin` to the next. Its methods are called under the server's lock."""

    def __init__(
        self, shard: Shard, begin: Begin, settings: TrainSettings, observer: Observer | None
    ) -> None:
        self.shard, self.task, self.settings = shard, begin.task, settings
        self.positions = dict(begin.positions)
        self.pushes = dict.fromkeys(begin.workers, 0)  # counted for each worker that still has data
        self.max_lead = self._updates = 0
        self.waiting: list[PendingStep] = []
        self._observer, self._changing = observer, shard.dense.subset(begin.task.changing)
        self._unpacked = np.zeros(len(shard.dense.weights), np.float32)
        self._pulled: dict[tuple[int, int], _Pulled] = {}  # by worker and ticket, until the push comes
        self._pause_at = begin.pause_after_steps and shard.steps + begin.pause_after_steps

    @abstractmethod
    def accept(self, pending: PendingStep) -> None:
        """Applies the step's push and answers its pull, or keeps it in `waiting` for a later call to do."""

    def read_keys(self, found: list[Found]) -> list[np.ndarray]:
        return self.shard.sparse.read(found)

    def change_weights(
        self, found: list[Found], update: Update, lr: float, table_rates: np.ndarray, stale: int
    ) -> None:
        self.shard.sparse.step(found, update.sparse, table_rates, self.task, stale)
        self.shard.dense.step(update.dense, update.used, lr * dense_factor(stale))

    def apply(self, worker: int, push: Push) -> None:
        pulled, found = self._pulled[worker, push.ticket], self.record(worker, push)
        if push.update:
            update = push.update._replace(buffers=self.shard.dense.merged(pulled.buffers, push.update))
            self.update(found, update, self._updates - pulled.updates)

    def record(self, worker: int, push: Push) -> list[Found]:
        """Moves the positions past a push and reports it. Returns the keys that its update is for."""
        pulled = self._pulled.pop((worker, push.ticket))
        self.positions.update((each.split, each.stop) for each in push.batches)
        if self._observer and push.report:
            staleness = self.shard.steps - pulled.steps
            self._observer.on_applied(Applied(self.task.number, worker, push.batches, push.report, staleness))
        if worker in self.pushes:
            self.pushes[worker] += 1
            self.max_lead = max(self.max_lead, self.lead(worker))
        return pulled.found

    def update(self, found: list[Found], update: Update, stale: int = 0) -> None:
        rates, factor = self.task.rates, rate_factor(self.settings.schedule, self.shard.steps)
        table_rates = rates.tables * update.rate_shares * np.float32(factor)
        if self._changing.size < len(self._unpacked):
            update = update._replace(dense=self._changing.unpack(update.dense, self._unpacked))
        self.change_weights(found, update, rates.dense * factor, table_rates, stale)
        if rates.dense:  # a rate of 0 freezes what is served too
            self.shard.dense.update_average(update, self.shard.steps)
        self.shard.dense.buffers = update.buffers.copy()
        self.shard.steps += update.steps
        self._updates += 1

    def discard(self, worker: int, push: Push) -> None:
        del self._pulled[worker, push.ticket]

    def lead(self, worker: int) -> int:
        """How many pushes the worker is ahead of the slowest."""
        return self.pushes[worker] - min(self.pushes.values())

    def should_pause(self) -> bool:
        due = self._pause_at is not None and self.shard.steps >= self._pause_at
        is_wanted = self._observer is not None and self._observer.wants_pause()
        return self.task.may_pause and (due or is_wanted)

    def answer(self, pending: PendingStep, pause: bool) -> None:
        worker, _, pull = pending.step
        if pull is None:  # the worker has no more data
            self.pushes.pop(worker, None)
            pending.answer.set_result(None)
            return
        found, dense, steps = self.shard.sparse.find(pull.keys), self.shard.dense, self.shard.steps
        self._pulled[worker, pull.ticket] = _Pulled(found, steps, self._updates, dense.buffers)
        keys, absent = self.read_keys(found), [each.rows == ABSENT for each in found]
        counts, workers = self.shard.sparse.counts(found), len(self.pushes)
        shows = self.shard.sparse.shows(found) if pull.with_shows else []
        net = dense.average if self.task.uses_average else dense.weights
        net = net.copy() if pull.whole_net else self._changing.pack(net)
        weights = Weights(keys, counts, net, dense.buffers, steps, workers, pause, absent, shows)
        pending.answer.set_result(weights)
