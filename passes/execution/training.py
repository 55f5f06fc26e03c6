"""The tasks that the pass loop gives the workers: training a pass, and scoring rows."""

import logging
import math
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache
from itertools import count
from operator import attrgetter
from typing import Any

from passes.commit.dense_net import DenseNet
from passes.execution.bad_rows import QuietPasses, refuse_bad_rows, save_bad_rows
from passes.execution.cluster import Cluster
from passes.execution.dispatch import Dispatcher
from passes.execution.predictions import Predictions, discard_predictions
from passes.execution.rates import rates_of
from passes.execution.recent_rows import LARGE_PASS, RowSample
from passes.execution.rehearsal import Rehearsal
from passes.execution.totals import TaskTotals, no_replay_note
from passes.guard.verdict import DOUBTED_WEIGHT, broken_scores
from passes.inputs.plan import PhasePlan, Plan
from passes.state import PassProgress, TrainerState
from ps_trainer.clock import Pass
from ps_trainer.config import Config
from ps_trainer.data.splits import Split
from ps_trainer.errors import OutageError, UserError
from ps_trainer.metrics.scorecard import Scorecard
from ps_trainer.models.contract import Towers
from ps_trainer.monitor.live.monitor import Monitor
from ps_trainer.store.output import Output
from ps_trainer.wire.messages import DONE, Probe, Task

log = logging.getLogger("ps_trainer")

_LEAST_PROBE_ROWS = 16


