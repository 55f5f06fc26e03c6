"""Finds a column that gives the label away, by training a model on that column alone."""

import numpy as np

_LEAST_ROWS = 10  # of each class
_TOO_GOOD_AUC, _TOO_GOOD_FIT = 0.98, 0.95
_CHANCE = 1e-5
FOLLOWS_LABEL = "it has one value wherever the label is 0, and others only where it is 1"
PREDICTS_LABEL = "by itself it predicts the label almost without error"


def why_it_leaks(values: np.ndarray, labels: np.ndarray, *, as_numbers: bool) -> str | None:
    """Says how the values give the label away, or returns None. Rows with a NaN label are ignored."""
    values, labels = values[~np.isnan(labels)], labels[~np.isnan(labels)].astype(np.float64)
    if _follows_label(values, labels):
        return FOLLOWS_LABEL
    return PREDICTS_LABEL if _predicts_label(values, labels, as_numbers) else None


def _follows_label(values: np.ndarray, labels: np.ndarray) -> bool:
    """Whether a column has one value while the label is 0, and others only when it is 1."""
    if not _has_both_classes(labels):
        return False
    distinct, counts = np.unique(values[labels == 0], return_counts=True)
    others = labels[values != distinct[counts.argmax()]]
    positives = float(others.sum())
    is_one_sided = counts.max() >= 0.99 * counts.sum() and positives >= 0.98 * len(others)
    return bool(is_one_sided and positives >= 0.05 * labels.sum() and labels.mean() ** positives < _CHANCE)


def _predicts_label(values: np.ndarray, labels: np.ndarray, as_numbers: bool) -> bool:
    """Whether leave-one-out target encoding, by id or by quantile, predicts the label too well."""
    is_binary = np.isin(labels, (0, 1)).all()
    if not (_has_both_classes(labels) if is_binary else len(labels) >= 100 and np.ptp(labels)):
        return False
    if as_numbers:
        edges = np.quantile(values, np.linspace(0, 1, min(len(values) // 10, 200)), method="nearest")
        values = np.searchsorted(edges, values) + np.searchsorted(edges, values, "right")
    targets = labels if is_binary else ranks(labels)
    _, bins, sizes = np.unique(values, return_inverse=True, return_counts=True)
    scores = (np.bincount(bins, targets)[bins] - targets + 0.1 * targets.mean()) / (sizes[bins] - 0.9)
    if is_binary:
        return _auc(scores, labels) >= _TOO_GOOD_AUC
    return bool(1 - np.mean((scores - targets) ** 2) / targets.var() >= _TOO_GOOD_FIT)


def _auc(scores: np.ndarray, labels: np.ndarray) -> float:
    order = ranks(scores)
    return float(0.5 + order[labels == 1].mean() - order[labels == 0].mean())


def ranks(values: np.ndarray) -> np.ndarray:
    """Returns ranks from 0 to 1, in which equal values share their mean."""
    _, places, counts = np.unique(values, return_inverse=True, return_counts=True)
    return (counts.cumsum() - counts / 2)[places] / len(values)


def _has_both_classes(labels: np.ndarray) -> bool:
    zeros, ones = np.count_nonzero(labels == 0), np.count_nonzero(labels == 1)
    return bool(zeros + ones == len(labels) and min(zeros, ones) >= _LEAST_ROWS)
