"""Metrics within groups of rows, such as the items of one request: grouped AUC, NDCG and MRR."""

import math
from typing import Any, NamedTuple

import numpy as np

from ps_trainer.data.rows import NO_VALUE
from ps_trainer.kernels import allocating_kernel

MOST_ROWS = 2_000_000

# The sums over groups. WITH_BOTH counts groups whose labels differ, and RELEVANT those with a positive.
GROUPS, WITH_BOTH, AUC, WEIGHT, WEIGHTED_AUC, RELEVANT, NDCG, RECIPROCAL_RANK = range(GROUP_SUMS := 8)


class GroupedRows(NamedTuple):
    hashes: np.ndarray  # uint64: of each row's group
    labels: np.ndarray  # float32 [rows, labels]
    scores: np.ndarray  # [rows, labels]
    weights: np.ndarray  # float32
    slices: np.ndarray  # uint16 [rows, columns of `data.slices`]: the number of the row's value

    def take(self, which: np.ndarray) -> "GroupedRows":
        return GroupedRows(*(array[which] for array in self))


class GroupSample:
    """Holds rows until they are ranked, since more rows of any group may come until the end.

    Past `MOST_ROWS`, it drops whole groups by their hash, half of them at a time. Which groups remain
    depends on the rows alone, and not on their order.
    """

    def __init__(self) -> None:
        self.level = 0  # the sample holds a share of 2**-level of the groups
        self._parts: list[GroupedRows] = []
        self._rows = 0

    def add(self, rows: GroupedRows) -> None:
        self._parts.append(kept := self._kept(rows))
        self._rows += len(kept.hashes)
        while self._rows > MOST_ROWS:
            self.level += 1
            self._parts = [self._kept(part) for part in self._parts]
            self._rows = sum(len(part.hashes) for part in self._parts)

    def rows(self) -> GroupedRows | None:
        if len(self._parts) > 1:
            self._parts = [GroupedRows(*map(np.concatenate, zip(*self._parts, strict=True)))]
        return self._parts[0] if self._rows else None

    def clear(self) -> None:
        self._parts, self._rows = [], 0

    def _kept(self, rows: GroupedRows) -> GroupedRows:
        usable = (rows.hashes != _NO_GROUP) & (rows.weights > 0)
        return rows.take(usable & (rows.hashes < 2**64 >> self.level))


def hash_groups(ids: np.ndarray) -> np.ndarray:
    """A one-to-one hash, so no two groups merge. Its high bits are uniform, and decide which are sampled."""
    for factor in (0xBF58476D1CE4E5B9, 0x94D049BB133111EB):
        ids = (ids + np.uint64(factor)) * np.uint64(factor)
        ids ^= ids >> np.uint64(31)
    return ids


_NO_GROUP = hash_groups(np.array([NO_VALUE], np.uint64))[0]


def sum_groups(rows: GroupedRows, values: list[int]) -> list[np.ndarray]:
    """Sums of shape [values, labels, GROUP_SUMS]: first over all rows, then for each column of slices.

    `values` is the number of values in each of those columns. All rows together count as one value.
    """
    labels = rows.labels.shape[1]
    sums = [np.zeros((count, labels, GROUP_SUMS)) for count in (1, *values)]
    numbers = np.unique(rows.hashes, return_inverse=True)[1]
    for label in range(labels):
        truth, scores = rows.labels[:, label], rows.scores[:, label]
        scores = scores.astype(np.float64)
        order = np.argsort(numbers << 32 | np.unique(-scores, return_inverse=True)[1])
        order = order[~np.isnan(truth[order])]
        for into, slices in zip(sums, (np.zeros(len(scores), np.uint16), *rows.slices.T), strict=True):
            own = order[np.argsort(slices[order], kind="stable")]
            _rank(numbers[own], slices[own], truth[own], scores[own], rows.weights[own], into, label)
    return sums


