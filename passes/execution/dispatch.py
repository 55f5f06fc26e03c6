"""Hands a task's splits to the workers, counts what they push, and starts again when one of them has died."""

from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any, NamedTuple

import numpy as np

from passes.execution.cluster import Cluster
from passes.execution.dense_placement import Shares
from passes.execution.totals import TaskTotals
from ps_trainer import progress
from ps_trainer.data.splits import Split
from ps_trainer.errors import Failure
from ps_trainer.wire.messages import (
    DONE,
    Applied,
    Assignment,
    Begin,
    DenseSlice,
    GetProgress,
    NextSplit,
    Positions,
    Rehearse,
    ServerProgress,
    Task,
    Work,
)
from ps_trainer.wire.transport import Call, Handlers, TransportError

_POLL_SECONDS = 0.5


class _SplitWanted(NamedTuple):
    task: int
    answer: Future


_Event = _SplitWanted | Call | Failure


class Dispatcher:
    """Other threads only queue events, and the pass loop's thread handles them in order.

    A server therefore never waits for a tally or for an upload of predictions. If the pass loop falls behind,
    workers wait for their next split, which bounds the queue.
    """

    def __init__(self, cluster: Cluster) -> None:
        self._cluster, self._strategy = cluster, cluster.strategy
        self._events: SimpleQueue[_Event] = SimpleQueue()
        self._applied: deque[Applied] = deque()
        self._unassigned: deque[Assignment] = deque()

    def handlers(self) -> Handlers:
        return {NextSplit: self._on_next_split}

    def on_applied(self, push: Applied) -> None:
        """Queues a push to be counted. The pass loop polls, since waking it costs more than the counting."""
        self._applied.append(_copied(push))

    def fail(self, error: Failure) -> None:
        """Ends the task that is under way, or else the next, with an error from another thread."""
        self._events.put(error)

    def run(
        self, task: Task, splits: list[Split], totals: TaskTotals, pause_after: int | None = None
    ) -> bool:
        """Runs a task from `totals.positions`, for about `pause_after` steps. Returns whether it is done.

        When it returns, no call is under way, and all servers are at the same positions.
        """
        positions, by_server = dict(totals.positions), list[Positions]()
        while todo := unfinished(splits, positions, by_server):
            shares, rest = share_out(
                todo,
                self._cluster.workers,
                totals.last_splits,
                fixed=self._strategy.fixed_order and task.learn,
            )
            totals.workers = max(totals.workers, self._cluster.workers)
            self._cluster.ask_servers(Begin(task, positions, list(shares), pause_after))
            if task.learn:
                shares = self._cluster.dense.training_shares(shares, self._cluster.workers)
            survived = self._run_workers(task, shares, rest, totals)
            servers: list[ServerProgress] = self._cluster.ask_servers(GetProgress())
            self._unassigned.clear()
            while not self._events.empty():
                self._handle(self._events.get(), task)
            self._count_pushes(task, totals)
            totals.max_lead, totals.steps = max(totals.max_lead, servers[0].max_lead), servers[0].steps
            positions = lowest(by_server := [each.positions for each in servers])
            if survived and all(each == positions for each in by_server):
                return not unfinished(splits, positions)
        return True

    def ask_worker(self, request: Rehearse, task: Task) -> DenseSlice:
        """The request changes nothing on the servers, so it is sent again if its worker dies."""
        while True:
            try:
                call = self._cluster.start_work(0, request)
                call.when_done(self._events.put)
                while (event := self._next_event(lambda: None)) is not call:
                    self._handle(event, task)
                return call.answer()
            except TransportError as error:
                self._cluster.form(after=error)

    def _run_workers(self, task: Task, shares: Shares, rest: list[Assignment], totals: TaskTotals) -> bool:
        """Returns False if a worker died, once a new generation is formed."""
        self._unassigned, working = deque(rest), dict[Call, int]()
        failure = None
        try:
            for worker, share in shares.items():
                call = self._cluster.start_work(worker, Work(task, share, bool(rest)))
                working[call] = worker
                call.when_done(self._events.put)
            while working:
                event = self._next_event(partial(self._count_pushes, task, totals))
                if isinstance(event, Call) and event in working:
                    try:
                        totals.add_work(working.pop(event), event.answer())
                    except Failure as error:
                        # In training, the other workers may be waiting for the failed one. After scoring the
                        # job may go on, so they must finish first, or their steps would reach the next task.
                        if task.learn:
                            raise
                        failure = failure or error
                        self._unassigned.clear()
                else:
                    self._handle(event, task)
        except TransportError as error:
            self._cluster.form(after=error)
            return False
        if failure:
            raise failure
        return True

    def _next_event(self, meanwhile: Callable[[], None]) -> _Event:
        """A call to a host that has dropped off the network never fails, so the supervisor is asked too."""
        while True:
            meanwhile()
            with suppress(Empty), progress.waiting():
                return self._events.get(timeout=_POLL_SECONDS)
            if self._cluster.supervisor.is_outdated:
                raise TransportError("the workers have been replaced")

    def _count_pushes(self, task: Task, totals: TaskTotals) -> None:
        """Counts the queued pushes of this task, and drops any that a failed task left behind."""
        for _ in range(len(self._applied)):
            if (push := self._applied.popleft()).task == task.number:
                totals.add_push(push)

    def _handle(self, event: _Event, task: Task) -> None:
        if isinstance(event, Failure):
            raise event
        if isinstance(event, _SplitWanted):
            has_more = event.task == task.number and self._unassigned
            event.answer.set_result(self._unassigned.popleft() if has_more else None)

    def _on_next_split(self, request: NextSplit) -> Future:
        wanted = _SplitWanted(request.task, Future())
        self._events.put(wanted)
        return wanted.answer


def _copied(value: Any) -> Any:
    """Copies a message's arrays. They are views that would keep the whole packet in memory."""
    if isinstance(value, tuple) and hasattr(value, "_make"):
        return value._make(map(_copied, value))
    return value.copy() if isinstance(value, np.ndarray) else value


def unfinished(
    splits: list[Split], positions: Positions, by_server: Sequence[Positions] = ()
) -> list[Assignment]:
    todo = (
        Assignment(number, split, positions.get(number, 0), tuple(each.get(number, 0) for each in by_server))
        for number, split in enumerate(splits)
    )
    return [each for each in todo if each.position != DONE]


def share_out(
    todo: list[Assignment], workers: int, last_splits: dict[int, int], *, fixed: bool
) -> tuple[Shares, list[Assignment]]:
    """Returns each worker's first splits, and the remaining splits, which go to whoever asks first."""
    shares: Shares = {}
    if fixed:
        for each in todo:
            shares.setdefault(each.number % workers, []).append(each)
        return shares, []
    rest = {each.number: each for each in todo}
    for worker, number in last_splits.items():
        if number in rest and worker < workers:  # the worker that paused in this split still has it open
            shares[worker] = [rest.pop(number)]
    for worker in range(workers):
        if rest and worker not in shares:
            shares[worker] = [rest.pop(next(iter(rest)))]
    return shares, list(rest.values())


def lowest(positions: list[Positions]) -> Positions:
    """Each split's lowest position on any server. A split that one of them lacks is at its start."""
    everywhere = set(positions[0]).intersection(*positions)
    return {split: min(each[split] for each in positions) for split in everywhere}
