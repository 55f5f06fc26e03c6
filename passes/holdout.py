"""Keeps track of the best pass on held-out data, and of the patience with the others."""

from typing import Any

from passes.standing import Standing
from ps_trainer.config.passes import HoldoutSettings


def note_result(settings: HoldoutSettings, standing: Standing, metrics: dict[str, Any]) -> bool:
    """Whether this is the best so far. A pass on which the metric is undefined does not count."""
    value, best = metrics[settings.metric], (standing.best_holdout or {}).get(settings.metric)
    if value is None:
        return False
    if best is None or (value > best if settings.metric == "auc" else value < best):
        standing.best_holdout, standing.passes_since_best = {settings.metric: value}, 0
        return True
    standing.passes_since_best += 1
    return False


def is_out_of_patience(settings: HoldoutSettings, standing: Standing) -> bool:
    return settings.patience is not None and standing.passes_since_best >= settings.patience
