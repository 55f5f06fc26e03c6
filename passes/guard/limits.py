"""Applies the limits that a user sets on AUC and on the predicted rate."""

from collections.abc import Sequence
from itertools import accumulate

from passes.guard.blocks import Block, pooled
from passes.guard.breaks import usual_auc
from ps_trainer.config.passes import GuardSettings


def missed_limit(
    settings: GuardSettings, usual: Sequence[Block], recent: Sequence[Block], is_warm: bool
) -> str | None:
    """Judges the last `guard.min_rows` of the `recent` blocks. `usual` are healthy ones to compare with."""
    windows = accumulate(reversed(recent), lambda later, block: pooled([later, block]))
    if not (window := next((each for each in windows if each.rows >= settings.min_rows), None)):
        return None
    if window.pairs and settings.max_auc_drop is not None and any(each.pairs for each in usual):
        before = usual_auc(usual)
        if window.auc < before - settings.max_auc_drop:
            return f"AUC {window.auc:.4f} is more than guard.max_auc_drop below the recent {before:.4f}"
    if is_warm and window.pairs and settings.min_auc is not None and window.auc < settings.min_auc:
        return f"AUC {window.auc:.4f} is below guard.min_auc {settings.min_auc:g}"
    if is_warm and settings.rate_band:
        low, high = sorted(each * window.label_sum for each in settings.rate_band)  # a mean may be negative
        # Around a mean of zero any error is a large ratio, so one within the labels' own noise is allowed.
        noise = 3 * window.label_spread / window.rows**0.5
        sums = window.served_sum, window.trained_sum
        if not any(low <= each <= high or abs(each - window.label_sum) <= noise for each in sums):
            predicted = window.served_sum / window.rows
            return f"predicted {predicted:.4f} over actual {window.rate:.4f} is outside guard.rate_band"
    return None
