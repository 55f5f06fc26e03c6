"""Every model trains, checkpoints, resumes, dumps and serves; and the controls on training."""

import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import yaml

from ps_trainer import Predictor
from ps_trainer.models.builtin import BUILT_IN
from tests.jobs import faults
from tests.jobs.harness import STRATEGIES
from tests.jobs.test_recipes import train_three_hours
from tests.models.in_process import CHAIN

ROOT = Path(__file__).parents[2]
TESTED_ELSEWHERE = ("wide_deep", "ple", "two_tower")

AWKWARD = """
import torch
from torch import nn

import server
import worker


class Model(nn.Module):
    def __init__(self, schema):
        super().__init__()
        width = schema.dense_size + sum(schema.sparse_dims.values())
        self.norm, self.dropout = nn.BatchNorm1d(width), nn.Dropout(worker.DROPOUT)
        self.frozen = nn.Linear(width, server.WIDTH).requires_grad_(False)
        self.first, self.second = nn.Linear(server.WIDTH, server.WIDTH), nn.Linear(server.WIDTH, server.WIDTH)
        self.second.weight = self.first.weight
        self.unused, self.out = nn.Linear(3, 3), nn.Linear(server.WIDTH + width, 1)

    def forward(self, batch):
        x = self.norm(torch.cat([batch.dense, *batch.sparse.values()], 1))
        hidden = self.second(self.dropout(self.first(self.frozen(x)).relu()))
        return self.out(torch.cat([hidden, x], 1))

    def loss(self, logits, labels):
        return nn.functional.binary_cross_entropy_with_logits(logits, labels, reduction="none")
"""


def assert_serving_scores_as_the_trainer_did(site):
    """The last pass was scored with the weights of the dump before it."""
    rows = site.columns(3)
    served = Predictor(site.folder / "output", at="20240101/3").predict(rows)
    first_label = served.reshape(len(served), -1)[:, 0]
    np.testing.assert_allclose(first_label, site.predictions()["score"][-len(served) :], atol=1e-5)
    assert site.passes("auc")[-1] > 0.6
    return served


@pytest.mark.parametrize("name", [name for name in BUILT_IN if name not in TESTED_ELSEWHERE])
def test_a_built_in_model_trains_resumes_and_serves(site, name):
    def add_purchases(columns):
        columns["buy"] = [
            click * (item % 2) for click, item in zip(columns["click"], columns["item"], strict=True)
        ]

    site.settings |= {"model.name": name, "train.strategy": "sync", "train.batch_size": 64}
    site.settings |= {"train.score": "pass", "passes.save_predictions": True}
    if name == "din":
        history = {"name": "tags", "separator": "|", "sequence": 2, "table": "item"}
        site.settings["data.sparse"] = ["user", "item", history]
    if name in ("shared_bottom", "mmoe", "esmm"):
        site.settings["data.label"] = ["click", "buy"] if name == "shared_bottom" else CHAIN
    site.write_days(1, 500, 300, edits=dict.fromkeys(range(4), add_purchases))
    site.train_until(faults.RECORD, 2)
    site.traces = name == "lr"
    assert "start fresh" not in site.train()
    assert site.serves_a_program == site.traces
    served = assert_serving_scores_as_the_trainer_did(site)
    if name == "shared_bottom":
        np.testing.assert_allclose(served[:, 1], site.predictions()["score_buy"][-800:], atol=1e-5)
        assert site.passes("labels")[-1]["buy"]["auc"] > 0.7


