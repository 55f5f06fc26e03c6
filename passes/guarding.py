"""Gathers the evidence on a pass, asks the guard, and reports its verdict."""

import logging
import shlex
import time

from passes.commit import resume
from passes.commit.committer import Committer
from passes.execution.cluster import Cluster
from passes.execution.served import ServedDump
from passes.execution.training import Training
from passes.guard.blocks import Metrics, block_of
from passes.guard.verdict import Evidence, Hold, Observation, Verdict, accepted, is_doubted, judge
from passes.inputs.plan import Plan
from passes.state import PassProgress, TrainerState
from ps_trainer.clock import Pass
from ps_trainer.config import Config
from ps_trainer.metrics.scorecard import Scorecard
from ps_trainer.monitor.live.monitor import Monitor
from ps_trainer.store.acceptance import accepted_until, forget_acceptance
from ps_trainer.wire.messages import IsFinite

log = logging.getLogger("ps_trainer")

_LOOK_SECONDS = 1.0  # between two looks for an `accept`, while the job waits for data


class Guard:
    def __init__(
        self,
        config: Config,
        state: TrainerState,
        training: Training,
        committer: Committer,
        cluster: Cluster,
        monitor: Monitor,
    ) -> None:
        self._config, self._state, self._training = config, state, training
        self._committer, self._cluster, self._monitor = committer, cluster, monitor
        self._served = ServedDump(config, committer.output)
        self._scored: tuple[Pass | None, dict[str, Scorecard]] = None, {}
        self._next_look = 0.0

    def doubted_phases(self, plan: Plan, progress: PassProgress) -> tuple[str, ...]:
        """Before a pass is trained: the phases whose samples look broken, and those with the same rows."""
        served = self.score_served(plan) if self._state.guard.hold else {}
        doubted, paths = [], set[str]()
        for name, own in plan.config.phases.items():
            seen = []
            if before := progress.before.get(name):
                seen = self._observe(name, before, served[name].brief() if name in served else before, before)
            if is_doubted(self._config.guard, self._state.guard, seen) or paths.intersection(own.data.path):
                doubted.append(name)
                paths.update(own.data.path)
        return tuple(doubted)

    def score_served(self, plan: Plan) -> dict[str, Scorecard]:
        """By phase, how the served dump does on the pass's sample. Empty if it is the job's own weights."""
        if self._scored[0] != plan.pass_:
            self._committer.finish()
            dump, start, scorecards = self._committer.last.dump, plan.pass_.start, {}
            # Under a hold even the dump of the pass before may differ, since the config may have changed.
            if dump and (dump.pass_.end < start or (dump.pass_.end == start and self._state.guard.hold)):
                found = {
                    each.name: self._served.score(dump, each.sample, self._state.erased)
                    for each in plan.phases
                    if each.sample
                }
                scorecards = {name: each for name, each in found.items() if each}
            elif self._config.passes.dump_every == 1:
                self._served.close()
            self._scored = plan.pass_, scorecards
        return self._scored[1]

    def judge(
        self, plan: Plan, trained: PassProgress, served: dict[str, Scorecard], may_save: bool
    ) -> Verdict:
        pass_, rows, state, settings = plan.pass_, trained.rows, self._state, self._config.guard
        # A probe costs as much as a tiny pass, so a tiny pass gets one only if its weights may be saved.
        probes = may_save or state.guard.hold or rows >= settings.min_rows
        observations = []
        for phase, totals in zip(plan.phases, trained.phases, strict=True):
            if before := trained.before.get(phase.name):
                of_served = served[phase.name].brief() if phase.name in served else before
                observations += self._observe(phase.name, totals.scorecard.brief(), of_served, before)
        evidence = Evidence(
            pass_=pass_,
            rows=rows,
            non_finite_rows=sum(phase.left_out["non_finite"] for phase in trained.phases),
            finite_weights=not rows or all(self._cluster.ask_holders(IsFinite())),
            observations=observations,
            probe=self._training.probe(pass_) if probes else None,
        )
        was_held, verdict = state.guard.hold, judge(settings, state.guard, evidence, state.rollbacks)
        state.guard = verdict.state
        if verdict.action == "warn":
            self._monitor.event("warning", str(verdict.reason), pass_)
        elif verdict.action == "hold" and state.guard.hold and not was_held:
            self._announce(state.guard.hold, pass_)
        elif was_held and not state.guard.hold:
            log.info("%s: the hold is over, and publishing goes on", pass_)
        # Only a healthy pass after the one that was left out shows that the trouble is over.
        if rows and not state.guard.hold and resume.is_past_skips(self._committer.last, pass_):
            state.rollbacks = 0
        return verdict

    def _announce(self, hold: Hold, pass_: Pass) -> None:
        text = f"{hold.reason}. Training goes on, and nothing is published until that is over"
        if hold.acceptable:
            text += (
                f". If the change is real, run `ps-trainer accept {shlex.quote(self._committer.output.url)}`"
            )
        self._monitor.event("hold", text, pass_)

    def take_acceptance(self, *, at_once: bool) -> None:
        """Between two passes: if the user has accepted the hold, ends it and publishes."""
        state, output = self._state, self._committer.output
        if (
            not (hold := state.guard.hold)
            or state.progress
            or not (at_once or time.monotonic() > self._next_look)
        ):
            return
        self._next_look = time.monotonic() + _LOOK_SECONDS
        if hold.acceptable and hold.since < accepted_until(output):
            state.guard, state.rollbacks = accepted(state.guard), 0
            state.recent.clear()  # these rows are from before the change
            self._committer.publish_accepted(state)
            forget_acceptance(output)
            self._monitor.accepted()

    def _observe(self, phase: str, whole: Metrics, served: Metrics, trained: Metrics) -> list[Observation]:
        """The three metrics are by label."""
        labels, settings, found = self._config.dataset.labels, self._config.guard, []
        is_first = phase == next(iter(self._config.phases))
        for label in labels:
            if block := block_of(whole[label.name], served[label.name], trained[label.name]):
                track = f'label "{label.name}"' + ("" if is_first else f' of phase "{phase}"')
                found.append(
                    Observation(track, label, block, label.name == (settings.label or labels[0].name))
                )
        return found
