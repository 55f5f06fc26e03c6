"""Recall of a retrieval model: how often a query's own item is among those that it scores highest."""

import numpy as np

from ps_trainer.data.rows import Rows

DEPTHS = (1, 10, 50)


def no_hits() -> np.ndarray:
    """Zeroed sums: the weight of the queries with a hit in the top k for each k, then of all queries."""
    return np.zeros(len(DEPTHS) + 1)


def count_hits(vectors: np.ndarray, rows: Rows, item_feature: int | None) -> np.ndarray:
    """Ranks the distinct items of these rows for each row whose label is 1.

    `vectors` are the queries' and the items', side by side. Half of the items that tie count as ahead.
    """
    queries, items = np.hsplit(vectors, 2)
    is_query, item = rows.labels[:, 0] == 1, rows.id_numbers(item_feature)
    scores = queries[is_query] @ items[np.unique(item, return_index=True)[1]].T
    own = np.take_along_axis(scores, item[is_query, None], axis=1)
    ranks = (scores > own).sum(1) + ((scores == own).sum(1) + 1) / 2
    weights = np.ones(len(rows)) if rows.weights is None else rows.weights.astype(np.float64)
    return hits_of(ranks, weights[is_query])


def hits_of(ranks: np.ndarray, weights: np.ndarray) -> np.ndarray:
    return (ranks <= np.array([*DEPTHS, np.inf])[:, None]) @ weights


def summarize_recall(hits: np.ndarray) -> dict[str, float]:
    *within, queries = hits.tolist()
    return {f"recall_at_{k}": each / queries for k, each in zip(DEPTHS, within, strict=True) if queries}
