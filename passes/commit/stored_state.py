"""How a checkpoint stores the `TrainerState`: as JSON in its manifest, and the tallies as arrays.

The field names of these structs are the format. Each is filled from the attribute of the same name.
"""

from collections import Counter
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import asdict

from passes.execution.totals import TaskTotals
from passes.guard import GuardState
from passes.inputs.late import TrainedPartition
from passes.state import PassProgress, TrainerState
from ps_trainer.arrays import Arrays
from ps_trainer.data.rows import BadRow
from ps_trainer.metrics.drift import FeatureHistory
from ps_trainer.metrics.scorecard import Scorecard, prefixed, under
from ps_trainer.spec import ModelSpec
from ps_trainer.store.snapshot import Manifest


class StoredTotals(Struct):
    positions: dict[int, int]
    rows: int
    left_out: dict[str, int]
    label_sums: list[float]
    bad_samples: list[BadRow]

    def load(self, scorecard: Scorecard) -> TaskTotals:
        fields: dict[str, Any] = asdict(self) | {"left_out": Counter(self.left_out)}
        return TaskTotals(scorecard, **fields)


class StoredProgress(Struct):
    totals: StoredTotals
    plan_digest: str
    before: dict[str, Any] | None
    prediction_files: int
    later: dict[str, StoredTotals]

    def load(self, scorecard: Scorecard) -> PassProgress:
        later = {name: each.load(scorecard.emptied()) for name, each in self.later.items()}
        return PassProgress(
            self.totals.load(scorecard), self.plan_digest, self.before, self.prediction_files, later
        )


class StoredState(Struct):
    day: str
    steps: int
    lr_factor: float
    guard: GuardState
    best_holdout: dict[str, Any] | None
    passes_since_best: int
    seen_until: int
    partitions: dict[str, TrainedPartition]
    progress: StoredProgress | None


class StoredSetup(Struct):
    """What the job that wrote a checkpoint was set to, as far as the next one has to know."""

    layout: str  # a digest of the settings that an incremental checkpoint must share with its parent
    optimizer: str  # the dense one, whose state the checkpoint holds
    guard_label: str | None


def write_state(state: TrainerState, setup: StoredSetup) -> tuple[dict[str, Any], Arrays]:
    stored = msgspec.to_builtins(msgspec.convert(state, StoredState, from_attributes=True))
    arrays = prefixed("day/", state.day_scorecard.to_arrays()) | prefixed(
        "features/", state.features.to_arrays()
    )
    if state.progress:
        arrays |= prefixed("pass/", state.progress.totals.scorecard.to_arrays())
    return stored | asdict(setup), arrays


def read_setup(checkpoint: Manifest) -> StoredSetup:
    return msgspec.convert(checkpoint.state, StoredSetup)


def read_state(spec: ModelSpec, checkpoint: Manifest, arrays: Arrays) -> TrainerState:
    """With no `arrays`, the tallies start empty."""
    stored = msgspec.convert(checkpoint.state, StoredState, str_keys=True)
    state, of_pass = TrainerState.new(spec), Scorecard(spec.data)
    tallies: dict[str, Scorecard | FeatureHistory] = {
        "day/": state.day_scorecard,
        "features/": state.features,
        "pass/": of_pass,
    }
    for prefix, tally in tallies.items():
        if own := under(prefix, arrays):
            tally.load_arrays(own)
    vars(state).update(asdict(stored), progress=stored.progress and stored.progress.load(of_pass))
    state.baseline = checkpoint.read_baseline().carried_to(spec.half_lives)
    return state
