"""Groups and slices, against scikit-learn on each group and slice by itself."""

from itertools import permutations

import numpy as np
import pytest
from sklearn.metrics import log_loss, ndcg_score, roc_auc_score

from ps_trainer.config import Config
from ps_trainer.data.rows import MOST_SLICES, NO_VALUE, Breakdown
from ps_trainer.metrics import groups, scorecard
from ps_trainer.metrics.scorecard import Scorecard


def configure(loss="bce", **data):
    data = {"path": "%Y%m%d%H", "label": "click", "sparse": ["user"], "group": "request"} | data
    train = {"loss": "squared"} if loss == "squared" else {}
    return Config(output="out", passes={"days": "20240101+"}, data=data, train=train)


def draw(rows=900, requests=12, values=3, seed=0):
    """Scores have one decimal, so that many tie. A request's rows lie anywhere."""
    rng = np.random.default_rng(seed)
    scores = rng.uniform(0.06, 0.94, rows).round(1).astype(np.float32)
    return {
        "labels": (rng.random(rows) < scores / 2).astype(np.float32),
        "scores": scores,
        "weights": rng.uniform(0.5, 2, rows).astype(np.float32),
        "groups": rng.integers(0, requests, rows).astype(np.uint64),
        "slices": rng.integers(0, values, rows).astype(np.uint64),
    }


def only(rows, which):
    return {key: array[which] for key, array in rows.items()}


def fill(card, rows, batch=64, sliced=False):
    for start in range(0, len(rows["labels"]), batch):
        labels, scores, weights, ids, slices = only(rows, slice(start, start + batch)).values()
        names = {value: f"v{value}" for value in slices.tolist()}
        breakdown = Breakdown(ids, slices[:, None][:, : int(sliced)], names)
        card.add(labels.reshape(len(ids), -1), scores.reshape(len(ids), -1), weights, breakdown)
    return card


def measure(rows, **settings):
    return fill(Scorecard(configure(**settings).dataset), rows, sliced="slices" in settings).summary()


def by_scikit_learn(rows):
    each = [only(rows, rows["groups"] == id_) for id_ in np.unique(rows["groups"])]
    mixed = [own for own in each if 0 < own["labels"].mean() < 1]
    aucs = [roc_auc_score(own["labels"], own["scores"], sample_weight=own["weights"]) for own in mixed]
    relevant = [own for own in each if own["labels"].any()]
    ndcgs = [
        ndcg_score([own["labels"]], [own["scores"]]) if own["labels"][1:].size else 1 for own in relevant
    ]
    return {
        "groups": len(each),
        "gauc": np.mean(aucs),
        "gauc_by_rows": np.average(aucs, weights=[own["weights"].sum() for own in mixed]),
        "ndcg": np.mean(ndcgs),
    }


def assert_has(metrics, expected, tolerance=1e-6):
    assert {key: metrics[key] for key in expected} == pytest.approx(expected, abs=tolerance)


@pytest.fixture(autouse=True)
def sorting_often(monkeypatch):
    monkeypatch.setattr(scorecard, "_ROWS_AT_ONCE", 200)


def test_grouped_metrics_agree_with_scikit_learn_for_each_group_and_for_all():
    rows = draw(requests=70)
    assert_has(measure(rows), by_scikit_learn(rows) | {"group_share": 1})
    for id_ in range(20):
        own = only(rows, rows["groups"] == id_)
        if 0 < own["labels"].mean() < 1:
            assert_has(measure(own), by_scikit_learn(own))
        else:
            assert measure(own)["gauc"] is None


def test_mrr_is_the_mean_over_all_orders_of_tied_rows():
    for seed in range(12):
        rows = draw(6, requests=1, seed=seed)
        rows["scores"], rows["labels"][seed % 6] = rows["scores"].round(0), 1
        orders = [sorted(order, key=lambda row: -rows["scores"][row]) for order in permutations(range(6))]
        ranks = rows["labels"][np.array(orders)].argmax(axis=1) + 1
        assert measure(rows)["mrr"] == pytest.approx((1 / ranks).mean())


def test_rows_without_a_group_or_a_weight_are_not_ranked():
    rows = draw()
    rows["groups"][:100], rows["weights"][100:200] = NO_VALUE, 0
    assert_has(measure(rows), by_scikit_learn(only(rows, slice(200, None))) | {"rows": 900})


def test_a_regression_gets_ndcg_with_its_labels_as_gains():
    rows = draw(requests=20)
    rows["labels"], rows["scores"] = rows["slices"].astype(np.float32) * 2, rows["scores"] - 0.5
    each = [only(rows, rows["groups"] == id_) for id_ in range(20)]
    ndcg = np.mean([ndcg_score([own["labels"]], [own["scores"]]) for own in each])
    assert_has(measure(rows, loss="squared"), {"ndcg": ndcg, "gauc": None, "mrr": None})


