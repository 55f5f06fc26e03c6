"""The pass loop, from one restore of the servers until the run ends or has to go back."""

import logging
import shlex
from functools import partial
from typing import NoReturn

import numpy as np

from passes import guard, holdout
from passes.commit import resume
from passes.commit.committer import Capture, Committer
from passes.execution.cluster import Cluster
from passes.execution.totals import TaskTotals
from passes.execution.training import Training
from passes.inputs.partitions import Arrival, Partitions
from passes.inputs.plan import Plan, plan_pass
from passes.outcome import Outcome
from passes.schedule import Due, due, passes_from
from passes.state import PassProgress, TrainerState
from ps_trainer.clock import Pass
from ps_trainer.config import Config
from ps_trainer.errors import Failure, UserError
from ps_trainer.metrics.scorecard import Scorecard
from ps_trainer.monitor.live.monitor import Monitor
from ps_trainer.wire.messages import EndPass, IsFinite

log = logging.getLogger("ps_trainer")

_POLL_SECONDS = 0.25


class Stopped(Exception):
    """A signal has stopped the run, and what could be committed is."""


class GoBack(Exception):
    """The servers must return to the last whole-pass checkpoint."""

    def __init__(self, reason: str, leave_out: Pass | None = None) -> None:
        self.reason, self.leave_out = reason, leave_out


