"""Spreads the tables' learning rates over a row's ids, where a row has many.

Each id of a row takes its own step towards the row's label, and a model sums the ids. So at a rate that suits
ten ids, three hundred overshoot thirtyfold, and the model learns the noise of each batch.
"""

from functools import lru_cache

import numpy as np

from ps_trainer.config import Config
from ps_trainer.data.rows import Rows

_FULL_STEPS = 10.0  # a row's ids together move at most as far as this many ids would at the full rate


class RateShares:
    def __init__(self, config: Config) -> None:
        features, tables = config.data.sparse, config.tables
        self._table_of = np.array([list(tables).index(each.table_name) for each in features], np.int64)
        self._averaged = np.array([bool(each.sequence) or each.pooling == "mean" for each in features], bool)
        self._whole = np.ones(len(tables), np.float32)
        self._of_widths = lru_cache(1)(self._compute)  # most data have the same ids per row in every batch

    def of(self, rows: Rows) -> np.ndarray:
        """The factor on each table's learning rate for these rows."""
        if len(rows.ids) <= _FULL_STEPS * len(rows):
            return self._whole
        return self._of_widths(tuple(rows.ids_per_row().tolist()))

    def _compute(self, ids_per_row: tuple[float, ...]) -> np.ndarray:
        by_feature = np.array(ids_per_row)
        by_feature[self._averaged] = by_feature[self._averaged].clip(max=1)
        ids = np.bincount(self._table_of, by_feature, len(self._whole))
        return np.minimum(_fair_share(ids) / np.maximum(ids, 1e-9), 1).astype(np.float32)


def _fair_share(ids: np.ndarray) -> float:
    """The cap on any one table's full steps: a max-min fair share of `_FULL_STEPS`, given its ids a row."""
    rising = np.sort(ids)
    left = (_FULL_STEPS - (np.cumsum(rising) - rising)) / np.arange(len(rising), 0, -1)
    return float(left[left < rising][0]) if (left < rising).any() else np.inf
