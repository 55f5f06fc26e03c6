"""Labels that are grades, in the metrics and in the ranking losses."""

import numpy as np
import pytest

from ps_trainer.data.rows import Breakdown
from ps_trainer.metrics.scorecard import Scorecard
from ps_trainer.models.objectives.ranking import pairwise_gradient, softmax_gradient
from ps_trainer.spec import DataSpec, LabelSpec

GRADES = [[0, 1, 2, 3], [1, 2, 4, 5], [0.1, 0.2, 0.3, 0.7], [0, 1000, 1001, 5000]]


def summary(labels, scores, weights=None):
    scorecard = Scorecard(DataSpec(labels=(LabelSpec("grade", losses=("softmax",)),), group="request"))
    breakdown = Breakdown(np.zeros(len(labels), np.uint64), np.zeros((len(labels), 0), np.uint64), {})
    scorecard.add(np.array(labels, "f4")[:, None], np.array(scores)[:, None], weights, breakdown)
    return scorecard.summary()


@pytest.mark.parametrize("grades", GRADES)
def test_only_the_order_of_the_grades_is_perfect(grades):
    right, wrong = summary(grades, [0.1, 0.2, 0.3, 0.4]), summary(grades, [0.4, 0.3, 0.2, 0.1])
    assert [right[key] for key in ("gauc", "ndcg", "mrr")] == pytest.approx([1, 1, 1])
    assert (wrong["gauc"], wrong["mrr"]) == (0, 0.25)
    assert right["auc"] is None or 0 <= wrong["auc"] < right["auc"] <= 1


def test_grouped_auc_is_the_weighted_share_of_the_pairs_in_order():
    draws = np.random.default_rng(0)
    labels, scores, weights = draws.integers(0, 5, 60), draws.integers(1, 9, 60) / 10, draws.random(60, "f4")
    pairs = (labels[:, None] > labels) * weights[:, None] * weights
    in_order = (np.sign(scores[:, None] - scores) + 1) / 2
    assert summary(labels, scores, weights)["gauc"] == pytest.approx((pairs * in_order).sum() / pairs.sum())


@pytest.mark.parametrize("grades", GRADES)
@pytest.mark.parametrize("gradient", [softmax_gradient, pairwise_gradient])
def test_descent_ranks_higher_grades_first(gradient, grades):
    logits = np.array([0.3, 0.2, 0.1, 0], "f4")
    for _ in range(300):
        logits -= 0.5 * gradient(logits, np.array(grades, "f4"), np.ones(4, "f4"), np.array([0]))
    assert (np.diff(logits) > 0).all()
