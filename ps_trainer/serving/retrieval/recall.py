"""Recall over a whole catalogue, by exact search, beside that of its most popular items."""

import logging
from typing import Any

import numpy as np

from ps_trainer.data.rows import Rows
from ps_trainer.metrics.recall import DEPTHS, hits_of, no_hits, summarize_recall
from ps_trainer.serving.model import ServedModel
from ps_trainer.serving.retrieval.catalogue import Catalogue, identifying_feature
from ps_trainer.serving.retrieval.towers import towers_of

log = logging.getLogger("ps_trainer")

_ITEMS_AT_ONCE = 1024
_ROUNDING = 5e-7  # dot products that differ by this share of their vectors' lengths are equal


class CatalogueRecall:
    def __init__(self, model: ServedModel, catalogue: Catalogue) -> None:
        self._model, (self._feature, _), (self._tower, _) = (
            model,
            identifying_feature(model),
            towers_of(model),
        )
        order = catalogue.ids.argsort()
        self._ids, self._order = catalogue.ids[order], order
        self._vectors = np.concatenate(list(catalogue.vectors(model)))
        # For each half-life of the stats: each item's rank by the clicks that the dump has learned.
        self._popular = [_ranks_within(each) for each in model.recent_clicks(self._feature, catalogue.ids).T]
        self._hits, self._unlisted = [no_hits() for _ in range(1 + len(self._popular))], 0.0
        if not self._popular:
            log.warning("the dump has no embedding.stats, so it does not tell which items are popular")

    def add(self, rows: Rows) -> None:
        """Each row whose label is 1 is a query. It is a miss if the catalogue does not list its item."""
        rows = rows.take(np.flatnonzero(rows.labels[:, 0] == 1))
        if not len(rows):
            return
        filled, places = rows.first_ids(self._feature)
        at = self._ids.searchsorted(rows.ids[places]).clip(max=len(self._ids) - 1)
        is_listed = self._ids[at] == rows.ids[places]
        listed, items = filled[is_listed], self._order[at[is_listed]]
        by_model = _ranks(self._model.embed(self._tower, rows)[listed], self._vectors, items)
        weights = np.ones(len(rows)) if rows.weights is None else rows.weights.astype(np.float64)
        self._unlisted += np.delete(weights, listed).sum()
        for hits, own in zip(self._hits, [by_model, *(each[items] for each in self._popular)], strict=True):
            ranks = np.full(len(rows), np.inf)
            ranks[listed] = own
            hits += hits_of(ranks, weights)

    def summary(self) -> dict[str, Any]:
        """The popular items are those of the half-life that does best."""
        ours, *popular = map(summarize_recall, self._hits)
        queries = self._hits[0][-1]
        found = {"items": len(self._ids), "unlisted": float(self._unlisted / queries) if queries else None}
        for name, recall in ours.items():
            found |= {name: recall, f"popular_{name}": max((each[name] for each in popular), default=None)}
        return found


def _ranks(queries: np.ndarray, vectors: np.ndarray, items: np.ndarray) -> np.ndarray:
    """The rank of each query's item, or some rank beyond the deepest. Half of those that tie are ahead."""
    own = np.einsum("qd,qd->q", queries, vectors[items])[:, None]
    margin = _ROUNDING * (np.linalg.norm(queries, axis=1) * np.linalg.norm(vectors[items], axis=1))[:, None]
    ranks, open_ = np.full(len(queries), 0.5), np.arange(len(queries))
    for start in range(0, len(vectors), _ITEMS_AT_ONCE):
        scores = queries[open_] @ vectors[start : start + _ITEMS_AT_ONCE].T
        near = np.flatnonzero(scores.max(axis=1) >= (own - margin)[open_, 0])
        leads, margins = scores[near] - own[open_[near]], margin[open_[near]]
        ranks[open_[near]] += ((leads > margins).sum(axis=1) + (leads >= -margins).sum(axis=1)) / 2
        open_ = open_[ranks[open_] <= max(DEPTHS)]
    return ranks


def _ranks_within(values: np.ndarray) -> np.ndarray:
    """From 1 for the largest. Values that tie share their mean rank."""
    ordered = np.sort(-values)
    return (ordered.searchsorted(-values, "left") + ordered.searchsorted(-values, "right") + 1) / 2
