"""The dense net rehearses on recent rows after a small pass, and is served as a moving average."""

import numpy as np
import pytest

from ps_trainer import Predictor
from ps_trainer.store.snapshot import read_chain
from tests.jobs import faults
from tests.jobs.harness import STRATEGIES, assert_identical
from tests.jobs.test_learning import only, write

TWO_LAYERS = """
import torch
from torch import nn

class Model(nn.Module):
    def __init__(self, schema):
        super().__init__()
        size = schema.dense_size + schema.pooled_width + schema.stats_size
        self.layers = nn.Sequential(nn.Linear(size, 32), nn.ReLU(), nn.Linear(32, len(schema.labels)))
        self.register_buffer("rows", torch.zeros(()))

    def forward(self, batch):
        self.rows += self.training * len(batch.dense)
        return self.layers(torch.cat([batch.dense, batch.pooled, batch.stats], 1))
"""


def write_xor(site, passes, rows):
    """Only a trained dense net can tell these labels."""
    rng = np.random.default_rng(0)
    for index in range(passes):
        a, b = rng.normal(size=(2, rows)).round(2)
        labels = {"click": 1 * (a * b > 0), "buy": 1 * (abs(a) > 0.7)}
        write(site, index, labels | {"a": a, "b": b, "item": rng.integers(0, 5, rows)})


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_model_of_ones_own_learns_from_few_rows_and_counts_each_once(sites, strategy):
    rehearsing, plain = sites(), sites()
    for site in (rehearsing, plain):
        only(site, days=2, sparse=["item"], dense=["a", "b"], label=["click", "buy"])
        (site.folder / "model.py").write_text(TWO_LAYERS)
        site.settings |= {"train.strategy": strategy, "cluster.servers": 2, "model.name": "model.py:Model"}
        site.settings["train.rehearse"] = site is rehearsing
        write_xor(site, 8, 250)
        site.settings |= {"train.batch_size": 64, "train.optimizer": {"lr": 0.01}}
        site.train()
    with_it, without = (site.passes("labels")[-1] for site in (rehearsing, plain))
    for label in ("click", "buy"):
        assert with_it[label]["logloss"] < without[label]["logloss"] - 0.1
    state = rehearsing.state()
    assert state["item/shows"].sum() == state["item/stats"][:, 6].sum() == 2000
    assert state["model/rows"] == plain.state()["model/rows"]
    assert rehearsing.passes("steps") == plain.passes("steps")


def test_rehearsal_touches_no_table(sites):
    rehearsing, plain = sites(), sites()
    for site in (rehearsing, plain):
        site.settings |= {"train.strategy": "sync", "train.rehearse": site is rehearsing}
        site.write_days(1, 100)
        site.settings["passes.days"] = "20240101..202401011200"  # the second pass is the first to rehearse
        site.train()
    with_it, without = rehearsing.state(), plain.state()
    assert_identical(
        *({k: v for k, v in each.items() if k.startswith(("user/", "pairs/"))} for each in (with_it, without))
    )
    assert not np.array_equal(with_it["trained/head.weight"], without["trained/head.weight"])
    assert (len(with_it["recent"]), len(without["recent"])) == (100, 0)


def test_random_labels_are_not_learned_from_ids_and_pairs_that_come_back(site):
    rng = np.random.default_rng(0)
    only(site, days=3, sparse=["user", "item", "shop"])
    for index in range(12):
        ids = {name: rng.integers(0, size, 1500) for name, size in (("user", 900), ("item", 40), ("shop", 3))}
        write(site, index, ids | {"click": rng.integers(0, 2, 1500)})
    site.train()
    assert np.mean(site.passes("auc")[2:]) == pytest.approx(0.5, abs=0.015)
    assert max(site.passes("logloss")[2:]) < 0.73


def test_a_full_memory_is_saved_by_parts_and_resumes_to_the_bit(sites, monkeypatch):
    monkeypatch.setattr("passes.execution.recent_rows._MOST_ROWS", 250)
    whole, stopped = sites(), sites()
    for site in (whole, stopped):
        site.settings |= {"train.strategy": "sync", "cluster.workers": 3}
        site.write_pass(2, 400, 400)  # more than the memory holds
        site.write_days(2, 50, 40)
    whole.train()
    for days in ("20240101..202401011200", "20240101..202401020600", "20240101+2"):
        stopped.settings["passes.days"] = days
        stopped.train()
    assert_identical(whole.state(), stopped.state())
    assert len(whole.state()["recent"]) == 250
    last = next(each for each in whole.records[::-1] if each.checkpoint.parent).checkpoint
    (size,) = (info.size for info in read_chain(whole.output, last)[-1].files if info.role == "recent")
    assert size == pytest.approx(90 * whole.state()["recent"].shape[1], abs=100)


def test_a_large_pass_rehearses_nothing_and_empties_the_memory(site, monkeypatch):
    for module in ("recent_rows", "training"):
        monkeypatch.setattr(f"passes.execution.{module}.LARGE_PASS", 300)
    site.write_pass(2, 300)
    site.write_days(2, 64)
    site.settings |= {"retention.checkpoints": 8, "train.strategy": "sync", "cluster.workers": 1}
    site.train()
    states = [site.state(record.checkpoint) for record in site.records]
    assert [len(each["recent"]) for each in states] == [0, 64, 0, 0, 64, 128, 192, 256]
    rehearsed = [each["optimizer/steps/head.weight"][0] for each in states] - np.array(site.passes("steps"))
    assert (np.diff(rehearsed, prepend=0) > 0).tolist() == [len(each["recent"]) > 0 for each in states]


def test_a_file_sorted_by_label_is_remembered_in_proportion(site, monkeypatch):
    monkeypatch.setattr("passes.execution.recent_rows._MOST_ROWS", 1000)
    only(site, sparse=["item"])
    for index in range(4):
        write(site, index, {"item": np.arange(8000) % 50, "click": [0] * 6000 + [1] * 2000})
    site.train()
    assert Predictor(site.folder / "output").predict({"item": [1, 2, 3]}) == pytest.approx(0.25, abs=0.05)


def test_a_worker_that_dies_while_it_rehearses_is_replaced_and_the_servers_stay(site):
    site.write_days(1, 100)
    console = site.train(site.fault("worker.loop:rehearse", 2, action=faults.kill_process))
    assert "worker 0" in console and "resuming" not in console
    site.assert_each_row_trained_once()
    assert site.state()["optimizer/steps/head.weight"] > site.passes("steps")[-1]


def test_rows_that_come_again_for_a_late_label_are_not_told_by_their_first_copies(site):
    rng, earlier = np.random.default_rng(0), np.empty((2, 0), int)
    only(site, days=3, sparse=["user", "item"])
    site.settings["train.loss"] = "fake_negative"
    for index in range(12):
        fresh = np.array([rng.integers(0, 500, 1500), rng.integers(0, 300, 1500)])
        user, item = np.hstack([fresh, earlier])
        write(site, index, {"user": user, "item": item, "click": 1 * (np.arange(len(user)) >= 1500)})
        earlier = fresh[:, rng.random(1500) < 0.2]
    site.train()
    scores = Predictor(site.folder / "output").predict({"user": np.arange(300), "item": np.arange(300)})
    assert np.median(scores) == pytest.approx(0.2, abs=0.05)


def test_rows_that_a_cap_leaves_out_are_not_rehearsed(site):
    site.settings["passes.max_batches"] = 2
    site.write_days(1, 300)
    site.train()
    assert site.state()["optimizer/steps/head.weight"] == site.passes("steps")[-1]
