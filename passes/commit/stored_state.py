"""How a checkpoint stores the `TrainerState`: as JSON in its manifest, and the tallies as arrays.

The keys here are the format, so they stay as they are when a field gets another name.
"""

from collections import Counter
from typing import Any

import numpy as np

from passes.commit.dense_net import Arrays
from passes.execution.totals import TaskTotals
from passes.guard import GuardState
from passes.inputs.late import TrainedPartition
from passes.state import PassProgress, TrainerState
from ps_trainer.clock import Pass
from ps_trainer.config import Config
from ps_trainer.data.rows import BadRow
from ps_trainer.metrics.drift import FeatureHistory
from ps_trainer.metrics.scorecard import Scorecard, prefixed, under
from ps_trainer.table.stats import Baseline


def write_state(state: TrainerState) -> tuple[dict[str, Any], Arrays]:
    guard, progress = state.guard, state.progress
    stored = {
        "day": state.day,
        "steps": state.steps,
        "lr_factor": state.lr_factor,
        "guard": {
            "recent_aucs": guard.recent_aucs,
            "judged": guard.judged,
            "held": guard.held,
            "trained": guard.trained,
        },
        "best_holdout": state.best_holdout,
        "passes_since_best": state.passes_since_best,
        "seen_until": state.seen_until,
        "baseline": state.baseline.to_json(),
        "unfinished": progress and _write_progress(progress),
        "partitions": {
            path: {"start": each.start, "end": each.end, "pass": each.pass_, "sizes": each.sizes}
            for path, each in state.partitions.items()
        },
    }
    arrays = prefixed("day/", state.day_scorecard.to_arrays()) | prefixed(
        "features/", state.features.to_arrays()
    )
    return stored, arrays | prefixed("pass/", progress.totals.scorecard.to_arrays() if progress else {})


def read_state(config: Config, stored: dict[str, Any], arrays: Arrays) -> TrainerState:
    """With no `arrays`, the tallies start empty."""
    guard, progress = stored["guard"], stored["unfinished"]
    features = FeatureHistory(config.data)
    if own := under("features/", arrays):
        features.load_arrays(own)
    return TrainerState(
        features=features,
        baseline=Baseline.from_json(stored.get("baseline"), config.choices.half_lives),
        day_scorecard=_read_scorecard(config, "day/", arrays),
        day=stored["day"],
        steps=stored["steps"],
        lr_factor=stored["lr_factor"],
        guard=GuardState(tuple(guard["recent_aucs"]), guard["judged"], guard["held"], guard["trained"]),
        best_holdout=stored["best_holdout"],
        passes_since_best=stored["passes_since_best"],
        seen_until=stored.get("seen_until", 0),
        progress=progress and _read_progress(progress, _read_scorecard(config, "pass/", arrays)),
        partitions={
            path: TrainedPartition(each["start"], each["end"], Pass(*each["pass"]), each["sizes"])
            for path, each in stored.get("partitions", {}).items()
        },
    )


def _write_progress(progress: PassProgress) -> dict[str, Any]:
    return {
        "ledger": _write_totals(progress.totals),
        "later_phases": [[name, _write_totals(totals)] for name, totals in progress.later.items()],
        "pin": progress.plan_digest,
        "before": progress.before,
        "prediction_files": progress.prediction_files,
    }


def _read_progress(stored: dict[str, Any], scorecard: Scorecard) -> PassProgress:
    totals = _read_totals(stored["ledger"], scorecard)
    later = {name: _read_totals(each, scorecard.emptied()) for name, each in stored.get("later_phases", ())}
    return PassProgress(totals, stored["pin"], stored["before"], stored["prediction_files"], later)


def _write_totals(totals: TaskTotals) -> dict[str, Any]:
    return {
        "positions": sorted(totals.positions.items()),
        "rows": totals.rows,
        "left_out": dict(totals.left_out),
        "label_sums": totals.label_sums.tolist(),
        "bad_samples": [[row.path, row.line, row.reason] for row in totals.bad_samples],
    }


def _read_totals(stored: dict[str, Any], scorecard: Scorecard) -> TaskTotals:
    return TaskTotals(
        scorecard,
        positions=dict(stored["positions"]),
        rows=stored["rows"],
        left_out=Counter(stored["left_out"]),
        label_sums=np.array(stored.get("label_sums", [0.0] * 3)),
        bad_samples=[BadRow(path=path, line=line, reason=why) for path, line, why in stored["bad_samples"]],
    )


def _read_scorecard(config: Config, prefix: str, arrays: Arrays) -> Scorecard:
    scorecard = Scorecard(config)
    if own := under(prefix, arrays):
        scorecard.load_arrays(own)
    return scorecard
