"""Compares each feature's values in a pass with those of the passes before it."""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from ps_trainer.arrays import to_json_array
from ps_trainer.metrics.features import EMPTY, ROWS, feature_names, no_counts, share, summarize_features
from ps_trainer.spec import DataSpec

_HALF_LIFE = 24  # in passes, or in hours where passes are shorter

# A feature has gone empty if, in one or more consecutive passes, it has under 1% of the values expected
# from its usual coverage. At least 20 values must have been expected, so that chance is ruled out.
_EMPTY_BELOW, _LEAST_EXPECTED = 0.01, 20


class FeatureHistory:
    def __init__(self, data: DataSpec) -> None:
        self._data, self._names = data, feature_names(data)
        self._usual = no_counts(data).astype(np.float64)  # the decayed counts of earlier passes
        self._missed = np.zeros(len(self._names))  # the values expected since the feature last had enough

    def observe(self, counts: np.ndarray, minutes: int) -> tuple[dict[str, dict[str, Any]], dict[str, float]]:
        """Adds a pass. Returns each feature's metrics, and the usual coverage of those that went empty."""
        rows, usual = counts[:, ROWS], self._usual
        with np.errstate(invalid="ignore", divide="ignore"):
            coverage = 1 - usual[:, EMPTY] / usual[:, ROWS]
            drifts = _distance(counts[:, EMPTY:], usual[:, EMPTY:])
        lacking = rows - counts[:, EMPTY] <= _EMPTY_BELOW * coverage * rows
        was_empty = self._missed >= _LEAST_EXPECTED
        self._missed = np.where(lacking, self._missed + coverage * rows, 0)
        is_empty = self._missed >= _LEAST_EXPECTED
        # The history of an empty feature is not updated, or its usual coverage would decay to zero.
        learn = (rows > 0) & ~is_empty
        usual[learn] = usual[learn] * 0.5 ** (min(minutes / 60, 1) / _HALF_LIFE) + counts[learn]

        figures = summarize_features(self._data, counts)
        for own, drift, empty in zip(figures.values(), drifts.tolist(), is_empty.tolist(), strict=True):
            own.update(drift=share(drift) if drift >= 0 else None, empty=empty)
        gone = np.flatnonzero(is_empty & ~was_empty)
        return figures, {self._names[at]: float(coverage[at]) for at in gone}

    def to_arrays(self) -> dict[str, np.ndarray]:
        return {
            "names": to_json_array(self._names),
            "usual": self._usual.copy(),
            "missed": self._missed.copy(),
        }

    def load_arrays(self, arrays: Mapping[str, np.ndarray]) -> None:
        """Matches features by name, so that the config may have gained or lost some."""
        places = {name: place for place, name in enumerate(self._names)}
        for stored, name in enumerate(json.loads(arrays["names"].tobytes())):
            if name in places:
                self._usual[places[name]] = arrays["usual"][stored]
                self._missed[places[name]] = arrays["missed"][stored]


def _distance(now: np.ndarray, before: np.ndarray) -> np.ndarray:
    """The total variation distance between each pair of histograms, less what sampling noise explains.

    It is 0 for two samples of one distribution, 1 if they share no bucket, and NaN if one of them is empty.
    """
    n, m = now.sum(axis=1, keepdims=True), before.sum(axis=1, keepdims=True)
    distance = np.abs(now / n - before / m).sum(axis=1) / 2
    pooled = (now + before) / (n + m)
    by_chance = np.sqrt(pooled * (1 - pooled) * (1 / n + 1 / m) / (2 * np.pi)).sum(axis=1)
    return np.where(by_chance < 1, np.clip((distance - by_chance) / (1 - by_chance), 0, 1), np.nan)
