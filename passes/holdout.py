"""Keeps track of the best pass on held-out data, and of how many passes have followed it."""

from typing import Any

from passes.state import TrainerState
from ps_trainer.config.passes import HoldoutSettings


def note_result(settings: HoldoutSettings, state: TrainerState, metrics: dict[str, Any]) -> bool:
    """Whether this is the best so far. A pass on which the metric is undefined does not count."""
    value, best = metrics[settings.metric], (state.best_holdout or {}).get(settings.metric)
    if value is None:
        return False
    if best is None or (value > best if settings.metric == "auc" else value < best):
        state.best_holdout, state.passes_since_best = {settings.metric: value}, 0
        return True
    state.passes_since_best += 1
    return False


def is_out_of_patience(settings: HoldoutSettings, state: TrainerState) -> bool:
    return settings.patience is not None and state.passes_since_best >= settings.patience
