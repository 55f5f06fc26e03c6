"""The compiled loops that add rows to a tally, and one tally to another."""

import math

import numpy as np

from ps_trainer.kernels import allocating_kernel, inlined, kernel

# The sums of one label, each weighted by row.
WEIGHT, LABEL, SCORE, SCORE_SQUARED, LOGLOSS, ERROR, ERROR_SQUARED, LABEL_SQUARED = range(SUMS := 8)
# What a bin holds: the weight of its negatives, that of its positives, and the weighted sum of its scores.
NEGATIVE, POSITIVE, SCORES = range(PER_BIN := 3)

# Bins have equal widths in logit space, which keeps scores near 0 or 1 apart. Beyond the limit on each
# side they grow ever wider, so that the tail's bins reach to infinity.
BINS_PER_LOGIT = 256
LOGIT_LIMIT = 16
TAIL_BINS = 2048
BINS = 2 * (LOGIT_LIMIT * BINS_PER_LOGIT + TAIL_BINS)

_CLIP = float(np.finfo(np.float32).eps)  # log loss keeps scores this far from 0 and 1, as scikit-learn does


@kernel
def count(
    labels: np.ndarray,
    scores: np.ndarray,
    logits: np.ndarray,
    weights: np.ndarray,
    all_sums: np.ndarray,
    extremes: np.ndarray,
    bins: np.ndarray,
    has_classes: np.ndarray,
    known: np.ndarray,
) -> None:
    """Adds rows to the sums, extremes and bins of each label, and counts those in which it is `known`.

    A score that is NaN leaves NaN in the sums. A regression has no bins, and gets no log loss.
    A grade above 1 counts as one positive.
    """
    for column in range(labels.shape[1]):
        sums = all_sums[column]
        for row in range(len(labels)):
            label, score = np.float64(labels[row, column]), np.float64(scores[row, column])
            if math.isnan(label):
                continue
            if has_classes[column] and label > 1:
                label = np.float64(1)
            weight = np.float64(weights[row])
            known[column] += 1
            sums[WEIGHT] += weight
            sums[LABEL] += weight * label
            sums[LABEL_SQUARED] += weight * label * label
            sums[SCORE] += weight * score
            sums[SCORE_SQUARED] += weight * score * score
            sums[ERROR] += weight * abs(score - label)
            sums[ERROR_SQUARED] += weight * (score - label) * (score - label)
            extremes[column, 0] = min(extremes[column, 0], score)
            extremes[column, 1] = max(extremes[column, 1], score)
            if has_classes[column] and math.isfinite(score):
                clipped = min(max(score, _CLIP), 1 - _CLIP)
                log_hit, log_miss = math.log(clipped), math.log(1 - clipped)
                sums[LOGLOSS] -= weight * (label * log_hit + (1 - label) * log_miss)
                index = _bin_of(logits[row, column])
                bins[column, index, NEGATIVE] += weight * (1 - label)
                bins[column, index, POSITIVE] += weight * label
                bins[column, index, SCORES] += weight * score


@inlined
def _bin_of(logit: float) -> int:
    size = abs(logit)
    place = min(size, LOGIT_LIMIT) * BINS_PER_LOGIT + TAIL_BINS * (1 - LOGIT_LIMIT / max(size, LOGIT_LIMIT))
    return min(int(BINS // 2 + math.copysign(place, logit)), BINS - 1)


@allocating_kernel
def take_filled(bins: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the indices and contents of the bins that are in use, and empties those bins."""
    numbers, found = np.empty(len(bins), np.int32), 0
    for number in range(len(bins)):
        numbers[found] = number
        found += (bins[number, NEGATIVE] != 0) | (bins[number, POSITIVE] != 0)
    taken = np.empty((found, PER_BIN))
    for at in range(found):
        for column in range(PER_BIN):
            taken[at, column], bins[numbers[at], column] = bins[numbers[at], column], 0
    return numbers[:found], taken


@kernel
def add_filled(bins: np.ndarray, numbers: np.ndarray, added: np.ndarray) -> None:
    for at, number in enumerate(numbers):
        for column in range(PER_BIN):
            bins[number, column] += added[at, column]
