"""The labels' losses, each as its derivative by the logit: training never needs the value."""

from collections.abc import Callable

import numpy as np

from ps_trainer.config import Config
from ps_trainer.config.labels import LossTerm
from ps_trainer.data.rows import Rows
from ps_trainer.errors import UserError
from ps_trainer.models.loss.ranking import pairwise_slopes, softmax_slopes

_WITHIN_GROUPS: dict[str, Callable[..., np.ndarray]] = {
    "pairwise": pairwise_slopes,
    "softmax": softmax_slopes,
}


@np.errstate(over="ignore")
def sigmoid(logits: np.ndarray) -> np.ndarray:
    return 1 / (1 + np.exp(-logits))


def to_scores(logits: np.ndarray, regressions: tuple[bool, ...]) -> np.ndarray:
    """A regression's output is its score."""
    if any(regressions):
        return np.ascontiguousarray(np.where(regressions, logits, sigmoid(logits)))
    return np.ascontiguousarray(sigmoid(logits))


class LabelLosses:
    """Several labels' losses add up. Where a label is unknown, it has none."""

    def __init__(self, config: Config) -> None:
        labels, self._terms = config.data.label, config.losses
        self._weights = np.array([label.weight for label in labels], np.float32)
        self._are_alike = all(each.weight == 1 and not each.optional and not each.given for each in labels)

    def slopes(self, rows: Rows, logits: np.ndarray, scores: np.ndarray, targets: np.ndarray) -> np.ndarray:
        """The derivative by each logit. `targets` are the labels as they are learned, with 0 for unknown."""
        slopes, weights = np.zeros(logits.shape, np.float32), self._weights_by_label(rows)
        for at, terms in enumerate(self._terms):
            logit, score, target, weight = (
                np.ascontiguousarray(each[:, at]) for each in (logits, scores, targets, weights)
            )
            for term in terms:
                if within_groups := _WITHIN_GROUPS.get(term.name):
                    slopes[:, at] += term.weight * within_groups(logit, target, weight, rows.run_starts())
                else:
                    slopes[:, at] += term.weight * _slope(term, logit, score, target) * weight
        return slopes

    def weigh_own(self, rows: Rows, shape: tuple[int, ...]) -> np.ndarray:
        """The factor on each of the losses that a model's own `loss` has returned."""
        if shape == rows.labels.shape:
            return self._weights_by_label(rows)
        if not self._are_alike:
            raise UserError(
                "model.name: loss(logits, labels) must return a loss for each row and label, in the shape of "
                "the logits, since data.label has optional, given or a weight"
            )
        if rows.weights is None:  # one number is a mean, as torch's losses give by default
            return np.full(shape, 1 if shape else len(rows), np.float32)
        if not shape:
            raise not_by_row()
        return np.tile(rows.weights[:, None], shape[1])

    def _weights_by_label(self, rows: Rows) -> np.ndarray:
        weights = ~np.isnan(rows.labels) * self._weights
        return weights if rows.weights is None else weights * rows.weights[:, None]


def not_by_row() -> UserError:
    return UserError(
        "model.name: loss(logits, labels) must return a tensor with one loss for each row, such as "
        'reduction="none" gives. Their mean will do only if rows are neither weighted nor sampled'
    )


def _slope(term: LossTerm, logits: np.ndarray, scores: np.ndarray, labels: np.ndarray) -> np.ndarray:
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
    """The derivative of a positive row's focal loss."""
    miss = sigmoid(-logits)
    return -(miss**gamma) * (gamma * sigmoid(logits) * np.logaddexp(0, -logits) + miss)
