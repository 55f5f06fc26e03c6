"""All that is measured on scored rows: a tally of them all, their groups, their slices and their features."""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from ps_trainer.arrays import to_json_array
from ps_trainer.data.rows import Breakdown
from ps_trainer.metrics.features import feature_names, no_counts
from ps_trainer.metrics.groups import (
    GROUP_SUMS,
    GroupedRows,
    GroupSample,
    hash_groups,
    sum_groups,
    summarize_groups,
)
from ps_trainer.metrics.recall import no_hits, summarize_recall
from ps_trainer.metrics.slices import Slices
from ps_trainer.metrics.summary import drop_probability_metrics
from ps_trainer.metrics.tally import Counts, Tally
from ps_trainer.spec import DataSpec

# Rows are buffered before they are sorted into slices and groups, since each slice costs a call per flush.
_ROWS_AT_ONCE = 1 << 16
_BRIEF = ("rows", "auc", "logloss", "mae", "rmse", "actual_rate", "predicted_rate", "label_std", "score_std")
_OF_A_SLICE = (
    *("rows", "auc", "pr_auc", "logloss", "normalized_entropy", "mae", "rmse"),
    *("actual_rate", "predicted_rate", "groups", "gauc", "gauc_by_rows", "ndcg", "mrr"),
)


