"""What one pass came to, gathered as it goes, and its summary for the log and the history."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from passes.ledger import Ledger
from passes.schedule import Due, is_closing
from passes.standing import Standing
from ps_trainer.clock import Pass
from ps_trainer.config import Config
from ps_trainer.wire.messages import Usage


@dataclass
class Outcome:
    pass_: Pass
    due: Due
    skipped: str | None
    missing: list[str] = field(default_factory=list)
    usage: list[Usage] = field(default_factory=list)  # by server
    holdout: dict[str, Any] | None = None
    best: bool = False
    published: bool = False
    seconds: dict[str, float] = field(default_factory=lambda: {"wait": 0.0, "train": 0.0, "save": 0.0})

    @contextmanager
    def timing(self, activity: str) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self.seconds[activity] += time.perf_counter() - started

    def summary(self, config: Config, ledger: Ledger, standing: Standing) -> dict[str, Any]:
        workers, threshold = range(config.cluster.workers), config.monitor.threshold
        closing = is_closing(config.passes, self.pass_)
        return {
            "day": self.pass_.day,
            "pass": self.pass_.number,
            "start": self.pass_.start,
            "end": self.pass_.end,
            "finished_at": time.time(),
            **ledger.tally.summary(threshold),
            "rows": ledger.rows,
            "bad_rows": ledger.left_out["bad"],
            "left_out": {reason: rows for reason, rows in ledger.left_out.items() if rows},
            **{name: sum(getattr(each, name) for each in self.usage) for name in Usage._fields},
            **{f"{activity}_seconds": seconds for activity, seconds in self.seconds.items()},
            "published": self.published,
            "checkpointed": self.due.checkpoint,
            "skipped": self.skipped,
            "missing": self.missing,
            "staleness": {"mean": ledger.staleness_sum / max(1, ledger.pushes), "max": ledger.staleness_max},
            "max_lead": ledger.max_lead,
            "bytes_sent": ledger.bytes_sent,
            "workers": {
                "rows": _spread([ledger.worker_rows[worker] for worker in workers]),
                "seconds": _spread([ledger.worker_seconds.get(worker, 0.0) for worker in workers]),
            },
            "steps": standing.steps,
            "lr_factor": standing.lr_factor,
            "held": standing.memory.held,
            "holdout": self.holdout,
            "day_metrics": standing.day_tally.summary(threshold) if closing else None,
        }


def _spread(values: list[float]) -> dict[str, float]:
    return {"min": min(values), "mean": sum(values) / len(values), "max": max(values)}