def summarize_groups(sums: np.ndarray, regression: bool) -> dict[str, Any]:
    """One label's grouped metrics by name. A regression has no classes, so it gets NDCG alone."""

    def mean(total: int, count: int, needs_classes: bool = True) -> float | None:
        defined = sums[count] > 0 and not (needs_classes and regression)
        return float(sums[total] / sums[count]) if defined else None

    return {
        "groups": int(sums[GROUPS]),
        "gauc": mean(AUC, WITH_BOTH),
        "gauc_by_rows": mean(WEIGHTED_AUC, WEIGHT),
        "ndcg": mean(NDCG, RELEVANT, needs_classes=False),
        "mrr": mean(RECIPROCAL_RANK, RELEVANT),
    }


@allocating_kernel
def _rank(
    groups: np.ndarray,
    slices: np.ndarray,
    labels: np.ndarray,
    scores: np.ndarray,
    weights: np.ndarray,
    sums: np.ndarray,
    label: int,
) -> None:
    """Adds each group to its slice's sums. Rows are ordered by slice, by group and by falling score."""
    start = 0
    for stop in range(1, len(groups) + 1):
        if stop == len(groups) or groups[stop] != groups[start] or slices[stop] != slices[start]:
            _add_group(
                labels[start:stop], scores[start:stop], weights[start:stop], sums[slices[start], label]
            )
            start = stop


@allocating_kernel
def _add_group(labels: np.ndarray, scores: np.ndarray, weights: np.ndarray, sums: np.ndarray) -> None:
    """Adds one group's metrics to the sums. Tied scores get the mean over all their possible orders.

    With grades, AUC is over the pairs whose grades differ, and MRR is of the group's highest grade.
    """
    grades = np.sort(labels)
    gain = reciprocal_rank = 0.0
    start = 0
    while start < len(labels):
        stop, hits, tied_gain, discounts = start, 0, 0.0, 0.0
        while stop == start or (stop < len(labels) and scores[stop] == scores[start]):
            hits += labels[stop] == grades[-1]
            tied_gain += max(labels[stop], 0)
            discounts += 1 / math.log2(stop + 2)
            stop += 1
        gain += tied_gain * discounts / (stop - start)
        if hits and not reciprocal_rank:
            none_yet = 1.0
            for rank in range(start, stop - hits + 1):
                chance = hits / (stop - rank)
                reciprocal_rank += none_yet * chance / (rank + 1)
                none_yet *= 1 - chance
        start = stop

    sums[GROUPS] += 1
    if grades[0] < grades[-1]:
        auc, weight = _share_in_order(labels, scores, weights, grades), weights.astype(np.float64).sum()
        sums[WITH_BOTH] += 1
        sums[AUC] += auc
        sums[WEIGHT] += weight
        sums[WEIGHTED_AUC] += weight * auc
    if grades[-1] > 0:
        best = 0.0
        for rank, value in enumerate(grades[::-1]):
            best += max(value, 0) / math.log2(rank + 2)
        sums[RELEVANT] += 1
        sums[NDCG] += gain / best
        sums[RECIPROCAL_RANK] += reciprocal_rank


@allocating_kernel
def _share_in_order(labels: np.ndarray, scores: np.ndarray, weights: np.ndarray, grades: np.ndarray) -> float:
    """Of the pairs whose labels differ, the weighted share in which the higher one scores more.

    Rows come by falling score. A Fenwick tree holds the weight of the rows so far by the rank of their
    label among `grades`, the sorted labels, so a large group takes no quadratic time.
    """
    ranks = len(grades) - np.searchsorted(grades, labels)  # the highest label has the lowest
    tree, by_rank = np.zeros(len(grades) + 1), np.zeros(len(grades) + 1)
    area = pairs = total = 0.0
    start = 0
    for stop in range(1, len(labels) + 1):
        if stop < len(labels) and scores[stop] == scores[start]:
            continue
        # Looking before and after the tied rows are added counts the pairs among them by half.
        for is_added in (False, True):
            for row in range(start, stop):
                at = ranks[row] - 1
                while at:
                    area += weights[row] * tree[at] / 2
                    at -= at & -at
            for row in range(start, start if is_added else stop):
                at = ranks[row]
                pairs += weights[row] * (total - by_rank[at])
                total, by_rank[at] = total + weights[row], by_rank[at] + weights[row]
                while at < len(tree):
                    tree[at] += weights[row]
                    at += at & -at
        start = stop
    return min(area / pairs, 1.0) if pairs > 0 else 0.5