class Training:
    def __init__(
        self,
        config: Config,
        cluster: Cluster,
        dispatcher: Dispatcher,
        net: DenseNet,
        output: Output,
        monitor: Monitor,
    ) -> None:
        self._config, self._dispatcher, self._output, self._monitor = config, dispatcher, output, monitor
        self._trainable = lru_cache(net.state.trainable)
        self._rehearsal = Rehearsal(cluster, dispatcher, net.offsets)
        # A retrieval model's loss needs the items' ids and counts, which a remembered row does not have.
        self._rehearses = config.rehearses and not isinstance(net.model, Towers)
        self._task_numbers = count()
        self._has_noted_replay = False

    def start_from(self, state: TrainerState) -> None:
        """Forgets the recently trained splits, which the restored weights may not have seen."""
        self._state, self._quiet_passes = state, QuietPasses()
        self._trained: list[Split] = []  # the largest split of the last pass, and the largest since the probe
        self._probed: list[Split] = []  # the split that the last conclusive probe read
        self._probe: Probe | None = None  # of the weights as they are now

    def score_first(self, plan: Plan, progress: PassProgress) -> bool:
        """Scores each phase's sample, or all rows, with the starting weights. False if told to stop."""
        pass_, first = plan.pass_, plan.phases[0]
        remembers, self._scored_rows = self._rehearses and self._state.remembers, RowSample()
        if plan.scores_first:
            totals = TaskTotals(progress.totals.scorecard, self._predictions(pass_, progress))
            task = self._task(pass_, predictions=bool(totals.predictions), may_pause=True)
            task = task._replace(remembered_share=remembers * first.sampled_share)
            if not self._run(task, first.splits, totals, progress):
                return False
            progress.before[first.name], self._scored_rows = totals.scorecard.brief(), totals.remembered
        for phase in plan.phases[plan.scores_first :]:
            if phase.sample:
                self._monitor.working(pass_, "scoring", None)
                totals = self._score(
                    pass_, phase.sample, remembered_share=float(remembers and phase is first)
                )
                progress.before[phase.name] = totals.scorecard.brief()
                if phase is first:
                    progress.sample = totals.scorecard if plan.config.train.score == "served" else None
                    self._scored_rows = totals.remembered
        return True

    def remember(self, plan: Plan, progress: PassProgress) -> None:
        """Keeps the rows that `score_first` has drawn for rehearsal, unless their labels are in doubt."""
        rows, self._scored_rows = self._scored_rows, RowSample()
        for packed in rows.sorted() if plan.phases[0].name not in progress.doubted else ():
            self._state.recent.add(packed)

    def rehearse(self, plan: Plan, progress: PassProgress) -> None:
        """Follows the training of a pass. A large pass empties the memory, and the next adds nothing to it.

        Nor does a model's first pass, whose rows were scored with empty tables.
        """
        state, rows = self._state, progress.totals.rows
        if rows:
            state.remembers = self._rehearses and rows < LARGE_PASS
        if not state.remembers:
            state.recent.clear()
        elif rows and not progress.doubted:
            self._monitor.working(plan.pass_, "rehearsing", None)
            task = self._task(plan.pass_, state.lr_factor)
            self._rehearsal.run(plan, task, state.recent, rows, progress.steps)

    def train(self, plan: Plan, progress: PassProgress, lr_factor: float) -> bool:
        """True when the pass is trained. False at a pause, for a provisional checkpoint or to stop."""
        first, *others = plan.phases
        totals, scores = progress.totals, not plan.scores_first
        if scores and not totals.predictions:
            totals.predictions = self._predictions(plan.pass_, progress)
        done = self._train_phase(plan.pass_, first, totals, progress, lr_factor, scores=scores)
        if totals.rows:
            self._probe, largest = None, max(plan.splits, key=attrgetter("size"))
            self._trained = [largest, max([largest, *self._trained], key=attrgetter("size"))]
        for phase in others:
            if done:
                totals = progress.later.setdefault(phase.name, TaskTotals(totals.scorecard.emptied()))
                done = self._train_phase(plan.pass_, phase, totals, progress, lr_factor, scores=phase.counts)
        if done:
            counted = [each for phase, each in zip(plan.phases, progress.phases, strict=True) if phase.counts]
            has_bad_rows = any(each.bad_samples for each in counted)
            warning = save_bad_rows(self._output, plan.pass_, counted) if has_bad_rows else None
            for each in counted:
                refuse_bad_rows(each, self._config.dataset, f"pass {plan.pass_}")
            self._quiet_passes.refuse_lost_classes(counted[0], self._config.dataset, f"pass {plan.pass_}")
            if warning:
                self._monitor.event("warning", warning, plan.pass_)
        return done

    def _train_phase(
        self,
        pass_: Pass,
        phase: PhasePlan,
        totals: TaskTotals,
        progress: PassProgress,
        lr_factor: float,
        *,
        scores: bool,
    ) -> bool:
        task = self._task(
            pass_,
            lr_factor,
            phase.name,
            learn=True,
            counts=phase.counts,
            scores=scores,
            predictions=bool(totals.predictions),
            rows_done=totals.rows,
            weight=DOUBTED_WEIGHT if phase.name in progress.doubted else 1.0,
            may_pause=True,
        )
        done = self._run(task, phase.splits, totals, progress)
        if totals.why_no_replay and not self._has_noted_replay:
            self._has_noted_replay = True
            log.info(no_replay_note(totals.why_no_replay))
        return done

    def probe(self, pass_: Pass) -> Probe | None:
        """Scores a few rows that were trained on lately. None if nothing was, or too few rows differ."""
        splits, self._trained = dict.fromkeys(self._trained + self._probed if self._trained else ()), []
        batches = math.ceil(2 * _LEAST_PROBE_ROWS / self._config.train.batch_size)
        for split in splits:
            with suppress(UserError, OutageError):  # the file of an earlier pass may be gone by now
                probe = self._score(pass_, [split], batches_per_split=batches, probe=True).probe
                if probe and probe.rows >= _LEAST_PROBE_ROWS:
                    self._probed, self._probe = [split], probe
                    return probe
        return None

    def is_broken(self, pass_: Pass) -> bool:
        """Whether the weights, as they are now, give scores that are constant or not finite."""
        return bool(broken_scores(self.probe(pass_) or self._probe))

    def score_holdout(self, pass_: Pass, splits: list[Split]) -> dict[str, Any]:
        self._monitor.working(pass_, "scoring held-out data", None)
        totals = self._score(pass_, splits)
        refuse_bad_rows(totals, self._config.dataset, "holdout.path")
        return self._summary(totals)

    def discard_predictions(self, pass_: Pass) -> None:
        if self._config.passes.save_predictions:
            discard_predictions(self._output, pass_)

    def _score(self, pass_: Pass, splits: list[Split], **options: Any) -> TaskTotals:
        totals = TaskTotals(Scorecard(self._config.dataset))
        self._dispatcher.run(self._task(pass_, **options), splits, totals)
        return totals

    def _run(self, task: Task, splits: list[Split], totals: TaskTotals, progress: PassProgress) -> bool:
        activity = f"training {task.phase}".rstrip() if task.learn else "scoring"
        self._monitor.working(task.pass_, activity, _gauge(splits, totals))
        pause_after = self._config.passes.checkpoint_steps if task.learn else None
        done = self._dispatcher.run(task, splits, totals, pause_after)
        if totals.predictions:
            totals.predictions.flush()
            progress.prediction_files = totals.predictions.files
        return done

    def _task(self, pass_: Pass, lr_factor: float = 0.0, phase: str | None = None, **options: Any) -> Task:
        config = self._config.at(pass_)
        phase = phase or next(iter(config.phases))
        rates = rates_of(config, phase, self._trainable(config.phases[phase].train.freeze), lr_factor)
        options |= {"ids_by_value": self._state.ids_by_value, "erased": self._state.erased}
        return Task(next(self._task_numbers), pass_, rates, self._state.baseline, phase, **options)

    def _predictions(self, pass_: Pass, progress: PassProgress) -> Predictions | None:
        if not self._config.passes.save_predictions:
            return None
        return Predictions(self._config.dataset.label_names, self._output, pass_, progress.prediction_files)

    def _summary(self, totals: TaskTotals) -> dict[str, Any]:
        return totals.scorecard.summary(self._config.monitor.threshold)


def _gauge(splits: list[Split], totals: TaskTotals) -> Callable[[], tuple[int, float]]:
    """A function that gives the rows so far, and the share of the bytes that is done."""

    def measure() -> tuple[int, float]:
        done = sum(split.size for number, split in enumerate(splits) if totals.positions.get(number) == DONE)
        return totals.rows, done / max(1, sum(split.size for split in splits))

    return measure
