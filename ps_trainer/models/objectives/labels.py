"""The default objective: the sum of the losses that the config names for each label."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ps_trainer.config import Config
from ps_trainer.config.labels import LossTerm
from ps_trainer.models.objectives.base import LossInputs, Objective
from ps_trainer.models.objectives.ranking import pairwise_gradient, softmax_gradient
from ps_trainer.models.scores import sigmoid

_RANKING: dict[str, Callable[..., np.ndarray]] = {"pairwise": pairwise_gradient, "softmax": softmax_gradient}


class LabelLosses(Objective):
    def __init__(self, config: Config, model: Any) -> None:
        super().__init__(config, model)
        self._terms, self.compares_rows = config.losses, config.ranks_within_groups

    def gradient(self, inputs: LossInputs) -> np.ndarray:
        rows, logits, scores, targets, _ = inputs
        gradient, weights = np.zeros(logits.shape, np.float32), self.weights(rows)
        for at, terms in enumerate(self._terms):
            logit, score, target, weight = (
                np.ascontiguousarray(each[:, at]) for each in (logits, scores, targets, weights)
            )
            for term in terms:
                if ranking := _RANKING.get(term.name):
                    gradient[:, at] += term.weight * ranking(logit, target, weight, rows.run_starts())
                else:
                    gradient[:, at] += term.weight * _pointwise(term, logit, score, target) * weight
        return gradient


def _pointwise(term: LossTerm, logits: np.ndarray, scores: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """The gradient of each row's loss with respect to its logit. The comments give the losses."""
    match term.name:
        case "logloss":  # -w y log p - (1 - y) log(1 - p)
            labels = labels + term.smoothing * (0.5 - labels)
            return (1 - labels) * scores - term.positive_weight * labels * (1 - scores)
        case "focal":  # -w y (1 - p)^gamma log p - (1 - y) p^gamma log(1 - p)
            positive, negative = _focal(logits, term.gamma), _focal(-logits, term.gamma)
            return term.positive_weight * labels * positive - (1 - labels) * negative
        case "fake_negative":  # log loss, times 1 + p for a positive and (1 - p)(1 + p) for a negative
            return (1 + scores) * (1 - scores) * ((1 - labels) * scores - labels)
        case _:  # squared: (output - y)^2
            return 2 * (logits - labels)


def _focal(logits: np.ndarray, gamma: float) -> np.ndarray:
    """The gradient of a positive row's focal loss."""
    miss = sigmoid(-logits)
    return -(miss**gamma) * (gamma * sigmoid(logits) * np.logaddexp(0, -logits) + miss)
