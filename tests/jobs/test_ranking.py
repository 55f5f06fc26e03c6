"""Ranking within groups, and retrieval by two towers, in whole jobs."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from ps_trainer import Predictor
from tests.jobs import faults
from tests.jobs.harness import assert_identical, to_csv

TOWERS = {"user": ["user", "tags"], "item": ["item", "price"]}


def add_requests(columns):
    columns["request"] = [row // 7 for row in columns["row"]]


def add_tastes(columns):
    """Users come in five kinds, and each kind takes its own fifth of the items."""
    columns["item"] = [
        item // 5 * 5 + user % 5 for user, item in zip(columns["user"], columns["item"], strict=True)
    ]
    columns["click"] = [1] * len(columns["row"])


def train_through_a_stop(sites, strategy, settings, edit, **options):
    """Under `sync`, the weights must be those of a run that was not stopped."""
    made = [sites() for _ in range(1 + (strategy == "sync"))]
    for site in made:
        site.settings |= {"train.strategy": strategy, "data.split_mb": 0.01, **settings}
        site.write_days(1, 1500, 600, edits=dict.fromkeys(range(4), edit), **options)
    site.train_until(faults.APPLY, 4)
    for each in made:
        each.train()
    if strategy == "sync":
        assert_identical(made[0].state(), site.state())
    site.assert_each_row_trained_once()
    return site


@pytest.mark.parametrize(("strategy", "loss"), [("sync", "softmax"), ("half_async", "pairwise")])
def test_a_ranking_loss_learns_the_order_within_groups(sites, strategy, loss):
    settings = {"train.loss": loss, "data.group": "request", "data.shuffle": True, "train.batch_size": 64}
    assert train_through_a_stop(sites, strategy, settings, add_requests).passes("gauc")[-1] > 0.78


@pytest.mark.parametrize("strategy", ["sync", "geo"])
def test_two_towers_learn_which_items_a_user_takes(sites, strategy):
    settings = {"model.name": "two_tower", "model.args": {"towers": TOWERS}, "train.batch_size": 64}
    settings |= {"train.merge_steps": 1, "train.optimizer": {"lr": 0.005}}
    settings |= {"cluster.servers": 2, "train.score": "pass" if strategy == "geo" else "batch"}
    site = train_through_a_stop(sites, strategy, settings, add_tastes, users=50)
    assert site.passes("recall_at_10")[-1] > (0.9 if strategy == "sync" else 0.5)  # by chance it is a third
    assert site.status()["passes"][-1]["day_metrics"]["recall_at_50"] == 1


def test_the_correction_by_the_keys_counts_keeps_popular_items_on_top(site):
    def skew(columns):
        columns["item"] = [item if item < 10 else item % 2 for item in columns["item"]]
        columns["click"] = [1] * len(columns["row"])

    site.settings |= {"model.name": "two_tower", "model.args": {"towers": {"a": ["user"], "b": ["item"]}}}
    site.settings |= {
        "train.strategy": "sync",
        "embedding.stats": [],
        "train.batch_size": 256,
        "train.optimizer": {"lr": 0.01},
    }
    site.write_days(1, 3000, edits=dict.fromkeys(range(4), skew), users=5)
    site.train()
    rows = {"user": [1] * 10, "item": list(range(10)), "price": [0] * 10, "tags": [""] * 10}
    scores = Predictor(site.folder / "output").predict(rows).astype(float)
    logits = np.log(scores / (1 - scores))
    assert logits[:2].mean() - logits[2:].mean() == pytest.approx(np.log(16), abs=0.5)


def test_embed_gives_vectors_whose_products_are_the_scores(site):
    site.settings |= {"model.name": "two_tower", "model.args": {"towers": TOWERS, "dim": 6}}
    site.write_days(1, 600, edits=dict.fromkeys(range(4), add_tastes), users=50)
    assert "recall@10" in site.train()
    assert "recall_at_10" in site.command("status", "output")
    assert 0 < json.loads(site.command("evaluate", "output", site.partition(3), "--json"))["recall_at_1"] < 1
    items = {"price": [0.5, 0.1, 0.9], "item": [3, 14, 999], "title": ["a", "b", "c"]}
    users = {"user": [7, 8, 9], "tags": ["1|2", "", "3"]}
    pq.write_table(pa.table(items), site.folder / "items.parquet")
    (site.folder / "users.csv").write_text(to_csv(users))

    def embed(file, tower, expect=0):
        return site.command("embed", "output", file, "--tower", tower, "--out", f"{tower}.pq", expect=expect)

    assert "Wrote 3 vectors" in embed("items.parquet", "item")
    embed("users.csv", "user")
    of_items, of_users = (
        pq.read_table(site.folder / f"{tower}.pq").to_pydict() for tower in ("item", "user")
    )
    assert (list(of_items), of_items["item"]) == (["item", "price", "embedding"], items["item"])
    products = (np.array(of_items["embedding"]) * of_users["embedding"]).sum(1)
    scores = Predictor(site.folder / "output").predict(items | users)
    np.testing.assert_allclose(scores, 1 / (1 + np.exp(-products)), atol=1e-6)
    site.command("embed", "output", "items.parquet", "--tower=item", "--keep=title", "--out=titled.csv")
    assert (
        (site.folder / "titled.csv").read_text().startswith('"title","item","price","embedding"\n"a",3,0.5,')
    )
    assert 'no tower "items"; choose from user, item' in embed("items.parquet", "items", expect=2)
    assert 'there is no column "price"' in embed("users.csv", "item", expect=2)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({}, "missing a required argument: 'towers'"),
        ({"model.args": {"towers": {"user": ["user"]}}}, "give two lists of features"),
        ({"model.args": {"towers": {"a": ["user"], "b": ["itm"]}}}, 'towers.b: "itm" is no feature'),
        ({"model.args": {"towers": TOWERS}, "train.loss": "focal"}, "has a loss of its own"),
    ],
)
def test_towers_that_cannot_be_built_are_refused(site, settings, message):
    site.settings |= {"model.name": "two_tower", **settings}
    site.write_days(1, 40)
    assert message in site.command("check", site.write_config(), expect=2)
