"""What became of one task's rows. Each push that server 0 applies is added exactly once."""

from collections import Counter
from dataclasses import dataclass, field

from passes.execution.predictions import Predictions
from passes.execution.recent_rows import RowSample
from ps_trainer.data.rows import BadRow
from ps_trainer.metrics.scorecard import Scorecard
from ps_trainer.wire.messages import Applied, Positions, Probe, WorkDone

MOST_BAD_SAMPLES = 100


@dataclass
class TaskTotals:
    scorecard: Scorecard
    predictions: Predictions | None = None
    positions: Positions = field(default_factory=dict)
    rows: int = 0
    left_out: Counter[str] = field(default_factory=Counter)
    bad_samples: list[BadRow] = field(default_factory=list)
    classes: Counter[str] = field(default_factory=Counter)  # good and bad rows, by `data.classes.key`
    probe: Probe | None = None
    label_sums: list[float] = field(default_factory=lambda: [0.0] * 3)  # what the rows add to the baseline
    # Checkpoints do not store the remaining fields, most of which measure throughput and staleness.
    last_splits: dict[int, int] = field(default_factory=dict)  # by worker: the split of its latest push
    workers: int = 1  # the largest number of workers during the task
    worker_rows: Counter[int] = field(default_factory=Counter)
    worker_seconds: dict[int, float] = field(default_factory=dict)
    bytes_sent: int = 0
    pushes: int = 0
    staleness_sum: int = 0
    staleness_max: int = 0
    max_lead: int = 0
    steps: int = 0  # of the whole job, after the last push
    why_no_replay: str | None = None
    remembered: RowSample = field(default_factory=RowSample)

    def add_push(self, push: Applied) -> None:
        rows, left_out, bad_samples, counts, scored, self.probe, features, label_sums, hits, *_ = push.report
        self.classes.update(push.report.classes)
        self.positions.update((batches.split, batches.stop) for batches in push.batches)
        self.last_splits[push.worker] = push.batches[-1].split
        self.rows += rows
        self.worker_rows[push.worker] += rows
        self.pushes += 1
        self.staleness_sum += push.staleness
        self.staleness_max = max(self.staleness_max, push.staleness)
        if label_sums is not None:
            self.label_sums = (label_sums + self.label_sums).tolist()
        if push.report.inputs is not None:
            self.remembered.add(push.report.inputs)
        if hits is not None:
            self.scorecard.hits += hits
        if left_out:
            self.left_out.update(left_out)
            self.bad_samples = sorted(self.bad_samples + bad_samples)[:MOST_BAD_SAMPLES]
        if counts:
            self.scorecard.add_counts(counts)
            self.scorecard.features += features
        if scored:
            self.scorecard.add_breakdown(scored.labels, scored.scores, scored.weights, scored.breakdown)
            if self.predictions:
                self.predictions.add(scored)

    def add_work(self, worker: int, done: WorkDone) -> None:
        self.worker_seconds[worker] = self.worker_seconds.get(worker, 0) + done.seconds
        self.bytes_sent += done.bytes_sent
        self.why_no_replay = self.why_no_replay or done.why_no_replay


def no_replay_note(reason: str) -> str:
    return f"the model runs step by step, which is slower, since it {reason}; train.replay: false hides this"
