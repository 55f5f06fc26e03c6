"""A config, summaries and commits as the pass loop would make them, without training anything."""

import os
from datetime import datetime
from typing import Any

from ps_trainer.clock import Pass, to_minute
from ps_trainer.config import Config
from ps_trainer.store.donefile import Donefile, Record, Ref
from ps_trainer.store.history import History
from ps_trainer.store.lease import Lease
from ps_trainer.store.output import Output

START = to_minute(datetime(2024, 1, 1))
METRICS = {
    "rows": 9000,
    "auc": 0.7431,
    "logloss": 0.4609,
    "pr_auc": 0.5,
    "rmse": 0.39,
    "mae": 0.3,
    "actual_rate": 0.2,
    "predicted_rate": 0.22,
}
NO_METRICS = {**dict.fromkeys(METRICS), "rows": 0}
FEATURES = {"user": {"coverage": 1.0, "unknown": 0.25, "drift": 0.0, "empty": False}}


def configure(output: object, timezone: str = "UTC", **more: Any) -> Config:
    data = {"path": "data/%Y%m%d/%H", "label": "click", "sparse": ["user"], **more.pop("data", {})}
    return Config(output=str(output), passes={"days": "20240101+", "timezone": timezone}, data=data, **more)


def hour(index: int) -> Pass:
    return Pass(START + 60 * index, START + 60 * (index + 1), 60)


def summary(pass_: Pass, **changes: Any) -> dict[str, Any]:
    return {
        "day": pass_.day,
        "pass": pass_.number,
        "start": pass_.start,
        "end": pass_.end,
        "finished_at": 1.7e9 + pass_.end - START,
        **METRICS,
        **dict.fromkeys(("skipped", "unhealthy", "held", "holdout", "day_metrics")),
        "bad_rows": 0,
        "left_out": {},
        "missing": [],
        "features": FEATURES,
        "keys": 120_000,
        "evicted": 0,
        "memory_bytes": 300_000_000,
        "steps": pass_.end - START,
        "lr_factor": 1.0,
        "wait_seconds": 0.0,
        "train_seconds": 0.5,
        "save_seconds": 0.02,
        "write_seconds": 0.0,
        "seen_before": False,
        "published": True,
        "checkpointed": True,
        **changes,
    }


def commit(output: Output, summaries: list[dict[str, Any]], through: Pass, **fields: Any) -> None:
    """Writes the history, and one record that covers it as far as `through`."""
    with Lease(output, "job", os.getpid()) as lease:
        history = History(output)
        for each in summaries:
            history.append(each)
        history.sync()
        pointers = {
            "checkpoint": Ref("checkpoints/a", "0", through),
            "dump": Ref("inference/a", "0", through),
        }
        Donefile(output).append(Record(day=through.day, through=through, **pointers | fields), lease)
