"""The sigmoid that makes scores of logits without losing their order, and its inverse.

The plain sigmoid rounds to 1 from a logit of 17 in float32 and of 37 in float64, and to 0 far below zero.
So beyond a knee on each side, the score approaches its limit far more slowly. It stays within 1e-5 of the
plain sigmoid. In float64 each float32 logit beyond the knees has a score of its own. Float32 has only about
150 numbers above its upper knee, so there it tells apart logits that differ by a few percent.
"""

import math

import numpy as np

KNEES = {4: (-50.0, 11.6), 8: (-500.0, 14.0)}  # by the bytes of a score
SPAN = 90  # the log of the greatest float32 is less than this


@np.errstate(all="ignore")
def ordered_sigmoid(logits: np.ndarray, dtype: type[np.floating]) -> np.ndarray:
    (low, high), logits = KNEES[dtype().itemsize], logits.astype(np.float64)
    scores = 1 / (1 + np.exp(-logits))
    if (below := logits < low).any():
        scores[below] = plain(low) * (low / logits[below]) ** 2
    if (above := logits > high).any():
        ratio = logits[above] / high
        left = 1 / ratio if dtype is np.float32 else np.maximum(1 - np.log(ratio) / SPAN, 0)
        scores[above] = 1 - plain(-high) * left
    return scores.astype(dtype, copy=False)


@np.errstate(all="ignore")
def logits_of(scores: np.ndarray) -> np.ndarray:
    """The inverse of `ordered_sigmoid`, in float64. A score beyond 0 or 1 counts as that."""
    (low, high), is_single = KNEES[scores.itemsize], scores.dtype == np.float32
    scores = scores.astype(np.float64).clip(0, 1)
    logits = np.log(scores / (1 - scores))
    if (below := logits < low).any():
        logits[below] = low * np.sqrt(plain(low) / scores[below])
    if (above := logits > high).any():
        left = (1 - scores[above]) / plain(-high)
        logits[above] = high / left if is_single else high * np.exp((1 - left) * SPAN)
    return logits


def plain(logit: float) -> float:
    return 1 / (1 + math.exp(-logit))
