"""Decides what follows a pass, and when a hold ends.

Under a hold the job trains on, so no row is lost, while the served model stays as it was. Since that model
learns nothing of a break, a break that lasts keeps looking like one. The hold ends when the data is normal
again, and the trained model does as well on it as the served one.
"""

import math
from itertools import accumulate
from typing import Literal, NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from passes.guard import breaks
from passes.guard.blocks import Block, appended, pooled
from passes.guard.limits import missed_limit
from ps_trainer.clock import Pass
from ps_trainer.config.passes import WARMUP_PASSES, GuardSettings
from ps_trainer.spec import LabelSpec
from ps_trainer.wire.messages import Probe

# The weight of the rows of a pass whose labels are constant or inverted. At full weight, an hour of such
# labels takes six to unlearn, and its large gradients slow AdaGrad and Adam down for much longer.
DOUBTED_WEIGHT = 0.1
# How far the trained model may still be behind the served one when a hold ends.
_AUC_MARGIN, _LOSS_MARGIN = 0.01, 0.03


class Track(Struct, frozen=True):
    """The recent past of one label in one phase's data."""

    usual: tuple[Block, ...] = ()  # of the passes before any hold
    held: tuple[Block, ...] = ()  # of the passes since the hold began
    # Only where passes are shorter than an hour:
    hours: tuple[Block, ...] = ()  # the passes before any hold, pooled by the hour
    last_hour: int = 0  # the number of the hour that the last of these ends with
    has_served_break: bool = False  # the served model has learned part of the hold's break

    @property
    def earlier_hours(self) -> tuple[Block, ...]:
        """Those from before a gradual break that shows now."""
        return self.hours[:-2]


class Hold(Struct, frozen=True):
    reason: str
    since: int  # the first minute of the pass that began it
    tracks: tuple[str, ...]  # those that must show that it is over
    acceptable: bool = True  # false while the model itself is broken
    rows: float | None = None  # in which the break has shown
    recovering: bool = False  # the data is normal again, but the trained model is still worse


class GuardState(Struct, frozen=True):
    """What the guard carries from pass to pass. Checkpoints store it under these field names."""

    tracks: dict[str, Track] = {}
    judged: float = 0  # passes of `guard.min_rows` rows, towards `guard.warmup_passes`
    hold: Hold | None = None
    trained: bool = False  # false until the dense net has learned from some row

    @property
    def may_publish(self) -> bool:
        return self.trained and not self.hold


class Observation(NamedTuple):
    """How a label went in one phase of a pass."""

    track: str  # such as `label "click"`, or `label "click" of phase "update"`
    label: LabelSpec
    block: Block
    has_limits: bool  # whether it is `guard.label`


class Evidence(NamedTuple):
    pass_: Pass
    rows: int  # that were trained on
    non_finite_rows: int
    finite_weights: bool
    observations: list[Observation]
    probe: Probe | None  # of the final weights


class Verdict(NamedTuple):
    action: Literal["go on", "warn", "hold", "rollback", "stop"]
    reason: str | None  # what is wrong with this pass
    state: GuardState


def judge(settings: GuardSettings, state: GuardState, evidence: Evidence, rollbacks: int) -> Verdict:
    """`rollbacks` counts those since the last healthy pass."""
    may_roll_back = rollbacks < settings.max_rollbacks
    if not evidence.finite_weights:  # such weights never recover, so a hold would not help
        fatal = settings.action == "stop" or not may_roll_back
        return Verdict("stop" if fatal else "rollback", "some weights are not finite", state)

    faults = {each.track: found for each in evidence.observations if (found := _fault(settings, state, each))}
    of_model = broken_scores(evidence.probe) or _not_finite(settings, evidence)
    reason = of_model or next((f"{track}: {found.reason}" for track, found in faults.items()), None)
    action = settings.action if reason else "go on"
    if action == "rollback" and not may_roll_back:
        action, reason = "hold", f"{reason}; after {rollbacks} rollbacks in a row its rows are kept"
    if action == "warn" and of_model:
        action = "hold"

    hold = None if settings.action == "warn" and state.hold and state.hold.acceptable else state.hold
    if reason and action != "warn":
        tracks = tuple(dict.fromkeys([*(hold.tracks if hold else ()), *faults]))
        rows = max((found.rows for found in faults.values()), default=None)
        hold = Hold(
            reason,
            hold.since if hold else evidence.pass_.start,
            tracks,
            not broken_scores(evidence.probe),
            rows,
        )
        trimmed = {
            name: _before_break(state.tracks[name], found)
            for name, found in faults.items()
            if found.earlier_blocks or found.is_gradual
        }
        state = replace(state, tracks=state.tracks | trimmed)
    state = _with_observations(settings, replace(state, hold=hold), evidence)
    if hold and not reason and evidence.rows and not _awaits_limits(settings, state, hold, evidence):
        state = _try_release(state, hold, evidence)
    return Verdict(action, reason, state)


