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
    first, *others = (term.weight * _slope(term, logits, scores, labels) for term in terms)
    return sum(others, start=first)


def _slope(term: LossTerm, logits: np.ndarray, scores: np.ndarray, labels: np.ndarray) -> np.ndarray:
    match term.name:
        case "logloss":  # -w y log p - (1 - y) log(1 - p)
            labels = labels + term.smoothing * (0.5 - labels)
            return (1 - labels) * scores - term.positive_weight * labels * (1 - scores)
        case "focal":  # -w y (1 - p)^gamma log p - (1 - y) p^gamma log(1 - p)
            positive, negative = _focal(logits, term.gamma), _focal(-logits, term.gamma)
            return term.positive_weight * labels * positive - (1 - labels) * negative
        case "squared":  # (output - y)^2
            return 2 * (logits - labels)


def _focal(logits: np.ndarray, gamma: float) -> np.ndarray:
    """The derivative of a positive row's focal loss."""
    miss = sigmoid(-logits)
    return -(miss**gamma) * (gamma * sigmoid(logits) * np.logaddexp(0, -logits) + miss)
