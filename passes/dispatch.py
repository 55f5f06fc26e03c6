"""Hands a task's splits to the workers, and hands them out again when a worker has died."""

import contextlib
from collections import deque
from itertools import count

from passes.cluster import Cluster
from passes.ledger import Ledger
from ps_trainer.data.splits import Split
from ps_trainer.wire.messages import (
    DONE,
    Assignment,
    Begin,
    GetProgress,
    NextSplit,
    Positions,
    Progress,
    Push,
    Task,
    Work,
)
from ps_trainer.wire.transport import Handlers, TransportError


class Dispatcher:
    def __init__(self, cluster: Cluster, fixed_order: bool) -> None:
        self.task_numbers = count()
        self._cluster, self._fixed_order = cluster, fixed_order
        self._queue: deque[Assignment] = deque()
        self._ledger: Ledger | None = None

    def handlers(self) -> Handlers:
        return {NextSplit: self._next_split}

    def count(self, worker: int, push: Push, staleness: int) -> None:
        if self._ledger:
            self._ledger.count(worker, push, staleness)

    def run(
        self, task: Task, splits: list[Split], ledger: Ledger, pause_after_steps: int | None = None
    ) -> bool:
        """Goes on from the ledger's positions. True when all is done, False at a pause.

        Either way no call is under way, and all servers stand at the same positions.
        """
        self._ledger, positions = ledger, dict(ledger.positions)
        while todo := unfinished(splits, positions):
            interrupted = not self._sweep(task, todo, positions, ledger, pause_after_steps)
            progress: list[Progress] = self._cluster.ask_servers(GetProgress())
            ledger.max_lead, ledger.steps = max(ledger.max_lead, progress[0].max_lead), progress[0].steps
            positions = lowest([each.positions for each in progress])
            if not interrupted and all(each.positions == positions for each in progress):
                return not unfinished(splits, positions)
        return True

    def _sweep(
        self, task: Task, todo: list[Assignment], positions: Positions, ledger: Ledger, pause: int | None
    ) -> bool:
        """False if a worker died. A new generation is then formed."""
        shares, rest = share_out(todo, self._cluster.workers, self._fixed_order and task.learn)
        self._queue = deque(rest)
        self._cluster.ask_servers(Begin(task, positions, list(shares), pause))
        work = {worker: Work(task, share, bool(rest), len(shares)) for worker, share in shares.items()}
        try:
            efforts = self._cluster.ask_workers(work)
        except TransportError as error:
            self._cluster.form(after=error)
            return False
        for worker, effort in efforts.items():
            ledger.add_effort(worker, effort)
        return True

    def _next_split(self, _: NextSplit) -> Assignment | None:
        with contextlib.suppress(IndexError):
            return self._queue.popleft()
        return None


def unfinished(splits: list[Split], positions: Positions) -> list[Assignment]:
    todo = (Assignment(number, split, positions.get(number, 0)) for number, split in enumerate(splits))
    return [each for each in todo if each.position != DONE]


def share_out(
    todo: list[Assignment], workers: int, fixed: bool
) -> tuple[dict[int, list[Assignment]], list[Assignment]]:
    """What each worker gets at once, and what is left for whoever asks first."""
    if not fixed:
        return {worker: [each] for worker, each in enumerate(todo[:workers])}, todo[workers:]
    shares: dict[int, list[Assignment]] = {}
    for each in todo:
        shares.setdefault(each.number % workers, []).append(each)
    return shares, []


def lowest(positions: list[Positions]) -> Positions:
    """A split that some server has not heard of is at its start."""
    everywhere = set(positions[0]).intersection(*positions)
    return {split: min(each[split] for each in positions) for split in everywhere}
