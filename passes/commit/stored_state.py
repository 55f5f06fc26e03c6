"""How a checkpoint stores the `TrainerState`: as JSON in its manifest, and the tallies as arrays.

The field names of these structs are the format. Each is filled from the attribute of the same name.
"""

import json
import zlib
from collections import Counter
from dataclasses import replace
from typing import Any

import msgspec
import numpy as np
from msgspec import Struct
from msgspec.structs import asdict

from passes.execution.totals import TaskTotals
from passes.guard.verdict import GuardState
from passes.inputs.trained import TrainedPartition, TrainedPartitions, split_for_storage
from passes.state import PassProgress, TrainerState
from ps_trainer.arrays import Arrays
from ps_trainer.data.rows import BadRow
from ps_trainer.metrics.scorecard import Scorecard, prefixed, under
from ps_trainer.spec import DataSpec, ModelSpec
from ps_trainer.store.snapshot import Manifest

PARTITIONS = "partitions"
"""The role of the file with the trained partitions that the manifest has no room for."""


class StoredTotals(Struct):
    positions: dict[int, int]
    rows: int
    left_out: dict[str, int]
    label_sums: list[float]
    bad_samples: list[BadRow]
    classes: dict[str, int] = {}

    def load(self, scorecard: Scorecard) -> TaskTotals:
        fields: dict[str, Any] = asdict(self)
        fields |= {"left_out": Counter(self.left_out), "classes": Counter(self.classes)}
        return TaskTotals(scorecard, **fields)


class StoredProgress(Struct):
    totals: StoredTotals
    plan_digest: str
    before: dict[str, dict[str, Any]]
    prediction_files: int
    doubted: tuple[str, ...]
    later: dict[str, StoredTotals]

    def load(self, data: DataSpec, arrays: Arrays) -> PassProgress:
        totals = self.totals.load(_scorecard(data, under("pass/", arrays)))
        later = {
            name: each.load(_scorecard(data, under(f"later/{number}/", arrays)))
            for number, (name, each) in enumerate(self.later.items())
        }
        sample = _scorecard(data, own) if (own := under("sample/", arrays)) else None
        return PassProgress(
            totals, self.plan_digest, self.before, sample, self.prediction_files, self.doubted, later
        )


class StoredState(Struct):
    day: str
    steps: int
    lr_factor: float
    guard: GuardState
    best_holdout: dict[str, Any] | None
    passes_since_best: int
    holdout_digest: str | None
    seen_until: int
    partitions: dict[str, TrainedPartition]
    progress: StoredProgress | None
    remembers: bool


class StoredSetup(Struct):
    """What the job that wrote a checkpoint was set to, as far as the next one has to know."""

    layout: str  # a digest of the settings that an incremental checkpoint must share with its parent
    optimizer: str  # the dense one, whose state the checkpoint holds


def write_state(state: TrainerState, setup: StoredSetup) -> tuple[dict[str, Any], Arrays]:
    state = replace(state, partitions=split_for_storage(state.partitions)[1])
    stored = msgspec.to_builtins(msgspec.convert(state, StoredState, from_attributes=True))
    arrays = prefixed("day/", state.day_scorecard.to_arrays()) | prefixed(
        "features/", state.features.to_arrays()
    )
    if state.progress:
        arrays |= prefixed("pass/", state.progress.totals.scorecard.to_arrays())
        if state.progress.sample:
            arrays |= prefixed("sample/", state.progress.sample.to_arrays())
        for number, totals in enumerate(state.progress.later.values()):
            arrays |= prefixed(f"later/{number}/", totals.scorecard.to_arrays())
    return stored | asdict(setup) | {"recent_rows": len(state.recent)}, arrays


def write_partitions(state: TrainerState) -> dict[str, Arrays]:
    """The file by its role, if any. A restore reads every manifest of a chain, but only the last of these."""
    if not (earlier := split_for_storage(state.partitions)[0]):
        return {}
    packed = zlib.compress(json.dumps(msgspec.to_builtins(earlier)).encode(), level=1)
    return {PARTITIONS: {"earlier": np.frombuffer(packed, np.uint8)}}


def read_partitions(in_manifest: TrainedPartitions, arrays: Arrays | None) -> TrainedPartitions:
    if not arrays:
        return in_manifest
    earlier = msgspec.convert(json.loads(zlib.decompress(arrays["earlier"].tobytes())), TrainedPartitions)
    return dict(sorted((earlier | in_manifest).items(), key=lambda item: item[1].start))


def read_setup(checkpoint: Manifest) -> StoredSetup:
    return msgspec.convert(checkpoint.state, StoredSetup)


def read_state(spec: ModelSpec, checkpoint: Manifest, arrays: Arrays) -> TrainerState:
    """With no `arrays`, the tallies start empty."""
    stored = msgspec.convert(checkpoint.state, StoredState, str_keys=True)
    state = TrainerState.new(spec)
    vars(state).update(asdict(stored), progress=stored.progress and stored.progress.load(spec.data, arrays))
    state.day_scorecard = _scorecard(spec.data, under("day/", arrays))
    if features := under("features/", arrays):
        state.features.load_arrays(features)
    state.baseline = checkpoint.read_baseline().carried_to(spec.half_lives)
    return state


def _scorecard(data: DataSpec, arrays: Arrays) -> Scorecard:
    scorecard = Scorecard(data)
    if arrays:
        scorecard.load_arrays(arrays)
    return scorecard