def test_each_label_is_ranked_by_its_own_scores():
    first, second = draw(), draw(seed=1)
    both = first | {key: np.stack([first[key], second[key]], axis=1) for key in ("labels", "scores")}
    metrics = measure(both, label=["click", "buy"], slices=["country"])
    assert_has(metrics, by_scikit_learn(first))
    second = first | {key: second[key] for key in ("labels", "scores")}
    assert_has(metrics["labels"]["buy"], by_scikit_learn(second))
    of_slice = metrics["slices"]["country"]["v1"]["labels"]["buy"]
    assert_has(of_slice, by_scikit_learn(only(second, second["slices"] == 1)))


def test_past_the_bound_whole_groups_are_sampled_whatever_the_order(monkeypatch):
    monkeypatch.setattr(groups, "MOST_ROWS", 300)
    rows = draw(requests=70)
    card = fill(Scorecard(configure().dataset), rows)
    assert len(card.to_arrays()["grouped/hashes"]) <= 300
    metrics = card.summary()
    assert metrics["group_share"] == 0.25
    assert_has(metrics, by_scikit_learn(only(rows, groups.hash_groups(rows["groups"]) < 2**62)))
    assert_has(measure(only(rows, slice(None, None, -1))), {key: metrics[key] for key in ("groups", "gauc")})


def test_a_slice_has_the_metrics_of_its_rows():
    rows = draw()
    slices = measure(rows, slices=["country"])["slices"]["country"]
    assert list(slices) == ["v0", "v1", "v2"]
    for value in range(3):
        labels, scores, weights, *_ = (own := only(rows, rows["slices"] == value)).values()
        expected = {"rows": len(labels), "auc": roc_auc_score(labels, scores, sample_weight=weights)}
        expected["logloss"] = log_loss(labels, scores, sample_weight=weights)
        assert_has(slices[f"v{value}"], expected | by_scikit_learn(own))


def test_values_past_the_limit_share_a_slice_and_the_others_stay_whole():
    rows = draw(3000, values=600)
    slices = measure(rows, slices=["country"])["slices"]["country"]
    counts = np.bincount(rows["slices"].astype(int))
    other = slices.pop("(other)")
    assert len(slices) == MOST_SLICES
    assert {name: own["rows"] for name, own in slices.items()} == {
        name: counts[int(name[1:])] for name in slices
    }
    assert other["rows"] + sum(own["rows"] for own in slices.values()) == 3000


def test_a_value_that_is_called_other_leaves_the_later_ones_their_slices():
    card, half = Scorecard(configure(slices=["country"]).dataset), np.full((3, 1), 0.5, np.float32)
    ids = np.arange(3, dtype=np.uint64)
    card.add(half, half, None, Breakdown(ids, ids[:, None], {0: "(other)", 1: "de", 2: "fr"}))
    assert [own["rows"] for own in card.summary()["slices"]["country"].values()] == [1, 1, 1]


def test_saving_and_loading_midway_changes_nothing(monkeypatch):
    monkeypatch.setattr(groups, "MOST_ROWS", 300)
    rows, config = draw(requests=70), configure(slices=["country"])
    resumed = Scorecard(config.dataset)
    resumed.load_arrays(fill(Scorecard(config.dataset), only(rows, slice(448)), sliced=True).to_arrays())
    assert fill(resumed, only(rows, slice(448, None)), sliced=True).summary() == measure(
        rows, slices=["country"]
    )


def test_what_was_saved_for_other_columns_is_left_out():
    saved = fill(Scorecard(configure(slices=["country"]).dataset), draw(), sliced=True).to_arrays()
    changed = Scorecard(configure(group="session", slices=["device"], sparse=["user", "item"]).dataset)
    changed.load_arrays(saved)
    metrics = changed.summary()
    assert (metrics["rows"], metrics["gauc"], metrics["slices"]) == (900, None, {"device": {}})


def test_a_day_pools_slices_and_counts_a_group_once_for_each_pass():
    config, passes = configure(slices=["country"]), [draw(), draw(seed=1, values=4)]
    day = Scorecard(config.dataset)
    for rows in passes:
        day.merge(fill(Scorecard(config.dataset), rows, sliced=True))
        stored, day = day.to_arrays(), Scorecard(config.dataset)
        day.load_arrays(stored)
    passes[1]["groups"] += 1000
    pooled, metrics = (
        {key: np.concatenate([each[key] for each in passes]) for key in passes[0]},
        day.summary(),
    )
    assert_has(metrics, by_scikit_learn(pooled))
    own = only(pooled, pooled["slices"] == 2)
    auc = roc_auc_score(own["labels"], own["scores"], sample_weight=own["weights"])
    assert_has(metrics["slices"]["country"]["v2"], by_scikit_learn(own) | {"auc": auc})