@pytest.mark.parametrize("strategy", ["async", "sync", "geo", "collective"])
def test_an_awkward_model_beside_a_server_py_and_a_worker_py(site, strategy):
    code = site.folder / "code"
    code.mkdir()
    (code / "model.py").write_text(AWKWARD)
    for folder in (code, site.folder):
        (folder / "server.py").write_text("WIDTH = 8\n")
        (folder / "worker.py").write_text("DROPOUT = 0.1\n")
    site.settings |= {"model.name": "code/model.py:Model", "train.strategy": strategy, "cluster.servers": 2}
    site.settings |= {"train.score": "pass", "passes.save_predictions": True, "train.optimizer": "adamw"}
    site.settings["data.sparse"] = ["user", {"name": "item", "dim": 4}, {"name": "tags", "separator": "|"}]
    site.write_days(1, 1000, 33)
    site.real = strategy == "async"  # only a real launch can confuse the user's files with our packages
    if site.real:
        site.train(site.fault(faults.RECORD, 2), expect=-9)
    else:
        site.train_until(faults.RECORD, 1)
    early = site.state()
    site.traces = site.real
    site.train()
    assert site.serves_a_program == site.traces
    site.assert_each_row_trained_once()

    late = site.state()
    for name in ("frozen.weight", "unused.weight"):
        assert np.array_equal(early[f"model/{name}"], late[f"model/{name}"])
    for name in ("first.weight", "norm.running_mean", "norm.num_batches_tracked"):
        assert not np.array_equal(early[f"model/{name}"], late[f"model/{name}"])
    assert np.array_equal(late["model/first.weight"], late["model/second.weight"])
    shutil.rmtree(code)
    assert_serving_scores_as_the_trainer_did(site)


def test_the_page_on_models_leads_to_a_running_job(site):
    page = (ROOT / "docs/guides/custom-model.md").read_text()
    model, config = (re.search(f"```{kind}\n(.*?)```", page, re.DOTALL)[1] for kind in ("python", "yaml"))
    (site.folder / "model.py").write_text(model)
    site.traces = True
    run_an_example(site, config, site.folder / "job.yaml")
    assert site.serves_a_program


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_an_example_config_runs(site, strategy):
    config = (ROOT / f"configs/{strategy}.yaml").read_text()
    assert yaml.safe_load(config)["train"]["strategy"] == strategy
    (site.folder / "configs").mkdir()
    run_an_example(site, config, site.folder / "configs/job.yaml")


def run_an_example(site, config, path):
    path.write_text(config)
    train_three_hours(site, path, 2000, 2000)
    assert site.passes("rows") == [4000] * 3
    assert site.passes("auc")[-1] > 0.7


def test_stages_change_the_path_the_rates_and_what_is_frozen_and_a_resume_lands_in_the_right_one(site):
    site.write_days(3, 300)
    (site.folder / "live").mkdir()
    (site.folder / "data/20240103").rename(site.folder / "live/20240103")
    site.settings["stages"] = [
        {"start": "20240102", "freeze": ["item", "deep.*"], "negative_rate": 0.5},
        {"start": "20240103/1", "path": "live/%Y%m%d/%H", "freeze": [], "dense_lr": 0, "negative_rate": 1},
    ]
    states = []
    for commits in (4, 2, 2):
        site.train_until(faults.RECORD, commits)
        states.append(site.state())
    site.train()
    first, _, second, third = *states, site.state()

    def moved(before, after):
        deep = next(name for name in before if re.match(r"model/deep\..*weight", name))
        names = {"item": "item/weights", "tags": "tags/weights", "deep": deep, "head": "model/head.weight"}
        return {short for short, name in names.items() if not np.array_equal(before[name], after[name])}

    assert moved(first, second) == {"tags", "head"}
    assert moved(second, third) == {"item", "tags"}
    assert [bool(each) for each in site.passes("left_out")] == [False] * 4 + [True] * 4 + [False] * 4


def test_a_freeze_pattern_that_matches_nothing_is_refused(site):
    site.settings["train.freeze"] = ["usr"]
    site.write_days(1)
    assert 'train.freeze: "usr" matches no table or parameter; there are user' in site.train(expect=2)


def test_down_sampling_leaves_scores_and_metrics_calibrated(site):
    site.settings |= {"data.negative_rate": 0.3, "train.batch_size": 128}
    site.write_days(1, 6000)
    site.train()
    last, rows = site.status()["passes"][-1], site.columns(3)
    rate = np.mean(rows["click"])
    assert last["rows"] + last["left_out"]["sampled"] == 6000
    assert last["rows"] < 4000
    assert last["actual_rate"] == pytest.approx(rate, abs=0.03)
    assert Predictor(site.folder / "output").predict(rows).mean() == pytest.approx(rate, abs=0.05)
