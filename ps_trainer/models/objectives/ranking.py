"""The losses that compare the rows of a group with each other. Each function returns a gradient."""

import numpy as np

from ps_trainer.kernels import allocating_kernel


def softmax_gradient(
    logits: np.ndarray, labels: np.ndarray, weights: np.ndarray, starts: np.ndarray
) -> np.ndarray:
    """A positive row's loss is -log of its softmax probability in its group. Groups begin at `starts`.

    Grades count as shares of a positive, from none for a group's lowest to all for its highest. So their
    scale does not matter.
    """
    sizes = np.diff(starts, append=len(logits))

    def by_group(function: np.ufunc, values: np.ndarray) -> np.ndarray:
        return function.reduceat(values, starts).repeat(sizes)

    highest = by_group(np.maximum, np.where(weights > 0, labels, 0))
    lowest = by_group(np.minimum, np.where(weights > 0, labels, highest))
    span = highest - lowest
    labels = np.divide(labels.clip(lowest, highest) - lowest, span, out=np.sign(highest), where=span > 0)
    logits = np.where(weights > 0, logits, np.finfo(np.float32).min)
    shares = weights * np.exp(logits - by_group(np.maximum, logits))
    shares /= np.maximum(by_group(np.add, shares), np.finfo(np.float32).tiny)
    return by_group(np.add, weights * labels) * shares - weights * labels


@allocating_kernel
def pairwise_gradient(
    logits: np.ndarray, labels: np.ndarray, weights: np.ndarray, starts: np.ndarray
) -> np.ndarray:
    """The loss of a pair of rows is log(1 + exp(lower - higher)), divided by half their group's size.

    Those are the logits of the rows with the lower and the higher label.
    That divisor gives a row about the gradient that log loss does, so the same learning rates suit both.
    """
    gradient = np.zeros(len(logits), np.float32)
    for group, start in enumerate(starts):
        stop = starts[group + 1] if group + 1 < len(starts) else len(logits)
        size = weights[start:stop].sum()
        for high in range(start, stop):
            for low in range(start, stop if labels[high] and weights[high] else start):
                if labels[low] < labels[high]:
                    of_pair = (
                        2 * weights[high] * weights[low] / size / (1 + np.exp(logits[high] - logits[low]))
                    )
                    gradient[high] -= of_pair
                    gradient[low] += of_pair
    return gradient
