"""The loss of a model of two towers, with the other items of a batch as each query's negatives."""

import numpy as np

from ps_trainer.data.rows import Rows
from ps_trainer.models.contract import Schema


class InBatch:
    """A row whose label is 1 is a query. Its `vectors` are the first tower's and then the second's."""

    def __init__(self, schema: Schema, towers: dict[str, list[str]]) -> None:
        names, (_, of_item) = list(schema.sparse_dims), towers.values()
        self.item = next((names.index(name) for name in of_item if name in names), None)
        """The number of the feature that tells items apart: the second tower's first sparse one."""

    def slopes(self, vectors: np.ndarray, rows: Rows, shows: np.ndarray | None) -> np.ndarray:
        """The derivative by `vectors` of the softmax loss, in which each query has to pick out its own item.

        An item is a negative as often as it occurs, which alone would rank popular items too low. So its
        logit is lowered by the log of its `shows` (Yi et al., 2019). A query's own item may be among its
        negatives: to leave that out would rank popular items too high.
        """
        queries, items = np.hsplit(vectors, 2)
        is_query, item = rows.labels[:, 0] == 1, rows.id_numbers(self.item)
        weights = np.ones(len(rows), np.float32) if rows.weights is None else rows.weights
        frequency = np.bincount(item)[item] + (0 if shows is None else shows)
        logits = queries @ items.T - np.log(frequency, dtype=np.float32)
        slopes = np.exp(logits - logits.max(1, keepdims=True))
        slopes /= slopes.sum(1, keepdims=True)
        slopes[np.diag_indices(len(rows))] -= 1
        slopes *= (weights * is_query)[:, None]
        return np.hstack([slopes @ items, slopes.T @ queries])
