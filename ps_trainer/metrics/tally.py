"""Counts scores against labels, in sums and a histogram that can be merged and saved."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ps_trainer.metrics import kernels
from ps_trainer.metrics.summary import summarize
from ps_trainer.sigmoid import logits_of


class Counts(NamedTuple):
    """The contents of a tally, for a message. Its size is bounded, however many rows were counted."""

    rows: int
    known: np.ndarray
    sums: np.ndarray
    range: np.ndarray
    filled: np.ndarray  # the numbers of the bins that are in use
    bins: np.ndarray


class Tally:
    def __init__(self, labels: Sequence[str], regression: bool | Sequence[bool] = False) -> None:
        """`regression` holds for all labels, or is a list with a value for each."""
        self._labels, self._has_classes = tuple(labels), ~np.full(len(labels), regression)
        self.rows = 0
        self._known = np.zeros(len(labels), np.int64)  # the rows in which each label is not NaN
        self._sums = np.zeros((len(labels), kernels.SUMS))
        self._range = np.tile([np.inf, -np.inf], (len(labels), 1))  # the least and the greatest score
        self._bins = np.zeros((len(labels), kernels.BINS * any(self._has_classes), kernels.PER_BIN))

    def add(self, labels: np.ndarray, scores: np.ndarray, weights: np.ndarray | None = None) -> None:
        """Labels and scores are [rows, labels]. A label below 1 counts as that share of a positive."""
        shape = (len(labels), len(self._labels))
        labels = np.ascontiguousarray(labels, np.float32).reshape(shape)
        scores = np.ascontiguousarray(scores).reshape(shape)
        logits = logits_of(scores)
        scores = scores.astype(np.float64)
        weights = np.ones(len(labels), np.float32) if weights is None else weights
        weights = np.ascontiguousarray(weights, np.float32).reshape(len(labels))
        kernels.count(
            labels,
            scores,
            logits,
            weights,
            self._sums,
            self._range,
            self._bins,
            self._has_classes,
            self._known,
        )
        self.rows += len(labels)

    def take(self) -> Counts:
        """Returns the counts so far, and resets the tally."""
        bins = kernels.take_filled(self._bins.reshape(-1, kernels.PER_BIN))
        counts = Counts(self.rows, self._known.copy(), self._sums.copy(), self._range.copy(), *bins)
        self.rows, self._known[:], self._sums[:], self._range[:] = 0, 0, 0, (np.inf, -np.inf)
        return counts

    def add_counts(self, counts: Counts) -> None:
        self._add_sums(counts.rows, counts.known, counts.sums, counts.range)
        kernels.add_filled(self._bins.reshape(-1, kernels.PER_BIN), counts.filled, counts.bins)

    def emptied(self) -> "Tally":
        """A new tally of the same labels."""
        return Tally(self._labels, (~self._has_classes).tolist())

    def merge(self, other: "Tally") -> None:
        self._add_sums(other.rows, other._known, other._sums, other._range)
        self._bins += other._bins

    def scale(self, factor: float) -> None:
        self.rows, self._known[:] = round(self.rows * factor), np.rint(self._known * factor)
        self._sums *= factor
        self._bins *= factor

    def scale_to(self, whole: "Tally") -> None:
        """For a sample of the rows of `whole`, which knows their count and their labels exactly."""
        own, exact = self._sums[:, kernels.WEIGHT], whole._sums[:, kernels.WEIGHT]
        factors = np.divide(exact, own, out=np.zeros_like(own), where=own > 0)
        self._sums *= factors[:, None]
        self._bins *= factors[:, None, None]
        for column in (kernels.LABEL, kernels.LABEL_SQUARED):
            self._sums[:, column] = np.where(factors > 0, whole._sums[:, column], 0)
        self.rows, self._known[:] = whole.rows, whole._known

    def _add_sums(self, rows: int, known: np.ndarray, sums: np.ndarray, extremes: np.ndarray) -> None:
        self.rows += rows
        self._known += known
        self._sums += sums
        self._range[:, 0] = np.minimum(self._range[:, 0], extremes[:, 0])
        self._range[:, 1] = np.maximum(self._range[:, 1], extremes[:, 1])

    def summary(self, threshold: float = 0.5) -> dict[str, Any]:
        """The first label's metrics, None where undefined; with several labels, each one's under "labels"."""
        each = {}
        for at, name in enumerate(self._labels):
            bins = self._bins[at] if self._has_classes[at] else self._bins[at, :0]
            each[name] = {
                "rows": int(self._known[at]),
                **summarize(self._sums[at], self._range[at], bins, threshold),
            }
        first = each[self._labels[0]]
        return first if len(each) == 1 else {**first, "labels": each}

    def to_arrays(self) -> dict[str, np.ndarray]:
        """A copy of the tally for a checkpoint, with only the bins that are in use."""
        bins = self._bins.reshape(-1, kernels.PER_BIN)
        filled = np.flatnonzero((bins[:, kernels.NEGATIVE] != 0) | (bins[:, kernels.POSITIVE] != 0))
        return {
            "rows": np.array([self.rows]),
            "known": self._known.copy(),
            "sums": self._sums.copy(),
            "range": self._range.copy(),
            "filled": filled,
            "bins": bins[filled],
        }

    def load_arrays(self, arrays: Mapping[str, np.ndarray]) -> None:
        self.rows = int(arrays["rows"][0])
        self._known[:] = arrays["known"]
        self._sums[:] = arrays["sums"]
        self._range[:] = arrays["range"]
        self._bins[:] = 0
        self._bins.reshape(-1, kernels.PER_BIN)[arrays["filled"]] = arrays["bins"]
