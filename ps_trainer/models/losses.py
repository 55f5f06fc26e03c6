"""The losses of `train.loss`, each as its derivative by the logit: training never needs the value."""

from collections.abc import Sequence

from torch import Tensor
from torch.nn.functional import logsigmoid

from ps_trainer.config.training import LossTerm


def loss_slopes(terms: Sequence[LossTerm], logits: Tensor, labels: Tensor) -> Tensor:
    """The derivative of each row's loss by each of its logits. Several labels' losses add up."""
    slopes = [_scaled(_SLOPES[term.name](term, logits, labels), term.weight) for term in terms]
    return sum(slopes[1:], start=slopes[0])


def _logloss(term: LossTerm, logits: Tensor, labels: Tensor) -> Tensor:
    """Of -w y log p - (1 - y) log(1 - p)."""
    if term.smoothing:
        labels = labels + term.smoothing * (0.5 - labels)
    scores = logits.sigmoid()
    if term.positive_weight == 1:
        return scores - labels
    return (1 - labels) * scores - term.positive_weight * labels * (1 - scores)


def _focal(term: LossTerm, logits: Tensor, labels: Tensor) -> Tensor:
    """Of -w y (1 - p)^gamma log p - (1 - y) p^gamma log(1 - p)."""

    def of_positive(logits: Tensor) -> Tensor:
        miss = (-logits).sigmoid()
        return miss**term.gamma * (term.gamma * logits.sigmoid() * logsigmoid(logits) - miss)

    return term.positive_weight * labels * of_positive(logits) - (1 - labels) * of_positive(-logits)


def _squared(term: LossTerm, outputs: Tensor, labels: Tensor) -> Tensor:
    """Of (output - y)^2."""
    return 2 * (outputs - labels)


def _scaled(values: Tensor, factor: float) -> Tensor:
    return values if factor == 1 else values * factor


_SLOPES = {"logloss": _logloss, "focal": _focal, "squared": _squared}