def is_doubted(settings: GuardSettings, state: GuardState, observations: list[Observation]) -> bool:
    """Other breaks are learned in full, so that the model is ready if the user accepts them."""
    faults = (_fault(settings, state, each) for each in observations)
    return settings.action == "hold" and any(each and each.is_nonsense for each in faults)


def accepted(state: GuardState) -> GuardState:
    """Ends a hold by the user's word. The data since it began is the new normal."""
    tracks = {
        name: Track(tuple(each.as_if_served() for each in track.held) or track.usual)
        for name, track in state.tracks.items()
    }
    return replace(state, tracks=tracks, hold=None)


def after_setback(state: GuardState, why: str, start: int) -> GuardState:
    """Holds a model that a change of the config has set back, until it has caught up with the served one."""
    return replace(state, judged=0, hold=state.hold or Hold(why, start, ()))


def broken_scores(probe: Probe | None) -> str | None:
    for label, finite_range in probe.finite_ranges.items() if probe else ():
        if finite_range is None:
            return f'the scores of label "{label}" are not finite'
        if (high := finite_range[1]) - finite_range[0] <= 1e-7 * abs(high):
            return f'the scores of label "{label}" have collapsed to the constant {high:.4g}'
    return None


def _not_finite(settings: GuardSettings, evidence: Evidence) -> str | None:
    dropped = evidence.non_finite_rows
    if dropped > evidence.rows and dropped >= settings.min_rows:
        return f"{dropped:,} of {dropped + evidence.rows:,} rows had a loss or gradient that is not finite"
    return None


def _fault(settings: GuardSettings, state: GuardState, seen: Observation) -> breaks.Break | None:
    """Under a hold a pass is judged alone, since those just before it may be broken."""
    track, regression = state.tracks.get(seen.track, Track()), seen.label.is_regression
    if track.held and track.usual:
        found = _compare(seen.block, track, regression, breaks.TO_HOLD)
    else:
        found = breaks.find_break(track.usual, seen.block, regression) or breaks.find_gradual_break(
            track.earlier_hours, [*track.usual, seen.block], regression
        )
    warmup = WARMUP_PASSES if settings.warmup_passes is None else settings.warmup_passes
    recent, is_warm = [*(track.held or track.usual), seen.block], state.judged >= warmup
    if seen.has_limits and (why := missed_limit(settings, track.usual, recent, is_warm)):
        return found._replace(reason=why) if found else breaks.Break(why, settings.min_rows)
    return found


def _compare(
    window: Block, track: Track, regression: bool, tolerance: breaks.Tolerance
) -> breaks.Break | None:
    blocks = [window, *track.usual]
    latest, *usual = breaks.without_served_rates(blocks, track.usual) if track.has_served_break else blocks
    return breaks.compare([latest], usual, regression, tolerance)


def _before_break(track: Track, found: breaks.Break) -> Track:
    """The passes in which a break began unnoticed must not count as usual."""
    if found.is_gradual:
        return replace(track, usual=track.earlier_hours, hours=track.earlier_hours, has_served_break=True)
    return replace(track, usual=track.usual[: -found.earlier_blocks])


