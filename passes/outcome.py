"""Gathers the results of one pass, and makes its summary for the log and the history."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from passes.guard.verdict import Hold
from passes.inputs.plan import Plan
from passes.schedule import Due, is_closing
from passes.state import PassProgress, TrainerState
from ps_trainer.clock import Pass
from ps_trainer.config import Config
from ps_trainer.metrics.scorecard import Scorecard
from ps_trainer.wire.messages import Usage


@dataclass
class Outcome:
    pass_: Pass
    due: Due
    skipped: str | None
    missing: list[str] = field(default_factory=list)
    late_files: list[str] = field(default_factory=list)
    usage: list[Usage] = field(default_factory=list)  # by server
    features: dict[str, dict[str, Any]] = field(default_factory=dict)
    scorecard: Scorecard | None = None  # of the metrics that are reported
    unhealthy: str | None = None  # what the guard found in this pass
    holdout: dict[str, Any] | None = None
    best: bool = False
    published: bool = False
    seconds: dict[str, float] = field(default_factory=lambda: {"wait": 0.0, "train": 0.0, "save": 0.0})

    @contextmanager
    def timing(self, activity: str) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self.seconds[activity] += time.perf_counter() - started

    def summary(self, config: Config, trained: PassProgress, state: TrainerState) -> dict[str, Any]:
        totals = trained.totals
        workers, threshold = range(totals.workers), config.monitor.threshold
        closing, hold = is_closing(config.passes, self.pass_), state.guard.hold
        phases = {
            name: {"rows": each.rows, "left_out": dict(+each.left_out)}
            for name, each in zip(config.phases, trained.phases, strict=True)
        }
        return {
            "day": self.pass_.day,
            "pass": self.pass_.number,
            "start": self.pass_.start,
            "end": self.pass_.end,
            "finished_at": time.time(),
            **(self.scorecard or totals.scorecard).summary(threshold),
            "rows": totals.rows,
            "bad_rows": totals.left_out["bad"],
            "left_out": dict(+totals.left_out),  # + drops counts of zero
            **({"phases": phases} if config.train.phases else {}),
            "keys": sum(server.keys for server in self.usage),
            "evicted": sum(server.evicted for server in self.usage),
            "memory_bytes": sum(server.memory_bytes for server in self.usage),
            **{f"{activity}_seconds": seconds for activity, seconds in self.seconds.items()},
            "write_seconds": 0.0,  # filled in when the background write ends
            "published": self.published,
            "checkpointed": self.due.checkpoint,
            "skipped": self.skipped,
            "missing": self.missing,
            "late_files": self.late_files,
            "staleness": {"mean": totals.staleness_sum / max(1, totals.pushes), "max": totals.staleness_max},
            "max_lead": totals.max_lead,
            "bytes_sent": totals.bytes_sent,
            "workers": {
                "rows": _spread([totals.worker_rows[worker] for worker in workers]),
                "seconds": _spread([totals.worker_seconds.get(worker, 0.0) for worker in workers]),
            },
            "steps": state.steps,
            "lr_factor": state.lr_factor,
            "unhealthy": self.unhealthy,
            "held": hold and _explain(hold),
            "acceptable": bool(hold and hold.acceptable),
            "seen_before": self.pass_.start < state.seen_until,
            "features": self.features,
            "holdout": self.holdout,
            "day_metrics": state.day_scorecard.summary(threshold) if closing else None,
        }


def reported_scorecard(plan: Plan, trained: PassProgress, served: dict[str, Scorecard]) -> Scorecard:
    """By default that of the model that was served when the pass began, on the first phase's sample."""
    whole, first = trained.totals.scorecard, plan.phases[0]
    if plan.config.train.score != "served" or not (sample := served.get(first.name) or trained.sample):
        return whole
    if first.sampled_share < 1:
        sample.scale_to(whole)
    return sample


def _explain(hold: Hold) -> str:
    if hold.recovering:
        return f"the model is still worse than the served one, after this: {hold.reason}"
    return hold.reason + "; if that is real, run `ps-trainer accept OUTPUT`" * hold.acceptable


def _spread(values: list[float]) -> dict[str, float]:
    return {"min": min(values), "mean": sum(values) / len(values), "max": max(values)}
