"""A tally agrees with scikit-learn, in memory that does not grow."""

import json
import pickle

import numpy as np
import pytest
from pytest import approx
from sklearn import metrics

from ps_trainer.metrics.tally import Tally


def sample(count, mean_logit=-1.0, spread=1.5, seed=0):
    random = np.random.default_rng(seed)
    logits = random.normal(size=count)
    labels = random.random(count) < 1 / (1 + np.exp(1 - 1.5 * logits))
    scores = 1 / (1 + np.exp(-mean_logit - spread * logits))
    return (
        labels.astype(np.float32),
        scores.astype(np.float32),
        random.exponential(size=count).astype(np.float32),
    )


def tally_of(labels, scores, weights=None, **options):
    tally = Tally(["click"], **options)
    tally.add(np.array(labels)[:, None], np.array(scores)[:, None], weights)
    return tally


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("threshold", [0.5, 0.3])
def test_every_metric_agrees_with_scikit_learn(weighted, threshold):
    labels, scores, weights = sample(20000)
    weights = weights if weighted else None
    found = tally_of(labels, scores, weights).summary(threshold)

    def expected(metric, values, **options):
        return metric(labels, values, sample_weight=weights, **options)

    rate, mean = (np.average(each, weights=weights) for each in (labels, scores))
    exact = {
        "rows": 20000,
        "logloss": expected(metrics.log_loss, scores),
        "normalized_entropy": expected(metrics.log_loss, scores)
        / expected(metrics.log_loss, np.full(20000, rate)),
        "mae": expected(metrics.mean_absolute_error, scores),
        "rmse": expected(metrics.root_mean_squared_error, scores),
        "actual_rate": rate,
        "predicted_rate": mean,
        "score_std": np.average((scores - mean) ** 2, weights=weights) ** 0.5,
        "score_min": scores.min(),
        "score_max": scores.max(),
        "auc": expected(metrics.roc_auc_score, scores),
    }
    assert {key: found[key] for key in exact} == approx(exact, abs=1e-5)

    decided = scores >= threshold
    binned = {
        "pr_auc": expected(metrics.average_precision_score, scores),
        "precision": expected(metrics.precision_score, decided),
        "recall": expected(metrics.recall_score, decided),
        "specificity": expected(metrics.recall_score, decided, pos_label=0),
        "f1": expected(metrics.f1_score, decided),
        "accuracy": expected(metrics.accuracy_score, decided),
    }
    assert {key: found[key] for key in binned} == approx(binned, abs=1e-3)
    counts = [found["confusion"][key] for key in ("tn", "fp", "fn", "tp")]
    assert counts == approx(
        expected(metrics.confusion_matrix, decided).ravel(), abs=1e-2 if threshold == 0.5 else 15
    )


@pytest.mark.parametrize(("mean_logit", "spread"), [(-12, 0.5), (-7, 0.05), (9, 1), (0, 0.05)])
def test_auc_stays_accurate_when_scores_crowd_together(mean_logit, spread):
    labels, scores, _ = sample(20000, mean_logit, spread)
    assert tally_of(labels, scores).summary()["auc"] == approx(
        metrics.roc_auc_score(labels, scores), abs=3e-4
    )


def test_ties_and_scores_of_zero_and_one_count_as_in_scikit_learn():
    labels, scores = [0, 1, 0, 1, 1, 0, 1], np.float32([0, 0, 0.3, 0.3, 0.5, 1, 1])
    found = tally_of(labels, scores).summary(0.3)
    assert found["auc"] == approx(metrics.roc_auc_score(labels, scores))
    assert found["pr_auc"] == approx(metrics.average_precision_score(labels, scores))
    assert found["logloss"] == approx(metrics.log_loss(labels, scores))
    assert found["confusion"] == {"tp": 3, "fp": 2, "fn": 1, "tn": 1}


def test_calibration_compares_predicted_and_actual_rate_by_bucket():
    labels, scores, _ = sample(20000)
    buckets = tally_of(labels, scores).summary()["calibration"]
    assert sum(bucket["weight"] for bucket in buckets) == 20000
    large = [bucket for bucket in buckets if bucket["weight"] > 500]
    assert len(large) > 5
    for bucket in large:
        inside = (bucket["low"] <= scores) & (scores < bucket["high"])
        assert bucket["weight"] == approx(inside.sum(), rel=0.02)
        assert bucket["predicted"] == approx(scores[inside].mean(), abs=1e-3)
        assert bucket["actual"] == approx(labels[inside].mean(), abs=0.01)


def test_merged_and_reloaded_tallies_equal_one_over_all_rows():
    labels, scores, _ = sample(1000)
    first, reloaded = tally_of(labels[:300], scores[:300]), tally_of([1], [0.9999])
    reloaded.load_arrays(first.to_arrays())
    assert reloaded.summary() == first.summary()
    reloaded.merge(Tally(["click"]))
    reloaded.merge(tally_of(labels[300:], scores[300:]))
    found, expected = reloaded.summary(), tally_of(labels, scores).summary()
    for key in found.keys() - {"calibration"}:
        assert found[key] == approx(expected[key], rel=1e-12)


def test_memory_does_not_grow_with_the_rows():
    small, large = (len(pickle.dumps(tally_of(*sample(count)))) for count in (10, 200000))
    assert large == approx(small, abs=8)


def test_what_is_undefined_is_null():
    empty, broken = Tally(["click"]).summary(), tally_of([0, 1], [0.5, np.nan]).summary()
    assert {key: value for key, value in empty.items() if value is not None} == {"rows": 0}
    assert broken == {**empty, "rows": 2}
    one_class = tally_of([0, 0], [0.1, 0.1]).summary()
    undefined = {key for key, value in one_class.items() if value is None}
    assert undefined == {"auc", "pr_auc", "precision", "recall", "f1", "normalized_entropy"}
    assert one_class["score_std"] == 0
    json.dumps(one_class, allow_nan=False)


def test_a_regression_has_errors_and_no_classes():
    found = tally_of([10, -4], [7, 0], regression=True).summary()
    assert (found["mae"], found["rmse"], found["actual_rate"]) == approx((3.5, 12.5**0.5, 3))
    assert found["auc"] is found["logloss"] is found["confusion"] is None


def test_each_of_several_labels_has_its_own_metrics():
    click, buy = sample(500, seed=1), sample(500, seed=2)
    tally = Tally(["click", "buy"])
    tally.add(np.stack([click[0], buy[0]], 1), np.stack([click[1], buy[1]], 1))
    each = {"click": tally_of(*click[:2]).summary(), "buy": tally_of(*buy[:2]).summary()}
    assert tally.summary() == {**each["click"], "labels": each}


@pytest.mark.parametrize("regression", [False, True])
def test_counts_that_are_taken_piece_by_piece_add_up_to_the_tally_of_all_rows(regression):
    random = np.random.default_rng(0)
    scores = random.random((3000, 2))
    labels, weights = random.random((3000, 2)) < scores, random.random(3000)
    whole, piece, total = (Tally(["click", "buy"], regression) for _ in range(3))
    whole.add(labels, scores, weights)
    for part in np.split(np.arange(3000), [0, 1, 700]):
        piece.add(labels[part], scores[part], weights[part])
        total.add_counts(piece.take())
    for name, array in whole.to_arrays().items():
        np.testing.assert_allclose(total.to_arrays()[name], array, rtol=1e-12, err_msg=name)
