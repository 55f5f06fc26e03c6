"""Tells broken data from noise and from drift, by comparing the latest rows with those before them.

A change counts as a break only if it is both large and beyond noise. Noise is what so few rows give by
chance, plus how much this label has been varying from block to block. So the same rate may be a break in
steady data, and a bad day in flight delays.
"""

import math
from collections.abc import Callable, Sequence
from statistics import fmean, median
from typing import NamedTuple

from passes.guard.blocks import Block, pooled


class Tolerance(NamedTuple):
    factor: float  # by which a class may become more or less frequent
    kept_lift: float  # the share of the usual AUC above 0.5 that must be left
    deviations: float  # of noise, that a change must also exceed


TO_HOLD = Tolerance(factor=4, kept_lift=0.5, deviations=4)
# Once data has broken, noise is no excuse any more: it has to look normal, and by a margin.
TO_RELEASE = Tolerance(factor=3, kept_lift=0.6, deviations=0)

_WINDOWS = (1, 2, 4, 8, 16)  # the latest so many blocks are judged together
_LEAST_AUC_DROP = 0.05
_TAILS = 2  # where a few users make most of a pass, its AUC strays further than a normal distribution would
_SHORT_PAST = 8  # blocks
_LONGER_PAST = 3  # hours are judged against once they hold so many times the rows of the passes that are kept
_INVERTED_AUC, _GONE_LIFT = 0.4, 0.15


class Break(NamedTuple):
    reason: str
    rows: float  # in which it has shown
    is_nonsense: bool = False  # the labels are constant or inverted, which is hardly ever a real change
    earlier_blocks: int = 0  # before the latest pass, that belong to it
    is_gradual: bool = False  # it showed only against earlier hours


def find_break(usual: Sequence[Block], latest: Block, regression: bool) -> Break | None:
    """Judges the latest pass alone, and then pooled with those before it, which shows a weaker break."""
    blocks = [*usual, latest]
    for size in _WINDOWS:
        if len(blocks) >= 2 * size and (
            found := compare(blocks[-size:], blocks[:-size], regression, TO_HOLD)
        ):
            return found._replace(earlier_blocks=size - 1)
    return None


def find_gradual_break(hours: Sequence[Block], recent: Sequence[Block], regression: bool) -> Break | None:
    """Judges the latest short passes against earlier hours, which shows a break that spreads slowly."""
    if not hours or pooled(hours).rows < _LONGER_PAST * pooled(recent).rows:
        return None
    window, *usual = without_served_rates([pooled(recent[-_WINDOWS[-1] :]), *hours], hours)
    found = compare([window], usual, regression, TO_HOLD)
    return found and found._replace(is_gradual=True)


def without_served_rates(blocks: Sequence[Block], usual: Sequence[Block]) -> list[Block]:
    """The blocks as if the served model expected the usual rate, so that its scores excuse no break."""
    rate = pooled(usual).rate
    return [each._replace(served_sum=rate * each.rows) for each in blocks]


def compare(
    latest: Sequence[Block], usual: Sequence[Block], regression: bool, tolerance: Tolerance
) -> Break | None:
    window, level = pooled(latest), _changed_scale if regression else _changed_rate
    if reason := level(latest, usual, tolerance) or _lost_ranking(latest, usual, regression, tolerance):
        is_nonsense = not window.pairs or window.served_auc < _INVERTED_AUC
        return Break(f"{reason}, in the last {window.rows:,.0f} rows", window.rows, is_nonsense)
    return None


def is_enough(window: Block, usual: Sequence[Block], regression: bool, shown_in: float, minutes: int) -> bool:
    """Whether a break would show in the window. `shown_in` are the rows that the last one took to show."""
    lift = usual_auc(usual) - 0.5
    # The margin between the usual AUC and 0.5 must hold five standard errors.
    for_auc = min(25 / (12 * lift**2), 200) if lift > _LEAST_AUC_DROP and window.rows < 2 * shown_in else 0
    share = 1 / 3 if regression else rare_share(usual) * (1 - rare_share(usual))
    # Short passes give chance many more tries at ending a hold, so each try needs more rows.
    return window.rows * (share or 0.25) >= max(for_auc, 20 if minutes >= 60 else 60)


def rare_share(usual: Sequence[Block]) -> float:
    rate = pooled(usual).rate if usual else 0.0
    return max(min(rate, 1 - rate), 0.0)


def usual_auc(usual: Sequence[Block]) -> float:
    return median([each.auc for each in usual[-24:] if each.pairs] or [0.5])


def _changed_rate(latest: Sequence[Block], usual: Sequence[Block], tolerance: Tolerance) -> str | None:
    """A class is far rarer or more frequent than usual, and than the served model expects of these rows."""
    if not rare_share(usual):  # with one class so far, nothing is usual yet
        return None
    for window, *before in (
        [*map(view, (pooled(latest), *usual))] for view in (lambda each: each, _negatives)
    ):
        low, high = sorted([pooled(before).rate * window.rows, max(window.served_sum, 0)])
        if (found := window.label_sum) < low / tolerance.factor or found > high * tolerance.factor:
            swing = _swing(_rate_variance, before, len(latest))
            # A short past says little about what is usual.
            swing = math.hypot(swing, 0.1 + 0.3 / len(before) + 2 / math.sqrt(pooled(before).label_sum))
            if _deviations(found, low if found < low else high, swing) > tolerance.deviations:
                return f"its rate is {pooled(latest).rate:.3g}, where {pooled(usual).rate:.3g} is usual"
    return None


