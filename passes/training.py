"""Has the workers train or score a pass's splits."""

import math
from contextlib import suppress
from operator import attrgetter
from typing import Any

from passes import guard
from passes.bad_rows import refuse_bad_rows
from passes.job import Job
from passes.ledger import Ledger, new_tally
from passes.plan import Plan
from passes.predictions import Predictions
from passes.rates import rates_of
from passes.standing import Standing, Unfinished
from ps_trainer.clock import Pass
from ps_trainer.config import Config
from ps_trainer.data.splits import Split
from ps_trainer.errors import OutageError, UserError
from ps_trainer.wire.messages import Probe, Rates, Task

_SAMPLE_ROWS, _SAMPLE_SPLITS = 20_000, 16
_LEAST_PROBE_ROWS = 16


class Training:
    """Serves from one restore to the next."""

    def __init__(self, job: Job, standing: Standing) -> None:
        self._job, self._standing = job, standing
        self._rates: tuple[Config, float, Rates] | None = None
        self._trained: list[Split] = []  # the largest split of the last pass, and the largest since the probe
        self._probed: list[Split] = []  # the one that the last conclusive probe read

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
            unfinished.before = self._summary(self._score_sample(plan))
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
            largest = max(plan.splits, key=attrgetter("size"))
            self._trained = [largest, max([largest, *self._trained], key=attrgetter("size"))]
        return done

    def probe(self, pass_: Pass) -> Probe | None:
        """Scores a few rows that were lately trained on. None if nothing new can be told from them."""
        splits, self._trained = dict.fromkeys(self._trained + self._probed if self._trained else ()), []
        batches = math.ceil(2 * _LEAST_PROBE_ROWS / self._job.config.train.batch_size)
        for split in splits:
            with suppress(UserError, OutageError):  # the file of an earlier pass may be out of reach by now
                probe = self._score(pass_, [split], batches, batches_per_push=batches, probe=True).probe
                if probe and probe.rows >= _LEAST_PROBE_ROWS:
                    self._probed = [split]
                    return probe
        return None

    def score_holdout(self, pass_: Pass, splits: list[Split]) -> dict[str, Any]:
        self._job.monitor.working(pass_, "scoring held-out data", None)
        ledger = self._score(pass_, splits, None)
        refuse_bad_rows(self._job.config, ledger, "holdout.path")
        return self._summary(ledger)

    def _score_sample(self, plan: Plan) -> Ledger:
        """The starts of some splits. More of them, and further in, while that is too few rows to judge."""
        config, pass_, _, splits = plan
        least, batch_size = config.guard.min_rows, config.train.batch_size
        stride = math.ceil(len(splits) / _SAMPLE_SPLITS)
        batches = math.ceil(max(_SAMPLE_ROWS, 2 * least) / (len(splits[::stride]) * batch_size))
        while True:
            ledger = self._score(pass_, splits[::stride], batches)
            if ledger.rows >= least or (stride == 1 and batches * batch_size >= least):
                return ledger
            stride, batches = math.ceil(stride / 4), 4 * batches

    def _score(self, pass_: Pass, splits: list[Split], batches: int | None, **options: Any) -> Ledger:
        ledger = Ledger(new_tally(self._job.config))
        self._job.dispatcher.run(self._task(pass_, batches_per_split=batches, **options), splits, ledger)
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
        config, factor = self._job.config.at(pass_), self._standing.lr_factor
        if self._rates is None or self._rates[0] is not config or self._rates[1] != factor:
            self._rates = config, factor, rates_of(config, self._job.net.state, factor)
        return Task(next(self._job.dispatcher.task_numbers), pass_, self._rates[2], **options)

    def _predictions(self, pass_: Pass, unfinished: Unfinished) -> Predictions | None:
        if not self._job.config.passes.save_predictions:
            return None
        return Predictions(self._job.config, self._job.output, pass_, unfinished.prediction_files)

    def _summary(self, ledger: Ledger) -> dict[str, Any]:
        return ledger.tally.summary(self._job.config.monitor.threshold)