class PassLoop:
    def __init__(
        self,
        config: Config,
        state: TrainerState,
        partitions: Partitions,
        training: Training,
        committer: Committer,
        cluster: Cluster,
        monitor: Monitor,
    ) -> None:
        self._config, self._state, self._partitions, self._training = config, state, partitions, training
        self._committer, self._cluster, self._monitor = committer, cluster, monitor
        self._stopping = cluster.supervisor.stopping
        self._holdout = holdout.HoldoutFiles(config)
        self._start = resume.next_minute(committer.last)
        self._dumped_before = set(resume.dumped_passes(committer.donefile.newest_first(), self._start))
        self._unsaved: Pass | None = None  # the last whole pass, while no checkpoint holds it
        self._broken: Pass | None = None  # a pass whose weights were found unfit to save
        self._awaited: tuple[str, float] | None = None  # data and since when, until that is announced

    def run(self) -> None:
        try:
            self._run_passes()
        finally:  # whatever went wrong in a pass, the one before is still committed
            self._committer.finish()
        # The weights are about to go, and with them the last chance to save them again.
        self._committer.checker.check_all()
        self._repair()

    def _run_passes(self) -> None:
        for pass_ in passes_from(self._config.passes, self._start):
            if holdout.is_out_of_patience(self._config.holdout, self._state):
                log.info("stopping early: holdout.patience passes in a row were not the best")
                break
            skipped = resume.skip_reason(self._committer.last, pass_)
            outcome = Outcome(pass_, due(self._config.passes, pass_), skipped)
            trained = self._train(outcome, self._wait_for_data(outcome))
            self._await_save(outcome)
            self._watch_features(outcome, trained.totals)
            self._guard(outcome, trained)
            self._end_pass(outcome, trained)
            self._score_holdout(outcome, trained.rows)
            self._commit(outcome, trained, self._capture(outcome))

    def _wait_for_data(self, outcome: Outcome) -> Arrival:
        if self._stopping.is_set():
            self._stop_between_passes()
        self._repair()
        if outcome.skipped:
            self._state.partitions = self._partitions.leave_out(outcome.pass_, self._state.partitions)
            return Arrival([], [], {})
        with outcome.timing("wait"):
            data = self._config.at(outcome.pass_).awaited
            arrival = self._partitions.wait(
                outcome.pass_,
                data,
                self._note_wait,
                self._stopping,
                self._state.partitions,
                self._while_waiting,
            )
        if arrival is None:
            self._stop_between_passes()
        outcome.missing = arrival.missing
        for partition in arrival.missing:
            self._monitor.event("skip", f"{partition} is overdue", outcome.pass_)
        return arrival

    def _note_wait(self, what: str, since: float) -> None:
        self._awaited = what, since

    def _while_waiting(self) -> None:
        """The job counts as waiting only once its save is committed."""
        if self._committer.finish(_POLL_SECONDS):
            if self._awaited:
                self._monitor.waiting(*self._awaited)
                self._awaited = None
            self._repair()

    def _train(self, outcome: Outcome, arrival: Arrival) -> PassProgress:
        pass_, state = outcome.pass_, self._state
        try:
            with outcome.timing("train"):
                plan = plan_pass(self._config.at(pass_), pass_, arrival)
                state.progress = progress = self._begin(plan)
            while True:
                with outcome.timing("train"):
                    if self._training.train(plan, progress, state.lr_factor):
                        break
                with outcome.timing("save"):
                    self._checkpoint_within(plan, progress)
            if not outcome.skipped:
                state.partitions = self._partitions.finish()
        except UserError as error:
            self._abandon(pass_, str(error))
            raise
        state.progress, state.steps = None, max(state.steps, progress.steps)
        return progress

    def _begin(self, plan: Plan) -> PassProgress:
        """Takes up the pass of a provisional checkpoint, or begins a new one."""
        if progress := self._state.progress:
            if progress.plan_digest != plan.digest():
                raise GoBack(
                    f"the files or the settings of pass {plan.pass_} have changed since it was begun"
                )
            return progress
        progress = PassProgress(TaskTotals(Scorecard(self._config)))
        if not self._training.score_first(plan, progress):
            self._stop_between_passes()
        return progress

    def _await_save(self, outcome: Outcome) -> None:
        """A save may overlap the training of the next pass, but not its end, which moves and deletes keys."""
        if not self._committer.finish(0):
            self._monitor.working(outcome.pass_, "saving")
            with outcome.timing("save"):
                self._committer.finish()

    def _watch_features(self, outcome: Outcome, totals: TaskTotals) -> None:
        if not totals.scorecard.rows:
            return
        outcome.features, gone = self._state.features.observe(totals.scorecard.features)
        for name, coverage in gone.items():
            text = (
                f'feature "{name}" has gone empty; it used to have a value in {100 * coverage:.3g}% of rows'
            )
            self._monitor.event("warning", text, outcome.pass_)

    def _guard(self, outcome: Outcome, trained: PassProgress) -> None:
        pass_, rows, state = outcome.pass_, trained.rows, self._state
        # A probe costs as much as a tiny pass, so a tiny pass gets one only if its weights may be saved.
        may_save = any(outcome.due) or self._holdout
        probes = may_save or state.guard.held or rows >= self._config.guard.min_rows
        evidence = guard.Evidence(
            rows=rows,
            non_finite_rows=sum(phase.left_out["non_finite"] for phase in trained.phases),
            finite_weights=not rows or all(self._cluster.ask_holders(IsFinite())),
            before=trained.before,
            after=self._training.probe(pass_) if probes else None,
        )
        action, reason, state.guard, healthy = guard.judge(
            self._config.guard, state.guard, evidence, state.rollbacks
        )
        if reason and action == "rollback":
            raise GoBack(f"{reason}; its {trained.totals.rows:,} rows are left out", leave_out=pass_)
        if reason and action == "stop":
            self._abandon(pass_, reason)
            raise Failure(
                f"the guard stopped the run at pass {pass_}: {reason}. Nothing of the pass was committed; "
                f"mend its data, or {self._how_to_skip(pass_)}"
            )
        if reason:
            self._monitor.event("hold", reason, pass_)
        # Only a healthy pass after the one that was left out shows that the trouble is over.
        if healthy and all(skip.end <= pass_.start for skip in self._committer.last.skips):
            state.rollbacks = 0

    def _end_pass(self, outcome: Outcome, trained: PassProgress) -> None:
        """Adds the pass's labels to the baseline. The servers settle the keys' stats, decay and evict."""
        pass_, state = outcome.pass_, self._state
        state.lr_factor *= resume.rate_cut(self._committer.last, pass_)
        state.baseline = state.baseline.after(np.sum([phase.label_sums for phase in trained.phases], axis=0))
        state.finish(pass_, trained.totals.scorecard)
        outcome.usage = self._cluster.ask_servers(EndPass(pass_, state.baseline.passes))

    def _score_holdout(self, outcome: Outcome, trained_rows: int) -> None:
        settings, last = self._config.holdout, outcome.pass_.end == self._config.passes.span.end
        if self._holdout and (trained_rows or last):
            outcome.holdout = self._holdout.score(
                self._state, partial(self._training.score_holdout, outcome.pass_)
            )
        if outcome.holdout and trained_rows:
            outcome.best = holdout.note_result(settings, self._state, outcome.holdout) and settings.keep_best
            ends = holdout.is_out_of_patience(settings, self._state)
            outcome.due = Due(outcome.due.checkpoint or outcome.best or ends, outcome.due.dump or ends)

    def _repair(self) -> None:
        """Between two passes, saves again what was found damaged."""
        state, damaged, last = self._state, self._committer.damaged(), self._committer.last
        pass_ = state.finished or (last.checkpoint and last.checkpoint.pass_)
        if not any(damaged) or not pass_ or state.progress or pass_ == self._broken:
            return
        # After a crash serving may be ahead of the weights, which then have to catch up first.
        may_publish = state.guard.may_publish and last.dump is not None and last.dump.pass_.end <= pass_.end
        if not any(saves := damaged._replace(dump=damaged.dump and may_publish)):
            return
        if self._unsaved and guard.broken_scores(self._training.probe(self._unsaved)):
            self._broken = pass_
            return
        self._committer.save_again(pass_, state, saves)
        self._unsaved = None if saves.checkpoint else self._unsaved
        saved = ["a full checkpoint"] * saves.checkpoint + ["a base dump"] * saves.dump
        log.info("wrote %s of pass %s in place of the damaged one", " and ".join(saved), pass_)

    def _capture(self, outcome: Outcome) -> Capture | None:
        pass_, committer = outcome.pass_, self._committer
        withheld = not self._state.guard.may_publish or resume.is_published(committer.last, pass_)
        outcome.published = outcome.due.dump and not withheld
        if not any(saves := outcome.due._replace(dump=outcome.published)):
            return None
        self._monitor.working(pass_, "saving")
        with outcome.timing("save"):
            return committer.capture(pass_, self._state, saves, outcome.best)

    def _commit(self, outcome: Outcome, trained: PassProgress, capture: Capture | None) -> None:
        summary = outcome.summary(self._config, trained, self._state)
        summary["published"] |= outcome.pass_.end in self._dumped_before
        self._unsaved = None if outcome.due.checkpoint else outcome.pass_
        if capture:
            self._committer.commit(capture, summary, partial(self._monitor.finished_pass, summary))
        else:
            self._committer.history.append(summary)
            self._monitor.finished_pass(summary)

    def _checkpoint_within(self, plan: Plan, progress: PassProgress) -> None:
        progress.plan_digest, self._state.steps = plan.digest(), progress.steps
        if all(self._cluster.ask_holders(IsFinite())):  # otherwise the guard acts when the pass ends
            self._committer.save_checkpoint(plan.pass_, self._state)
            self._unsaved = None
        if self._stopping.is_set():
            raise Stopped

    def _stop_between_passes(self) -> NoReturn:
        self._repair()
        # Broken weights are not saved. Their passes are trained again, and the guard acts then.
        if (
            self._unsaved
            and self._unsaved != self._broken
            and not guard.broken_scores(self._training.probe(self._unsaved))
        ):
            self._committer.save_checkpoint(self._unsaved, self._state)
        raise Stopped

    def _abandon(self, pass_: Pass, reason: str) -> None:
        """Leaves nothing of a failed pass in the output."""
        self._committer.finish()
        if self._committer.last.provisional:
            self._committer.go_back(self._committer.last.checkpoint, reason)
        self._training.discard_predictions(pass_)

    def _how_to_skip(self, pass_: Pass) -> str:
        if checkpoint := self._committer.last.checkpoint:
            output = shlex.quote(self._committer.output.url)
            return f"leave it out with `ps-trainer rollback {output} --to {checkpoint.pass_} --skip {pass_}`"
        return "start passes.days after it"
