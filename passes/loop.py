"""The pass loop, from one restore of the servers until the run ends or has to go back."""

import logging
import shlex
from functools import partial
from typing import NoReturn

import numpy as np

from passes import holdout
from passes.commit import resume, saves
from passes.commit.added import renewed_sample
from passes.commit.committer import Committer
from passes.execution.cluster import Cluster
from passes.execution.totals import TaskTotals
from passes.execution.training import Training
from passes.guarding import Guard
from passes.inputs.partitions import Arrival, Partitions
from passes.inputs.plan import Plan, plan_pass
from passes.outcome import Outcome, reported_scorecard
from passes.requests import Requested, RequestWatcher
from passes.schedule import Due, due, passes_from
from passes.state import PassProgress, TrainerState
from ps_trainer.clock import Pass
from ps_trainer.config import Config
from ps_trainer.data.erased import unquoted
from ps_trainer.errors import Failure, UserError
from ps_trainer.metrics.scorecard import Scorecard
from ps_trainer.monitor.live.monitor import Monitor
from ps_trainer.store.erasure.fingerprints import StoredFingerprints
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
        requests: RequestWatcher,
        monitor: Monitor,
    ) -> None:
        self._config, self._state, self._partitions, self._training = config, state, partitions, training
        self._committer, self._cluster, self._monitor = committer, cluster, monitor
        self._stopping, self._requests = cluster.supervisor.stopping, requests
        self._guard = Guard(config, state, training, committer, cluster, monitor)
        self._fingerprints = StoredFingerprints(committer.output)
        self._holdout = holdout.HoldoutFiles(config)
        self._holdout.forget_other_files(state)
        self._awaited: tuple[str, float] | None = None  # a wait for data that is not reported yet

    def run(self) -> None:
        try:
            self._run_passes()
        finally:  # whatever went wrong in a pass, the one before is still committed
            self._committer.finish()
        self._guard.take_acceptance(at_once=True)
        # Verify the saved files while the servers can still rewrite them.
        self._committer.checker.check_all()
        self._repair()

    def _run_passes(self) -> None:
        for pass_ in passes_from(self._config.passes, resume.next_minute(self._committer.last)):
            if holdout.is_out_of_patience(self._config.holdout, self._state):
                log.info("stopping early: holdout.patience passes in a row were not the best")
                break
            self._state.erased = self._fingerprints.of(pass_)
            skipped = resume.skip_reason(self._committer.last, pass_)
            outcome = Outcome(pass_, due(self._config.passes, pass_), skipped)
            plan, trained = self._train(outcome, self._wait_for_data(outcome))
            self._await_save(outcome)
            self._watch_features(outcome, trained.totals)
            self._judge(outcome, plan, trained)
            self._end_pass(outcome, trained)
            self._sample_added_columns(plan)
            self._score_holdout(outcome, trained.rows)
            self._commit(outcome, trained)

    def _wait_for_data(self, outcome: Outcome) -> Arrival:
        if self._stopping.is_set() or self._requests.has_arrived:
            self._stop_between_passes()
        self._repair()
        self._guard.take_acceptance(at_once=True)
        if outcome.skipped:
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
                resume.left_out_files(self._committer.last),
            )
        if arrival is None:
            self._stop_between_passes()
        outcome.missing, outcome.late_files = arrival.missing, list(arrival.late)
        for partition in arrival.missing:
            self._monitor.event("skip", f"{partition} is overdue", outcome.pass_)
        return arrival

    def _note_wait(self, what: str, since: float) -> None:
        self._awaited = what, since

    def _while_waiting(self) -> None:
        """Reports the wait once the last save is committed, and repairs damage meanwhile."""
        if self._committer.finish(_POLL_SECONDS):
            if self._awaited:
                self._monitor.waiting(*self._awaited)
                self._awaited = None
            self._repair()
            self._guard.take_acceptance(at_once=False)
            if self._requests.has_arrived:
                self._stop_between_passes()

    def _train(self, outcome: Outcome, arrival: Arrival) -> tuple[Plan, PassProgress]:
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
            with outcome.timing("train"):
                self._training.rehearse(plan, progress)
            if not outcome.skipped:
                state.partitions = self._partitions.finish()
        except UserError as error:
            self._abandon(pass_, str(error))
            raise
        state.progress, state.steps = None, max(state.steps, progress.steps)
        return plan, progress

    def _begin(self, plan: Plan) -> PassProgress:
        """Continues the pass of a provisional checkpoint, or begins a new one."""
        if progress := self._state.progress:
            if progress.plan_digest != plan.digest():
                raise GoBack(
                    f"the files or the settings of pass {plan.pass_} have changed since it was begun"
                )
            return progress
        progress = PassProgress(TaskTotals(Scorecard(self._config.dataset)))
        if not self._training.score_first(plan, progress):
            self._stop_between_passes()
        progress.doubted = self._guard.doubted_phases(plan, progress)
        self._training.remember(plan, progress)
        return progress

    def _await_save(self, outcome: Outcome) -> None:
        """Waits for the previous pass's save, since ending this pass changes the keys that it writes."""
        if not self._committer.finish(0):
            self._monitor.working(outcome.pass_, "saving")
            with outcome.timing("save"):
                self._committer.finish()

    def _watch_features(self, outcome: Outcome, totals: TaskTotals) -> None:
        if not totals.scorecard.rows:
            return
        outcome.features, gone = self._state.features.observe(
            totals.scorecard.features, outcome.pass_.minutes
        )
        for name, coverage in gone.items():
            text = (
                f'feature "{name}" has gone empty; it used to have a value in {100 * coverage:.3g}% of rows'
            )
            self._monitor.event("warning", text, outcome.pass_)

    def _judge(self, outcome: Outcome, plan: Plan, trained: PassProgress) -> None:
        pass_, served = outcome.pass_, self._guard.score_served(plan)
        outcome.scorecard = reported_scorecard(plan, trained, served)
        action, reason, _ = self._guard.judge(
            plan, trained, served, may_save=any(outcome.due) or bool(self._holdout)
        )
        outcome.unhealthy = reason
        if reason and action == "rollback":
            raise GoBack(f"{reason}; its {trained.totals.rows:,} rows are left out", leave_out=pass_)
        if reason and action == "stop":
            self._abandon(pass_, reason)
            raise Failure(
                f"the guard stopped the run at pass {pass_}: {reason}. Nothing of the pass was committed; "
                f"mend its data, or {self._how_to_skip(pass_)}"
            )

    def _end_pass(self, outcome: Outcome, trained: PassProgress) -> None:
        """Adds the pass's labels to the baseline. The servers settle the keys' stats, decay and evict."""
        pass_, state = outcome.pass_, self._state
        state.lr_factor *= resume.rate_cut(self._committer.last, pass_)
        counts = not trained.doubted  # the stats would remember nonsense for days
        if counts:
            state.baseline = state.baseline.after(
                np.sum([each.label_sums for each in trained.phases], axis=0)
            )
        state.finish(pass_, outcome.scorecard or trained.totals.scorecard)
        passes, day_had_rows = state.baseline.passes if counts else None, state.day_scorecard.rows > 0
        outcome.usage = self._cluster.ask_servers(EndPass(pass_, passes, day_had_rows))

    def _sample_added_columns(self, plan: Plan) -> None:
        state = self._state
        if state.added:
            data = plan.config.dataset.replace(added=state.added, ids_by_value=state.ids_by_value)
            splits, seed = plan.phases[0].sample, plan.pass_.start
            state.added_sample = renewed_sample(state.added_sample, data, splits, seed, state.erased)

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
        self._committer.repair(self._state, self._training.is_broken)

    def _commit(self, outcome: Outcome, trained: PassProgress) -> None:
        pass_, state, committer, pending = outcome.pass_, self._state, self._committer, None
        due = saves.after_pass(outcome.due, pass_, committer.last, state.guard.may_publish)
        was_published = resume.has_own_dump(committer.donefile.newest_first(), pass_)
        outcome.published = due.dump or (was_published and state.guard.may_publish)
        if any(due):
            self._monitor.working(pass_, "saving")
            with outcome.timing("save"):
                pending = committer.capture(pass_, state, due, outcome.best)
        summary = outcome.summary(self._config, trained, state)
        if pending:
            committer.commit(pending, summary, partial(self._monitor.finished_pass, summary))
        else:
            committer.history.append(summary)
            self._monitor.finished_pass(summary)

    def _checkpoint_within(self, plan: Plan, progress: PassProgress) -> None:
        self._give_way_to_rollback()
        progress.plan_digest, self._state.steps = plan.digest(), progress.steps
        if all(self._cluster.ask_holders(IsFinite())):  # otherwise the guard acts when the pass ends
            self._committer.save_checkpoint(plan.pass_, self._state)
        if self._stopping.is_set():
            raise Stopped
        if self._requests.has_arrived:
            raise Requested

    def _stop_between_passes(self) -> NoReturn:
        """For a signal, or for a request."""
        self._give_way_to_rollback()
        self._repair()
        self._committer.save_the_rest(self._state, self._training.is_broken)
        raise Stopped if self._stopping.is_set() else Requested

    def _give_way_to_rollback(self) -> None:
        """Nothing is saved first: that takes time, and retention might remove the checkpoint it needs."""
        if self._requests.has_rollback:
            raise Requested

    def _abandon(self, pass_: Pass, reason: str) -> None:
        """Leaves nothing of a failed pass in the output."""
        self._committer.abandon_pass(unquoted(reason))  # nothing can be erased from a record
        self._training.discard_predictions(pass_)

    def _how_to_skip(self, pass_: Pass) -> str:
        if checkpoint := self._committer.last.checkpoint:
            output = shlex.quote(self._committer.output.url)
            return f"leave it out with `ps-trainer rollback {output} --to {checkpoint.pass_} --skip {pass_}`"
        return "start passes.days after it"
