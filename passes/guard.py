"""Judges a pass, and decides what follows. These are pure functions."""

from statistics import median
from typing import Any, Literal, NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from ps_trainer.config.passes import GuardSettings
from ps_trainer.wire.messages import Probe

RECENT_PASSES = 24


class GuardState(Struct, frozen=True):
    """What the guard carries from pass to pass. Checkpoints store it under these field names."""

    recent_aucs: tuple[float, ...] = ()
    judged: int = 0
    held: str | None = None  # why nothing is published for now
    trained: bool = False  # False while some dense weights are still at their initial values

    @property
    def may_publish(self) -> bool:
        return self.trained and not self.held


class Evidence(NamedTuple):
    rows: int  # that were trained on
    non_finite_rows: int
    finite_weights: bool
    before: dict[str, Any] | None  # metrics of the pass's rows under its starting weights
    after: Probe | None  # under the final weights


class Verdict(NamedTuple):
    action: Literal["go on", "hold", "rollback", "stop"]
    reason: str | None
    state: GuardState
    cleared: bool = False  # the pass gave enough evidence, and was healthy


def has_limits(settings: GuardSettings) -> bool:
    return any(limit is not None for limit in (settings.min_auc, settings.max_auc_drop, settings.rate_band))


def judge(settings: GuardSettings, state: GuardState, evidence: Evidence, rollbacks: int) -> Verdict:
    """`rollbacks` counts those since the last healthy pass."""
    may_roll_back = rollbacks < settings.max_rollbacks
    if not evidence.finite_weights:  # such weights never recover, so a hold would not help
        fatal = settings.action == "stop" or not may_roll_back
        return Verdict("stop" if fatal else "rollback", "some weights are not finite", state)

    before = evidence.before if evidence.before and evidence.before["rows"] >= settings.min_rows else None
    reason = _broken_model(settings, evidence) or (_missed_limit(settings, state, before) if before else None)
    state = replace(state, trained=state.trained or evidence.rows > 0)
    if before:
        aucs = state.recent_aucs + (() if before["auc"] is None else (before["auc"],))
        state = replace(state, recent_aucs=aucs[-RECENT_PASSES:], judged=state.judged + 1)
    if reason is None:
        cleared = before is not None if has_limits(settings) else evidence.rows > 0
        if state.held and evidence.after is None:  # without a probe, the scores may still be broken
            cleared = False
        return Verdict("go on", None, replace(state, held=None) if cleared else state, cleared)
    if settings.action == "rollback" and not may_roll_back:
        reason += f"; after {rollbacks} rollbacks in a row this is taken for real drift"
        return Verdict("hold", reason, replace(state, held=reason))
    return Verdict(settings.action, reason, replace(state, held=reason))


def _broken_model(settings: GuardSettings, evidence: Evidence) -> str | None:
    dropped = evidence.non_finite_rows
    if dropped > evidence.rows and dropped >= settings.min_rows:
        return f"{dropped:,} of {dropped + evidence.rows:,} rows had a loss or gradient that is not finite"
    return broken_scores(evidence.after)


def broken_scores(probe: Probe | None) -> str | None:
    if probe is None:
        return None
    if probe.finite_range is None:
        return "the scores are not finite"
    low, high = probe.finite_range
    return f"the scores have collapsed to the constant {high:.4g}" if high - low <= 1e-7 * abs(high) else None


def _missed_limit(settings: GuardSettings, state: GuardState, metrics: dict[str, Any]) -> str | None:
    auc, actual = metrics["auc"], metrics["actual_rate"]
    if auc is not None and settings.max_auc_drop is not None and state.recent_aucs:
        usual = median(state.recent_aucs)
        if auc < usual - settings.max_auc_drop:
            return f"AUC {auc:.4f} is more than guard.max_auc_drop below the recent {usual:.4f}"
    if state.judged < settings.warmup_passes:
        return None
    if auc is not None and settings.min_auc is not None and auc < settings.min_auc:
        return f"AUC {auc:.4f} is below guard.min_auc {settings.min_auc:g}"
    if settings.rate_band:
        (low, high), predicted = settings.rate_band, metrics["predicted_rate"]
        if not low * actual <= predicted <= high * actual:
            return (
                f"the predicted rate {predicted:.4f} over the actual {actual:.4f} is outside guard.rate_band"
            )
    return None
