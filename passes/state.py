"""What the pass loop remembers from pass to pass."""

from dataclasses import dataclass, field
from typing import Any

from passes.execution.recent_rows import RecentRows
from passes.execution.totals import TaskTotals
from passes.guard.verdict import GuardState
from passes.inputs.trained import TrainedPartitions
from ps_trainer.clock import Pass
from ps_trainer.data.erased import Erased
from ps_trainer.data.rows import Rows
from ps_trainer.metrics.drift import FeatureHistory
from ps_trainer.metrics.scorecard import Scorecard
from ps_trainer.spec import ModelSpec
from ps_trainer.table.stats import Baseline


@dataclass
class PassProgress:
    """A pass that is under way."""

    totals: TaskTotals  # of the first phase
    plan_digest: str = ""  # set once the pass has a provisional checkpoint
    # By phase and label: the metrics of a sample of its rows under the pass's starting weights.
    before: dict[str, dict[str, Any]] = field(default_factory=dict)
    sample: Scorecard | None = None  # all that was measured on the first phase's sample
    prediction_files: int = 0
    doubted: tuple[str, ...] = ()  # the phases whose labels look like nonsense, and weigh little
    later: dict[str, TaskTotals] = field(default_factory=dict)  # of the other phases that have begun

    @property
    def phases(self) -> list[TaskTotals]:
        return [self.totals, *self.later.values()]

    @property
    def rows(self) -> int:
        """Of all phases, so a row may count several times."""
        return sum(each.rows for each in self.phases)

    @property
    def steps(self) -> int:
        return max(each.steps for each in self.phases)


@dataclass
class TrainerState:
    day_scorecard: Scorecard
    features: FeatureHistory
    baseline: Baseline
    recent: RecentRows
    day: str = ""
    steps: int = 0
    lr_factor: float = 1.0  # the guard's rollbacks have multiplied the learning rates by this
    guard: GuardState = field(default_factory=GuardState)
    best_holdout: dict[str, Any] | None = None
    passes_since_best: int = 0
    holdout_digest: str | None = None  # of the held-out files that the two above are about
    seen_until: int = 0  # the minute up to which the warm start's source was trained
    remembers: bool = False  # whether the next pass adds to `recent`, which follows from the last one's size
    progress: PassProgress | None = None
    partitions: TrainedPartitions = field(default_factory=dict)  # the latest, with their trained files
    # A checkpoint stores the fields above, and the donefile's record the two below.
    finished: Pass | None = None  # the last whole pass, if there was one since the restore
    rollbacks: int = 0  # since the last healthy pass
    ids_by_value: bool = True  # stored in the spec; false for a model that was first trained without it
    added: tuple[str, ...] = ()  # stored in the spec: the columns that were added to the trained model
    added_sample: Rows | None = None  # recent values of their features; every snapshot has a file of it
    erased: Erased = field(default_factory=dict)  # the ids whose rows the current pass leaves out; not stored

    @classmethod
    def new(cls, spec: ModelSpec) -> "TrainerState":
        baseline = Baseline.empty(spec.half_lives)
        return cls(Scorecard(spec.data), FeatureHistory(spec.data), baseline, RecentRows(spec))

    def finish(self, pass_: Pass, scorecard: Scorecard) -> None:
        if self.day != pass_.day:
            self.day, self.day_scorecard = pass_.day, scorecard.emptied()
        if scorecard.rows:
            self.day_scorecard.merge(scorecard)
        self.finished = pass_
