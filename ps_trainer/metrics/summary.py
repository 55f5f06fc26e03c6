"""Turns one label's sums and histogram into named metrics."""

import math
from itertools import pairwise
from typing import Any

import numpy as np

from ps_trainer.metrics import kernels

# The buckets are narrow near 0, where most scores of a click model lie.
_CALIBRATION_EDGES = np.array([0, 0.001, 0.003, 0.01, 0.03, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 1])

_KEYS = (
    *("auc", "logloss", "actual_rate", "predicted_rate", "pr_auc", "precision", "recall", "specificity"),
    *("f1", "accuracy", "confusion", "mae", "rmse", "normalized_entropy", "calibration"),
    *("label_std", "score_std", "score_min", "score_max"),
)
_OF_PROBABILITIES = (
    *("logloss", "predicted_rate", "precision", "recall", "specificity", "f1", "accuracy", "confusion"),
    *("mae", "rmse", "normalized_entropy", "calibration"),
)


def summarize(sums: np.ndarray, extremes: np.ndarray, bins: np.ndarray, threshold: float) -> dict[str, Any]:
    """One label's metrics by name, with None for those that are undefined. A regression has no bins."""
    metrics: dict[str, Any] = dict.fromkeys(_KEYS)
    if sums[kernels.WEIGHT] <= 0 or not np.isfinite(sums).all():
        return metrics
    means = (sums / sums[kernels.WEIGHT]).tolist()
    rate, mean_score = means[kernels.LABEL], means[kernels.SCORE]
    least, greatest = extremes.tolist()
    variance = max(means[kernels.SCORE_SQUARED] - mean_score**2, 0) if least < greatest else 0
    metrics.update(
        actual_rate=rate,
        predicted_rate=mean_score,
        mae=means[kernels.ERROR],
        rmse=math.sqrt(means[kernels.ERROR_SQUARED]),
        label_std=math.sqrt(max(means[kernels.LABEL_SQUARED] * (1 - 1e-12) - rate**2, 0)),
        score_std=math.sqrt(variance),
        score_min=least,
        score_max=greatest,
    )
    if len(bins):
        logloss = means[kernels.LOGLOSS]
        entropy = -rate * math.log(rate) - (1 - rate) * math.log1p(-rate) if 0 < rate < 1 else 0
        metrics.update(
            _of_histogram(bins, threshold), logloss=logloss, normalized_entropy=_ratio(logloss, entropy)
        )
    return metrics


def drop_probability_metrics(metrics: dict[str, Any]) -> None:
    """For scores that give only an order, as those of two towers or of a ranking loss do."""
    metrics.update(dict.fromkeys(_OF_PROBABILITIES))


def _of_histogram(bins: np.ndarray, threshold: float) -> dict[str, Any]:
    """Computes the ranking and threshold metrics. All rows of a bin count as if they had its mean score."""
    filled = bins[np.flatnonzero(bins[:, kernels.NEGATIVE] + bins[:, kernels.POSITIVE])[::-1]]
    negative, positive, scores = filled.T
    means = (scores / (negative + positive)).astype(np.float32)
    positives_so_far, weight_so_far = positive.cumsum(), (negative + positive).cumsum()
    flagged = means >= np.float32(threshold)
    false_alarms, hits, _ = filled[flagged].sum(axis=0).tolist()
    rejections, misses, _ = filled[~flagged].sum(axis=0).tolist()
    negatives, positives = false_alarms + rejections, hits + misses
    metrics = {
        "auc": _ratio((negative * (positives_so_far - positive / 2)).sum(), positives * negatives),
        "pr_auc": _ratio((positive * positives_so_far / weight_so_far).sum(), positives),
        "precision": _ratio(hits, hits + false_alarms),
        "recall": _ratio(hits, positives),
        "specificity": _ratio(rejections, negatives),
        "f1": _ratio(2 * hits, 2 * hits + false_alarms + misses),
        "accuracy": _ratio(hits + rejections, positives + negatives),
        "confusion": {"tp": hits, "fp": false_alarms, "fn": misses, "tn": rejections},
        "calibration": _calibration(filled, means),
    }
    # Without negatives any scores are precise, and the other two only repeat the recall.
    return metrics if negatives else metrics | dict.fromkeys(("pr_auc", "precision", "f1", "accuracy"))


def _calibration(bins: np.ndarray, means: np.ndarray) -> list[dict[str, float]]:
    bucket = np.digitize(means, _CALIBRATION_EDGES[1:-1].astype(np.float32))
    sums = (np.bincount(bucket, part, len(_CALIBRATION_EDGES) - 1).tolist() for part in bins.T)
    ranges = pairwise(_CALIBRATION_EDGES.tolist())
    return [
        {"low": low, "high": high, "weight": weight, "predicted": scores / weight, "actual": hits / weight}
        for (low, high), misses, hits, scores in zip(ranges, *sums, strict=True)
        if (weight := misses + hits)
    ]


def _ratio(part: float, whole: float) -> float | None:
    return float(part / whole) if whole > 0 else None
