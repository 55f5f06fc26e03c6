"""Keeps track of the best pass on held-out data, and of how many passes have followed it."""

import json
import logging
import os
from collections.abc import Callable
from typing import Any

from passes.inputs.plan import list_holdout
from passes.state import TrainerState
from ps_trainer.config import Config
from ps_trainer.config.passes import HoldoutSettings
from ps_trainer.data.splits import Split, cut
from ps_trainer.errors import UserError
from ps_trainer.store.record import checksum

log = logging.getLogger("ps_trainer")


class HoldoutFiles:
    """The held-out files, which may be replaced while the job runs."""

    def __init__(self, config: Config) -> None:
        self._config, self._files = config, list_holdout(config)
        self._splits: list[Split] | None = cut(self._files, config.dataset)

    def __bool__(self) -> bool:
        return bool(self._files)

    def score(self, state: TrainerState, scorer: Callable[[list[Split]], dict[str, Any]]) -> dict[str, Any]:
        """Scores the files as they are now, and again if they are replaced meanwhile."""
        self._have_changed(state)
        while True:
            try:
                self._splits = self._splits or cut(self._files, self._config.dataset)
                metrics = scorer(self._splits)
            except UserError:
                if not self._have_changed(state):
                    raise
            else:
                if not self._have_changed(state):
                    return metrics

    def forget_other_files(self, state: TrainerState) -> None:
        """Forgets the best metric so far if it is about other files, since it cannot be compared then."""
        files = [(os.path.basename(file.path), file.size, file.modified) for file in self._files]
        digest = checksum(json.dumps(files).encode())
        if state.holdout_digest not in (None, digest) and state.best_holdout:
            state.best_holdout, state.passes_since_best = None, 0
            log.info("holdout.path has changed, so the search for the best pass starts anew")
        state.holdout_digest = digest

    def _have_changed(self, state: TrainerState) -> bool:
        if (files := list_holdout(self._config)) == self._files:
            return False
        self._files, self._splits = files, None
        self.forget_other_files(state)
        return True


def note_result(settings: HoldoutSettings, state: TrainerState, metrics: dict[str, Any]) -> bool:
    """Whether this is the best so far. A pass on which the metric is undefined does not count.

    Scores that give only an order have no log loss or RMSE, so recall or NDCG takes their place.
    """
    others = () if settings.metric == "auc" else ("recall_at_10", "ndcg")
    key = next(
        (each for each in (settings.metric, *others) if metrics.get(each) is not None), settings.metric
    )
    value, best = metrics[key], (state.best_holdout or {}).get(key)
    if value is None:
        return False
    if best is None or (value < best if key in ("logloss", "rmse") else value > best):
        state.best_holdout, state.passes_since_best = {key: value}, 0
        return True
    state.passes_since_best += 1
    return False


def is_out_of_patience(settings: HoldoutSettings, state: TrainerState) -> bool:
    return settings.patience is not None and state.passes_since_best >= settings.patience