class Scorecard:
    def __init__(self, data: DataSpec) -> None:
        self._data = data
        self._tally = Tally(data.label_names, data.regressions)
        self._slices = {column: Slices(self._tally) for column in data.slices}
        self._sample = GroupSample()
        # The sums of the groups that were ranked so far, by slice column and value. None is for all rows.
        self._group_sums: dict[tuple[str, str] | None, np.ndarray] = {}
        self._pending: list[tuple[np.ndarray, np.ndarray, np.ndarray, Breakdown]] = []
        self._pending_rows = 0
        self.features = no_counts(data)
        self.hits = no_hits()  # of a retrieval model

    @property
    def rows(self) -> int:
        return self._tally.rows

    def add(
        self, labels: np.ndarray, scores: np.ndarray, weights: np.ndarray | None, breakdown: Breakdown | None
    ) -> None:
        self._tally.add(labels, scores, weights)
        self.add_breakdown(labels, scores, weights, breakdown)

    def add_counts(self, counts: Counts) -> None:
        """Adds rows that were tallied elsewhere. If they have groups or slices, call `add_breakdown` too."""
        self._tally.add_counts(counts)

    def add_breakdown(
        self, labels: np.ndarray, scores: np.ndarray, weights: np.ndarray | None, breakdown: Breakdown | None
    ) -> None:
        if breakdown:
            weights = np.ones(len(labels), np.float32) if weights is None else weights
            self._pending.append((labels, scores.reshape(labels.shape), weights, breakdown))
            self._pending_rows += len(labels)
            if self._pending_rows >= _ROWS_AT_ONCE:
                self._sort_pending()

    def emptied(self) -> "Scorecard":
        return Scorecard(self._data)

    def merge(self, other: "Scorecard") -> None:
        """Adds a finished scorecard. A group that occurs in both counts as two groups."""
        other._rank_groups()
        self._tally.merge(other._tally)
        self.hits += other.hits
        self._sample.level = max(self._sample.level, other._sample.level)
        self._add_group_sums(None, other._group_sums.get(None))
        for column, own in self._slices.items():
            for name, tally in zip(other._slices[column].numbers, other._slices[column].tallies, strict=True):
                number = own.number(name)
                own.tallies[number].merge(tally)
                self._add_group_sums(
                    (column, list(own.numbers)[number]), other._group_sums.get((column, name))
                )

    def scale_to(self, whole: "Scorecard") -> None:
        """Lets a sample stand for all rows: its sums grow, and it takes their count and label rates."""
        self._sort_pending()
        factor = whole.rows / max(self.rows, 1)
        for tally in (tally for own in self._slices.values() for tally in own.tallies):
            tally.scale(factor)
        self._tally.scale_to(whole._tally)

    def brief(self) -> dict[str, dict[str, Any]]:
        """The main metrics of each label, by its name."""
        metrics = self._tally.summary()
        by_label = metrics.get("labels", {self._data.label_names[0]: metrics})
        return {name: {key: own[key] for key in _BRIEF} for name, own in by_label.items()}

    def summary(self, threshold: float = 0.5) -> dict[str, Any]:
        """The metrics by name. Call it after the last row, since a group is ranked only once."""
        self._rank_groups()
        metrics = self._summarize(self._tally, None, threshold) | summarize_recall(self.hits)
        if self._data.group:
            metrics["group_share"] = 0.5**self._sample.level
        if self._slices:
            metrics["slices"] = {
                column: {
                    name: _brief(self._summarize(tally, (column, name), threshold))
                    for name, tally in sorted(zip(own.numbers, own.tallies, strict=True))
                }
                for column, own in self._slices.items()
            }
        return metrics

    def to_arrays(self) -> dict[str, np.ndarray]:
        """A copy for a checkpoint. `index` is JSON, and says what the other arrays are about."""
        self._sort_pending()
        index = {
            "group": self._data.group,
            "halvings": self._sample.level,
            "ranked": list(self._group_sums),
            "slices": {
                column: [list(own.numbers), list(own.by_id.items())] for column, own in self._slices.items()
            },
            "features": feature_names(self._data),
        }
        arrays = self._tally.to_arrays() | {"index": to_json_array(index), "features": self.features.copy()}
        arrays["hits"] = self.hits.copy()
        arrays["group_sums"] = np.array(list(self._group_sums.values()))
        if rows := self._sample.rows():
            arrays |= prefixed("grouped/", rows._asdict())
        for place, own in enumerate(self._slices.values()):
            for number, tally in enumerate(own.tallies):
                arrays |= prefixed(f"slices/{place}/{number}/", tally.to_arrays())
        return arrays

    def load_arrays(self, arrays: Mapping[str, np.ndarray]) -> None:
        """Skips the stored metrics of a group column, slices or features that the config no longer has."""
        self._tally.load_arrays(arrays)
        self.hits[:] = arrays["hits"]
        index, data = json.loads(arrays["index"].tobytes()), self._data
        if index["features"] == feature_names(data):
            self.features[:] = arrays["features"]
        for place, (column, (names, by_id)) in enumerate(index["slices"].items()):
            if own := self._slices.get(column):
                own.by_id = dict(by_id)
                for name in names:
                    number = own.number(name)
                    own.tallies[number].load_arrays(under(f"slices/{place}/{number}/", arrays))
        if index["group"] == data.group:
            self._sample.level = index["halvings"]
            for key, sums in zip(index["ranked"], arrays["group_sums"], strict=True):
                self._add_group_sums(key and tuple(key), sums)
            if (rows := under("grouped/", arrays)) and tuple(index["slices"]) == data.slices:
                self._sample.add(GroupedRows(**rows))

    def _sort_pending(self) -> None:
        if not self._pending:
            return
        *columns, breakdowns = zip(*self._pending, strict=True)
        labels, scores, weights = map(np.concatenate, columns)
        labels, weights = labels.astype(np.float32, copy=False), weights.astype(np.float32, copy=False)
        groups, ids, names = Breakdown.concat(breakdowns)
        self._pending, self._pending_rows = [], 0
        numbers = np.empty(ids.shape, np.uint16)
        for place, own in enumerate(self._slices.values()):
            numbers[:, place] = own.add(ids[:, place], names, labels, scores, weights)
        if groups is not None:
            self._sample.add(GroupedRows(hash_groups(groups), labels, scores, weights, numbers))

    def _rank_groups(self) -> None:
        self._sort_pending()
        if rows := self._sample.rows():
            whole, *by_column = sum_groups(rows, [len(own.tallies) for own in self._slices.values()])
            self._add_group_sums(None, whole[0])
            for (column, own), by_value in zip(self._slices.items(), by_column, strict=True):
                for name, sums in zip(own.numbers, by_value, strict=True):
                    self._add_group_sums((column, name), sums)
            self._sample.clear()

    def _add_group_sums(self, key: tuple[str, str] | None, sums: np.ndarray | None) -> None:
        if sums is not None:
            self._group_sums[key] = self._group_sums.get(key, 0) + sums

    def _summarize(self, tally: Tally, key: tuple[str, str] | None, threshold: float) -> dict[str, Any]:
        metrics = tally.summary(threshold)
        if self._data.group:
            labels = list(metrics.get("labels", {"": metrics}).values())
            sums = self._group_sums.get(key, np.zeros((len(labels), GROUP_SUMS)))
            for own, total in [(metrics, sums[0]), *zip(labels, sums, strict=True)]:
                usable = total if own["rmse"] is not None else np.zeros_like(total)  # a score may be NaN
                own.update(summarize_groups(usable, regression=own["logloss"] is None))
        by_label = metrics.get("labels", {}).values()
        for own, label in [(metrics, self._data.labels[0]), *zip(by_label, self._data.labels, strict=False)]:
            if label.is_graded or self.hits.any():
                drop_probability_metrics(own)
        return metrics


def _brief(metrics: dict[str, Any]) -> dict[str, Any]:
    """Each pass stores the metrics of every slice, so the bulky ones are left out."""
    brief = {key: metrics[key] for key in _OF_A_SLICE if key in metrics}
    if "labels" in metrics:
        brief["labels"] = {name: _brief(own) for name, own in metrics["labels"].items()}
    return brief


def prefixed(prefix: str, arrays: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    return {prefix + name: array for name, array in arrays.items()}


def under(prefix: str, arrays: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    return {name.removeprefix(prefix): array for name, array in arrays.items() if name.startswith(prefix)}
