"""The account of one task's rows. Server 0 adds each push to it exactly once."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from passes.predictions import Predictions
from ps_trainer.config import Config
from ps_trainer.data.rows import BadRow
from ps_trainer.metrics.tally import Tally
from ps_trainer.wire.messages import DONE, Effort, Positions, Probe, Push

MOST_BAD_SAMPLES = 100


def new_tally(config: Config) -> Tally:
    return Tally(config.data.label, config.train.regression)


@dataclass
class Ledger:
    tally: Tally
    predictions: Predictions | None = None
    positions: Positions = field(default_factory=dict)
    rows: int = 0
    left_out: Counter[str] = field(default_factory=Counter)
    bad_samples: list[BadRow] = field(default_factory=list)
    probe: Probe | None = None
    # How the work went. A checkpoint does not keep these.
    worker_rows: Counter[int] = field(default_factory=Counter)
    worker_seconds: dict[int, float] = field(default_factory=dict)
    bytes_sent: int = 0
    pushes: int = 0
    staleness_sum: int = 0
    staleness_max: int = 0
    max_lead: int = 0
    steps: int = 0  # of the whole job, after the last push

    def count(self, worker: int, push: Push, staleness: int) -> None:
        assert push.report, "server 0 gets the report of every push"
        rows, left_out, bad_samples, scored, self.probe = push.report
        self.positions.update((span.split, span.stop) for span in push.spans)
        self.rows += rows
        self.worker_rows[worker] += rows
        self.pushes += 1
        self.staleness_sum += staleness
        self.staleness_max = max(self.staleness_max, staleness)
        if left_out:
            self.left_out.update(left_out)
            self.bad_samples = sorted(self.bad_samples + bad_samples)[:MOST_BAD_SAMPLES]
        if scored:
            self.tally.add(scored.labels, scored.scores, scored.weights)
            if self.predictions:
                self.predictions.add(scored)

    def add_effort(self, worker: int, effort: Effort) -> None:
        self.worker_seconds[worker] = self.worker_seconds.get(worker, 0) + effort.seconds
        self.bytes_sent += effort.bytes_sent

    def is_done(self, split: int) -> bool:
        return self.positions.get(split) == DONE

    def to_json(self) -> dict[str, Any]:
        return {
            "positions": sorted(self.positions.items()),
            "rows": self.rows,
            "left_out": dict(self.left_out),
            "bad_samples": self.bad_samples,
        }

    @classmethod
    def from_json(cls, stored: dict[str, Any], tally: Tally) -> "Ledger":
        return cls(
            tally,
            positions=dict(stored["positions"]),
            rows=stored["rows"],
            left_out=Counter(stored["left_out"]),
            bad_samples=[BadRow(*sample) for sample in stored["bad_samples"]],
        )
