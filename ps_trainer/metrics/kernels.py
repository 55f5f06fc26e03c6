"""The compiled loops of a tally: one over rows, one over bins."""

import math

import numpy as np
from numba import njit

# The sums of one label, each weighted by row.
WEIGHT, LABEL, SCORE, SCORE_SQUARED, LOGLOSS, ERROR, ERROR_SQUARED = range(SUMS := 7)
# What a bin holds: the weight of its negatives, that of its positives, and the weighted sum of its scores.
NEGATIVE, POSITIVE, SCORES = range(PER_BIN := 3)

# Bins are even in the logit, so that scores which crowd near 0 or 1 stay apart.
BINS_PER_LOGIT = 256
LOGIT_LIMIT = 16
BINS = 2 * LOGIT_LIMIT * BINS_PER_LOGIT

_CLIP = float(np.finfo(np.float32).eps)  # log loss keeps scores this far from 0 and 1, as scikit-learn does


@njit(nogil=True, cache=True, error_model="numpy")
def count(
    labels: np.ndarray,
    scores: np.ndarray,
    weights: np.ndarray,
    all_sums: np.ndarray,
    extremes: np.ndarray,
    bins: np.ndarray,
) -> None:
    """Adds rows to the sums, extremes and bins of each label.

    A score that is NaN leaves NaN in the sums. A regression has no bins, and gets no log loss.
    """
    for column in range(labels.shape[1]):
        sums = all_sums[column]
        for row in range(len(labels)):
            label, score = np.float64(labels[row, column]), np.float64(scores[row, column])
            weight = np.float64(weights[row])
            sums[WEIGHT] += weight
            sums[LABEL] += weight * label
            sums[SCORE] += weight * score
            sums[SCORE_SQUARED] += weight * score * score
            sums[ERROR] += weight * abs(score - label)
            sums[ERROR_SQUARED] += weight * (score - label) * (score - label)
            extremes[column, 0] = min(extremes[column, 0], score)
            extremes[column, 1] = max(extremes[column, 1], score)
            if bins.shape[1] and math.isfinite(score):
                clipped = min(max(score, _CLIP), 1 - _CLIP)
                log_hit, log_miss = math.log(clipped), math.log(1 - clipped)
                sums[LOGLOSS] -= weight * (label * log_hit + (1 - label) * log_miss)
                index = int((log_hit - log_miss + LOGIT_LIMIT) * BINS_PER_LOGIT)
                bins[column, index, NEGATIVE] += weight * (1 - label)
                bins[column, index, POSITIVE] += weight * label
                bins[column, index, SCORES] += weight * score


@njit(nogil=True, cache=True, error_model="numpy")
def walk_bins(
    bins: np.ndarray, threshold: float, edges: np.ndarray, buckets: np.ndarray
) -> tuple[float, ...]:
    """Walks down from the highest scores, and adds each bin to the bucket between two edges that holds it.

    Gives the areas under the ROC and precision-recall curves, not yet divided by the classes' weights;
    the negatives and positives from the threshold up; and all negatives and positives.
    """
    negatives = positives = roc_area = precision_area = false_alarms = hits = 0.0
    bucket = len(buckets) - 1
    for index in range(len(bins) - 1, -1, -1):
        negative, positive = bins[index, NEGATIVE], bins[index, POSITIVE]
        if negative + positive == 0:
            continue
        roc_area += negative * (positives + positive / 2)
        negatives += negative
        positives += positive
        precision_area += positive * positives / (positives + negatives)
        score = np.float32(bins[index, SCORES] / (negative + positive))
        if score >= np.float32(threshold):
            false_alarms, hits = negatives, positives
        while bucket and score < np.float32(edges[bucket]):
            bucket -= 1
        for part in range(PER_BIN):
            buckets[bucket, part] += bins[index, part]
    return roc_area, precision_area, false_alarms, hits, negatives, positives
