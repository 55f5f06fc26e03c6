"""Has the workers train or score a pass's splits."""

import math
from typing import Any

from passes import guard
from passes.bad_rows import refuse_bad_rows
from passes.job import Job
from passes.ledger import Ledger, new_tally
from passes.plan import Plan
from passes.predictions import Predictions
from passes.rates import rates_of
from passes.standing import Unfinished
from ps_trainer.clock import Pass
from ps_trainer.config import Config
from ps_trainer.data.splits import Split
from ps_trainer.errors import UserError
from ps_trainer.wire.messages import Rates, Task

_SAMPLE_ROWS, _SAMPLE_SPLITS = 20_000, 16


class Training:
    """Serves from one restore to the next, so one factor on the learning rates holds throughout."""

    def __init__(self, job: Job, lr_factor: float) -> None:
        self._job, self._lr_factor = job, lr_factor
        self._stage: tuple[Config, Rates] | None = None
        self._last_trained: Split | None = None

    def score_first(self, plan: Plan, unfinished: Unfinished) -> bool:
        """Scores the pass, or a sample for the guard, with its starting weights. False if told to stop."""
        config, pass_, _, splits = plan
        if config.train.score == "pass":
            ledger = Ledger(unfinished.ledger.tally, self._predictions(pass_, unfinished))
            task = self._task(pass_, predictions=bool(ledger.predictions), may_pause=True)
            if not self._run(task, splits, ledger, unfinished):
                return False
            unfinished.before = self._summary(ledger) if guard.has_limits(config.guard) else None
        elif guard.has_limits(config.guard) and splits:
            sample = splits[:: math.ceil(len(splits) / _SAMPLE_SPLITS)]
            rows = max(_SAMPLE_ROWS, 2 * config.guard.min_rows)
            batches = math.ceil(rows / (len(sample) * config.train.batch_size))
            unfinished.before = self._summary(self._score(pass_, sample, batches))
        return True

    def train(self, plan: Plan, unfinished: Unfinished) -> bool:
        """True when the pass is trained, False at a pause: for a provisional checkpoint, or to stop."""
        ledger, scores = unfinished.ledger, plan.config.train.score == "batch"
        if scores and not ledger.predictions:
            ledger.predictions = self._predictions(plan.pass_, unfinished)
        task = self._task(
            plan.pass_,
            learn=True,
            scores=scores,
            predictions=bool(ledger.predictions),
            batches_per_push=plan.batches_per_push(),
            may_pause=True,
        )
        done = self._run(task, plan.splits, ledger, unfinished)
        if ledger.rows:
            self._last_trained = max(plan.splits, key=lambda split: split.size)
        return done

    def probe(self, pass_: Pass) -> dict[str, Any] | None:
        """Metrics of one batch that was lately trained on, if its rows differ, under today's weights."""
        split, self._last_trained = self._last_trained, None
        if split is None:
            return None
        try:
            ledger = self._score(pass_, [split], 1)
        except UserError:  # the file of an earlier pass may be gone by now
            return None
        return self._summary(ledger) if ledger.varied else None

    def score_holdout(self, pass_: Pass, splits: list[Split]) -> dict[str, Any]:
        self._job.monitor.working(pass_, "scoring held-out data", None)
        ledger = self._score(pass_, splits, None)
        refuse_bad_rows(self._job.config, ledger, "holdout.path")
        return self._summary(ledger)

    def _score(self, pass_: Pass, splits: list[Split], batches: int | None) -> Ledger:
        ledger = Ledger(new_tally(self._job.config))
        self._job.dispatcher.run(self._task(pass_, batches_per_split=batches), splits, ledger)
        return ledger

    def _run(self, task: Task, splits: list[Split], ledger: Ledger, unfinished: Unfinished) -> bool:
        def progress() -> tuple[int, float]:
            done = sum(split.size for number, split in enumerate(splits) if ledger.is_done(number))
            return ledger.rows, done / max(1, sum(split.size for split in splits))

        self._job.monitor.working(task.pass_, "training" if task.learn else "scoring", progress)
        pause_after = self._job.config.passes.checkpoint_steps if task.learn else None
        done = self._job.dispatcher.run(task, splits, ledger, pause_after)
        if ledger.predictions:
            ledger.predictions.flush()
            unfinished.prediction_files = ledger.predictions.files
        return done

    def _task(self, pass_: Pass, **options: Any) -> Task:
        config = self._job.config.at(pass_)
        if self._stage is None or self._stage[0] is not config:
            self._stage = config, rates_of(config, self._job.net.state, self._lr_factor)
        return Task(next(self._job.dispatcher.task_numbers), pass_, self._stage[1], **options)

    def _predictions(self, pass_: Pass, unfinished: Unfinished) -> Predictions | None:
        if not self._job.config.passes.save_predictions:
            return None
        return Predictions(self._job.config, self._job.output, pass_, unfinished.prediction_files)

    def _summary(self, ledger: Ledger) -> dict[str, Any]:
        return ledger.tally.summary(self._job.config.monitor.threshold)