def _with_usual(track: Track, block: Block, rare_share: float, pass_: Pass) -> Track:
    usual, hour = appended(track.usual, block, rare_share), pass_.start // 60
    if pass_.minutes >= 60:
        return Track(usual)
    if track.hours and hour == track.last_hour:
        return Track(usual, hours=(*track.hours[:-1], pooled([track.hours[-1], block])), last_hour=hour)
    return Track(usual, hours=appended(track.hours, block, rare_share), last_hour=hour)


def _with_observations(settings: GuardSettings, state: GuardState, evidence: Evidence) -> GuardState:
    tracks, judged = dict(state.tracks), state.judged
    # Unless the user counts the warm-up in passes, short ones count as parts of an hour.
    most = min(evidence.pass_.minutes / 60, 1) if settings.warmup_passes is None else 1
    for name, label, block, has_limits in evidence.observations:
        track = tracks.get(name, Track())
        share = 0 if label.is_regression else breaks.rare_share(track.usual)
        if not state.trained and not track.usual:  # the AUC of a new model says nothing about the data
            block = block._replace(pairs=0, served_auc_sum=0, trained_auc_sum=0)
        if state.hold:
            tracks[name] = replace(track, held=appended(track.held, block, share))
        else:
            tracks[name] = _with_usual(track, block, share, evidence.pass_)
        judged += has_limits * min(block.rows / settings.min_rows, most)
    return replace(state, tracks=tracks, judged=judged, trained=state.trained or evidence.rows > 0)


def _awaits_limits(settings: GuardSettings, state: GuardState, hold: Hold, evidence: Evidence) -> bool:
    """Whether the user's limits have yet to see `guard.min_rows` rows since the hold began."""
    names = (each.track for each in evidence.observations if each.has_limits and each.track in hold.tracks)
    has_limits = (settings.min_auc, settings.max_auc_drop, settings.rate_band) != (None, None, None)
    return has_limits and any(pooled(state.tracks[name].held).rows < settings.min_rows for name in names)


def _try_release(state: GuardState, hold: Hold, evidence: Evidence) -> GuardState:
    """For a pass in which nothing was found. Too few rows prove nothing, so the hold then stays."""
    if not hold.acceptable:
        if not evidence.probe:
            return state
        hold = replace(hold, acceptable=True)
    observed = {each.track: each.label for each in evidence.observations}
    # A hold that no label caused goes by the first. One whose label is gone from the data needs `accept`.
    needed, is_behind = hold.tracks or tuple(observed)[:1], False
    for name in dict.fromkeys([*needed, *observed]):
        track, label = state.tracks[name], observed.get(name)
        window = label and _latest_window(track, label, hold, evidence.pass_.minutes)
        if not label or not window:
            if name in needed:
                return replace(state, hold=hold)
        elif (
            name in hold.tracks
            and track.usual
            and _compare(window, track, label.is_regression, breaks.TO_RELEASE)
        ):
            return replace(state, hold=replace(hold, recovering=False))
        else:
            is_behind |= _is_behind(window, label)
    if is_behind:
        return replace(state, hold=replace(hold, recovering=bool(hold.tracks)))
    tracks = {name: replace(each, held=(), has_served_break=False) for name, each in state.tracks.items()}
    return replace(state, tracks=tracks, hold=None)


def _latest_window(track: Track, label: LabelSpec, hold: Hold, minutes: int) -> Block | None:
    """The fewest of the latest blocks under the hold that are enough to judge."""
    windows = accumulate(reversed(track.held), lambda later, block: pooled([later, block]))
    usual = track.usual or track.held
    return next(
        (
            each
            for each in windows
            if breaks.is_enough(each, usual, label.is_regression, hold.rows or math.inf, minutes)
        ),
        None,
    )


def _is_behind(window: Block, label: LabelSpec) -> bool:
    if window.pairs and window.trained_auc < window.served_auc - _AUC_MARGIN:
        return True
    is_calibrated = label.losses in (("logloss",), ("squared",))  # other losses do not minimise these errors
    return is_calibrated and window.trained_loss > window.served_loss * (1 + _LOSS_MARGIN)
