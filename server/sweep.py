"""A server's books for one task, and the interface of a strategy: when to apply, and when to answer."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable
from concurrent.futures import Future
from typing import NamedTuple

from ps_trainer.config.training import TrainSettings
from ps_trainer.wire.messages import Begin, Push, Step, Weights
from server.shard import Found, Shard


class Observer(NamedTuple):
    """The pass loop, as server 0 sees it."""

    count_push: Callable[[int, Push, int], None]  # takes the worker, its push, and the push's staleness
    stopping: threading.Event


class Call(NamedTuple):
    step: Step
    answer: Future


class _Pulled(NamedTuple):
    found: list[Found]
    steps: int


class Sweep(ABC):
    def __init__(
        self, shard: Shard, begin: Begin, settings: TrainSettings, observer: Observer | None
    ) -> None:
        self.shard, self.task, self.settings = shard, begin.task, settings
        self.positions = dict(begin.positions)
        self.pushes = dict.fromkeys(begin.workers, 0)  # of the workers that still have data
        self.max_lead = 0
        self.waiting: list[Call] = []
        self._observer = observer
        self._pulled: dict[tuple[int, int], _Pulled] = {}
        self._pause_at = begin.pause_after_steps and shard.steps + begin.pause_after_steps

    @abstractmethod
    def accept(self, call: Call) -> None:
        """Sees to it that the call's push is settled and the call answered, now or during a later call."""

    def settle(self, step: Step, push: Push) -> list[Found]:
        """Moves the positions past a push and has it counted. Returns the keys that it is for."""
        pulled = self._pulled.pop((step.worker, push.ticket))
        self.positions.update((span.split, span.stop) for span in push.spans)
        if self._observer:
            self._observer.count_push(step.worker, push, self.shard.steps - pulled.steps)
        if step.worker in self.pushes:
            self.pushes[step.worker] += 1
            self.max_lead = max(self.max_lead, self.lead(step.worker))
        return pulled.found

    def apply(self, step: Step, push: Push) -> None:
        found = self.settle(step, push)
        if push.update:
            self.shard.apply(self.task, found, push.update)

    def discard(self, step: Step, push: Push) -> None:
        del self._pulled[step.worker, push.ticket]

    def lead(self, worker: int) -> int:
        return self.pushes[worker] - min(self.pushes.values())

    def should_pause(self) -> bool:
        due = self._pause_at is not None and self.shard.steps >= self._pause_at
        return self.task.may_pause and (
            due or (self._observer is not None and self._observer.stopping.is_set())
        )

    def answer(self, call: Call, pause: bool) -> None:
        worker, _, pull = call.step
        if pull is None:
            self.pushes.pop(worker, None)
            call.answer.set_result(None)
            return
        found = self.shard.find(pull.keys)
        self._pulled[worker, pull.ticket] = _Pulled(found, self.shard.steps)
        call.answer.set_result(Weights(*self.shard.read(pull, found), self.shard.steps, pause))