def _negatives(block: Block) -> Block:
    return block._replace(label_sum=block.rows - block.label_sum, served_sum=block.rows - block.served_sum)


def _swing(variance: Callable[[list[Block], int], float], blocks: Sequence[Block], size: int) -> float:
    """How much a figure of `size` blocks together varies, beyond chance.

    Pooling averages quick swings away, but not slow ones such as the weather's, so both are measured.
    """
    windows = [pooled(blocks[at : at + size]) for at in range(len(blocks) - size + 1)]
    return math.sqrt(max(variance(list(blocks), 1) / size, variance(windows, size), 0))


def _rate_variance(blocks: list[Block], _: int) -> float:
    """Relative to the rate: around the mean, or around the served model's scores if that explains more."""

    def around(expected: list[float]) -> float:
        scale = sum(each.label_sum for each in blocks) / max(sum(expected), 1e-9)
        means = [max(each * scale, 1e-9) for each in expected]
        excess = ((each.label_sum - mean) ** 2 / mean - 1 for each, mean in zip(blocks, means, strict=True))
        return sum(excess) / sum(means)

    return (
        min(around([each.rows for each in blocks]), around([each.served_sum for each in blocks]))
        if blocks
        else 0
    )


def _deviations(found: float, expected: float, swing: float) -> float:
    """How surprising a count is, as the root of its deviance under a negative binomial distribution."""
    size = swing**-2
    own = found * math.log(found / expected) if found > 0 else 0.0
    return math.sqrt(max(2 * (own - (found + size) * math.log((found + size) / (expected + size))), 0))


def _changed_scale(latest: Sequence[Block], usual: Sequence[Block], tolerance: Tolerance) -> str | None:
    """A regression's labels have become constant, or the served model misses them by far more than usual."""
    spreads = [each.label_spread / each.rows for each in usual]
    # Even a model that has learned nothing misses by about the labels' spread.
    errors = [min(each.served_loss, 2 * each.label_spread) / each.rows for each in usual]
    window = pooled(latest)
    spread, error = window.label_spread / window.rows, window.served_loss / window.rows
    if not median(spreads):
        return None
    # Amounts such as revenue have heavy tails, so the fewer the rows, the further they may stray.
    factor = tolerance.factor * (1 + tolerance.deviations**2 / math.sqrt(window.rows))
    if spread * factor**2 < min(median(spreads), *(each * factor for each in spreads)):
        return f"its standard deviation is {spread:.3g}, where {median(spreads):.3g} is usual"
    if error > max(factor * median(errors), 2 * max(errors)):
        return f"the served model's mean error is {error:.3g}, where {median(errors):.3g} is usual"
    return None


def _lost_ranking(
    latest: Sequence[Block], usual: Sequence[Block], regression: bool, tolerance: Tolerance
) -> str | None:
    window, ranked = pooled(latest), [each for each in usual if each.pairs]
    if not window.pairs or not ranked:
        return None
    before = usual_auc(usual)
    # The trained model soon learns inverted labels, and only the served one still shows them.
    auc = window.served_auc if window.served_auc < _INVERTED_AUC < before else window.auc
    if auc > min(0.5 + tolerance.kept_lift * (before - 0.5), before - _LEAST_AUC_DROP):
        return None
    tails = 1 if auc < 1 - before + 0.1 else _TAILS  # no swing makes a mirror image of the usual AUC
    swing = math.hypot(tails * _swing(_auc_variance, ranked, len(latest)), 0.025 + 0.03 / len(ranked))
    # A short past of small blocks may be that of a few users, and says less than its rows suggest.
    chance = (1 / window.pairs + (1 + (_SHORT_PAST / len(ranked)) ** 2) / pooled(ranked).pairs) / 12
    # Drift rarely leaves no ranking at all over many blocks, so less noise is allowed for that.
    is_gone = len(latest) == _WINDOWS[-1] and auc < 0.5 + _GONE_LIFT * (before - 0.5)
    if before - auc < tolerance.deviations * math.sqrt(swing**2 + chance) / (1 + is_gone):
        return None
    if regression:
        return f"its correlation with the scores is {2 * auc - 1:.2f}, where {2 * before - 1:.2f} is usual"
    return f"its AUC is {auc:.3f}, where {before:.3f} is usual"


def _auc_variance(blocks: list[Block], lag: int) -> float:
    """Only falls from one block to a later one count, since the rises of a learning model are no noise."""
    steps = list(zip(blocks, blocks[lag:], strict=False))
    falls = [
        max(one.auc - later.auc, 0) ** 2 - (1 / one.pairs + 1 / later.pairs) / 24 for one, later in steps
    ]
    return fmean(falls, [math.sqrt(min(one.pairs, later.pairs)) for one, later in steps]) if steps else 0
