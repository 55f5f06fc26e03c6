"""The losses of `train.loss`, each as its derivative by the logit: training never needs the value."""

from collections.abc import Sequence

import numpy as np

from ps_trainer.config.training import LossTerm


@np.errstate(over="ignore")
def sigmoid(logits: np.ndarray) -> np.ndarray:
    return 1 / (1 + np.exp(-logits))


def loss_slopes(
    terms: Sequence[LossTerm], logits: np.ndarray, scores: np.ndarray, labels: np.ndarray
) -> np.ndarray:
    """The derivative of each row's loss by each of its logits. Several labels' losses add up."""
    first, *others = (term.weight * _SLOPES[term.name](term, logits, scores, labels) for term in terms)
    return sum(others, start=first)


def _logloss(term: LossTerm, logits: np.ndarray, scores: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """The derivative of -w y log p - (1 - y) log(1 - p)."""
    if term.smoothing:
        labels = labels + term.smoothing * (0.5 - labels)
    if term.positive_weight == 1:
        return scores - labels
    return (1 - labels) * scores - term.positive_weight * labels * (1 - scores)


def _focal(term: LossTerm, logits: np.ndarray, scores: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """The derivative of -w y (1 - p)^gamma log p - (1 - y) p^gamma log(1 - p)."""

    def of_positive(logits: np.ndarray) -> np.ndarray:
        miss = sigmoid(-logits)
        return -(miss**term.gamma) * (term.gamma * sigmoid(logits) * np.logaddexp(0, -logits) + miss)

    return term.positive_weight * labels * of_positive(logits) - (1 - labels) * of_positive(-logits)


def _squared(term: LossTerm, outputs: np.ndarray, scores: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """The derivative of (output - y)^2."""
    return 2 * (outputs - labels)


_SLOPES = {"logloss": _logloss, "focal": _focal, "squared": _squared}
