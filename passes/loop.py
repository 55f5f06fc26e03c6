"""The pass loop, from one restore of the servers until the run ends or has to go back."""

import logging
import shlex
from dataclasses import replace
from typing import NoReturn

from passes import guard, holdout, resume
from passes.bad_rows import account_for_bad_rows
from passes.commits import Commits
from passes.job import Job
from passes.ledger import Ledger, new_tally
from passes.outcome import Outcome
from passes.partitions import Partitions
from passes.plan import Plan, cut_holdout, plan_pass
from passes.schedule import Due, due, passes_from
from passes.standing import Standing, Unfinished
from passes.training import Training
from ps_trainer.clock import Pass
from ps_trainer.data.files import DataFile
from ps_trainer.errors import Failure, UserError
from ps_trainer.wire.messages import EndPass, IsFinite

log = logging.getLogger("ps_trainer")


class Stopped(Exception):
    """A signal asked for it, and all that could be is committed."""


class GoBack(Exception):
    """The servers must return to the last whole-pass checkpoint."""

    def __init__(self, reason: str, leave_out: Pass | None = None) -> None:
        self.reason, self.leave_out = reason, leave_out


class PassLoop:
    def __init__(self, job: Job, partitions: Partitions, standing: Standing, commits: Commits) -> None:
        self._job, self._config, self._partitions = job, job.config, partitions
        self._standing, self._commits = standing, commits
        self._training = Training(job, standing)
        self._holdout = cut_holdout(job.config)
        self._start = resume.next_minute(commits.record)
        self._dumped_before = set(resume.dumped_passes(job.donefile.newest_first(), self._start))
        self._unsaved: Pass | None = None  # the last whole pass, while no checkpoint holds it

    def run(self) -> None:
        for pass_ in passes_from(self._config.passes, self._start):
            if holdout.is_out_of_patience(self._config.holdout, self._standing):
                log.info("stopping early: holdout.patience passes in a row were not the best")
                return
            skipped = resume.skip_reason(self._commits.record, pass_)
            outcome = Outcome(pass_, due(self._config.passes, pass_), skipped)
            files = self._wait_for_data(outcome)
            trained = self._train(outcome, files)
            self._guard(outcome, trained)
            self._standing.lr_factor *= resume.rate_cut(self._commits.record, pass_)
            self._standing.add_to_day(self._config, pass_, trained.ledger.tally)
            outcome.usage = self._job.cluster.ask_servers(EndPass(pass_))  # decays and evicts
            self._score_holdout(outcome, trained.ledger)
            self._save(outcome)
            self._commit(outcome, trained.ledger)

    def _wait_for_data(self, outcome: Outcome) -> list[DataFile]:
        job, stopping = self._job, self._job.cluster.supervisor.stopping
        if stopping.is_set():
            self._stop_between_passes()
        if outcome.skipped:
            return []
        with outcome.timing("wait"):
            data = self._config.at(outcome.pass_).data
            arrival = self._partitions.wait(outcome.pass_, data, job.monitor.waiting, stopping)
        if arrival is None:
            self._stop_between_passes()
        outcome.missing = arrival.missing
        for partition in arrival.missing:
            job.monitor.event("skip", f"{partition} is overdue", outcome.pass_)
        return arrival.files

    def _train(self, outcome: Outcome, files: list[DataFile]) -> Unfinished:
        pass_, standing = outcome.pass_, self._standing
        try:
            with outcome.timing("train"):
                plan = plan_pass(self._config.at(pass_), pass_, files)
                standing.unfinished = unfinished = self._begin(plan)
                done = self._training.train(plan, unfinished)
            while not done:
                with outcome.timing("save"):
                    self._checkpoint_within(plan, unfinished)
                with outcome.timing("train"):
                    done = self._training.train(plan, unfinished)
            account_for_bad_rows(self._job, pass_, unfinished.ledger)
        except UserError as error:
            self._commits.abandon_pass(pass_, str(error))
            raise
        standing.unfinished, standing.steps = None, max(standing.steps, unfinished.ledger.steps)
        return unfinished

    def _begin(self, plan: Plan) -> Unfinished:
        """Takes up the pass of a provisional checkpoint, or begins a new one."""
        if unfinished := self._standing.unfinished:
            if unfinished.pin != plan.pin():
                raise GoBack(
                    f"the files or the settings of pass {plan.pass_} have changed since it was begun"
                )
            return unfinished
        unfinished = Unfinished(Ledger(new_tally(self._config)))
        if not self._training.score_first(plan, unfinished):
            self._stop_between_passes()
        return unfinished

    def _guard(self, outcome: Outcome, trained: Unfinished) -> None:
        pass_, ledger, record = outcome.pass_, trained.ledger, self._commits.record
        # A probe costs as much as a tiny pass, so those share one, unless something may be saved.
        may_save = any(outcome.due) or self._holdout
        probes = may_save or self._standing.memory.held or ledger.rows >= self._config.guard.min_rows
        evidence = guard.Evidence(
            rows=ledger.rows,
            non_finite_rows=ledger.left_out["non_finite"],
            finite_weights=not ledger.rows or all(self._job.cluster.ask_servers(IsFinite())),
            before=trained.before,
            after=self._training.probe(pass_) if probes else None,
        )
        action, reason, memory, cleared = guard.judge(
            self._config.guard, self._standing.memory, evidence, record.rollbacks
        )
        self._standing.memory = memory
        if reason and action == "rollback":
            raise GoBack(f"{reason}; its {ledger.rows:,} rows are left out", leave_out=pass_)
        if reason and action == "stop":
            self._commits.abandon_pass(pass_, reason)
            raise Failure(
                f"the guard stopped the run at pass {pass_}: {reason}. Nothing of the pass was committed; "
                f"mend its data, or {self._how_to_skip(pass_)}"
            )
        if reason:
            self._job.monitor.event("hold", reason, pass_)
        # The passes that are trained again after a rollback say nothing about the trouble that caused it.
        if cleared and record.rollbacks and all(skip.end <= pass_.start for skip in record.skips):
            self._commits.record = replace(record, rollbacks=0)

    def _how_to_skip(self, pass_: Pass) -> str:
        if checkpoint := self._commits.record.checkpoint:
            output = shlex.quote(self._job.output.url)
            return f"leave it out with `ps-trainer rollback {output} --to {checkpoint.pass_} --skip {pass_}`"
        return "start passes.days after it"

    def _score_holdout(self, outcome: Outcome, ledger: Ledger) -> None:
        settings, last = self._config.holdout, outcome.pass_.end == self._config.passes.span.end
        if self._holdout and (ledger.rows or last):
            outcome.holdout = self._training.score_holdout(outcome.pass_, self._holdout)
        if outcome.holdout and ledger.rows:
            outcome.best = (
                holdout.note_result(settings, self._standing, outcome.holdout) and settings.keep_best
            )
            ends = holdout.is_out_of_patience(settings, self._standing)
            outcome.due = Due(outcome.due.checkpoint or outcome.best or ends, outcome.due.dump or ends)

    def _save(self, outcome: Outcome) -> None:
        pass_, commits = outcome.pass_, self._commits
        commits.note_pass(pass_, self._standing.lr_factor)
        withheld = not self._standing.memory.may_publish or resume.is_published(commits.record, pass_)
        outcome.published = outcome.due.dump and not withheld
        if any(outcome.due):
            self._job.monitor.working(pass_, "saving")
        with outcome.timing("save"):
            if outcome.published:
                commits.write_dump(pass_)
            if outcome.due.checkpoint:
                commits.write_checkpoint(pass_, self._standing, best=outcome.best)

    def _commit(self, outcome: Outcome, ledger: Ledger) -> None:
        """The summary is stored before the record, so that every pass that a record covers has one."""
        pass_, job = outcome.pass_, self._job
        summary = outcome.summary(self._config, ledger, self._standing)
        summary["published"] |= pass_.end in self._dumped_before
        job.history.append(summary)
        if outcome.published or outcome.due.checkpoint:
            self._commits.commit()
        self._unsaved = None if outcome.due.checkpoint else pass_
        job.monitor.finished_pass(summary)

    def _checkpoint_within(self, plan: Plan, unfinished: Unfinished) -> None:
        unfinished.pin, self._standing.steps = plan.pin(), unfinished.ledger.steps
        if all(self._job.cluster.ask_servers(IsFinite())):  # otherwise the guard acts when the pass ends
            self._commits.write_checkpoint(plan.pass_, self._standing)
            self._commits.commit()
            self._unsaved = None
        if self._job.cluster.supervisor.stopping.is_set():
            raise Stopped

    def _stop_between_passes(self) -> NoReturn:
        # Broken weights are not saved. Their passes are trained again, and the guard acts then.
        if self._unsaved and not guard.broken_scores(self._training.probe(self._unsaved)):
            self._commits.write_checkpoint(self._unsaved, self._standing)
            self._commits.commit()
        raise Stopped
