"""How one label went, as sums that can be pooled over passes."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

Metrics = dict[str, Any]

_KEPT = 48
# A block takes in further passes until it has this many rows, and this many of the rarer class are expected.
_LEAST_ROWS, _LEAST_RARE = 50, 5


class Block(NamedTuple):
    """Checkpoints store it as the list of its fields.

    The *served* model is the one that was being served when a pass began, and the *trained* model is the
    job's own at that time. They differ under a hold, and where dumps are rarer than passes.
    """

    rows: float
    label_sum: float
    label_spread: float  # rows times the labels' standard deviation
    served_sum: float  # of its scores
    trained_sum: float
    served_loss: float  # summed over the rows: log loss, or for a regression the absolute error
    trained_loss: float
    pairs: float  # the weight of the two AUCs: by chance, an AUC varies by 1 / (12 * pairs)
    served_auc_sum: float  # for a regression, (1 + correlation) / 2 takes the place of AUC
    trained_auc_sum: float

    @property
    def rate(self) -> float:
        return self.label_sum / self.rows

    @property
    def served_auc(self) -> float:
        return self.served_auc_sum / self.pairs

    @property
    def trained_auc(self) -> float:
        return self.trained_auc_sum / self.pairs

    @property
    def auc(self) -> float:
        """The better of the two, since a served model that is held grows stale by itself."""
        return max(self.served_auc, self.trained_auc)

    def as_if_served(self) -> "Block":
        return self._replace(
            served_sum=self.trained_sum, served_loss=self.trained_loss, served_auc_sum=self.trained_auc_sum
        )


def block_of(whole: Metrics, served: Metrics, trained: Metrics) -> Block | None:
    """`whole` covers all rows of a pass, and the others a sample. None if the label was never known."""
    if any(each["actual_rate"] is None for each in (whole, served, trained)):
        return None
    rows, loss = whole["rows"], "mae" if trained["logloss"] is None else "logloss"
    if loss == "mae":
        pairs = trained["rows"] / 3 if trained["label_std"] else 0.0
    else:
        pairs = trained["rows"] * trained["actual_rate"] * (1 - trained["actual_rate"])
    means = (whole["actual_rate"], whole["label_std"], served["predicted_rate"], trained["predicted_rate"])
    sums = [rows * each for each in (*means, served[loss], trained[loss])]
    return Block._make([rows, *sums, pairs, pairs * _auc(served), pairs * _auc(trained)])


def pooled(blocks: Iterable[Block]) -> Block:
    return Block._make(map(sum, zip(*blocks, strict=True)))


def appended(blocks: Sequence[Block], new: Block, rare_share: float) -> tuple[Block, ...]:
    """`rare_share` is the usual share of the rarer class, so the rarer a label, the larger its blocks."""
    if blocks and (blocks[-1].rows < _LEAST_ROWS or 0 < blocks[-1].rows * rare_share < _LEAST_RARE):
        return (*blocks[:-1], pooled([blocks[-1], new]))
    return (*blocks[1 - _KEPT :], new)


def _auc(metrics: Metrics) -> float:
    if metrics["logloss"] is not None:
        return 0.5 if metrics["auc"] is None else metrics["auc"]
    labels, scores = metrics["label_std"], metrics["score_std"]
    if not labels or not scores:
        return 0.5
    bias = metrics["predicted_rate"] - metrics["actual_rate"]
    covariance = (labels**2 + scores**2 + bias**2 - metrics["rmse"] ** 2) / 2
    return min(max(0.5 + covariance / (2 * labels * scores), 0.0), 1.0)
