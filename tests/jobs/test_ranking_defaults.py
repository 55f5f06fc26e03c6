"""By default a ranking job learns from scattered groups, and its scores and metrics keep order."""

import asyncio
import json

import numpy as np
import pyarrow.csv
import pyarrow.parquet as pq
import pytest

from ps_trainer import Predictor
from tests.jobs.harness import to_csv
from tests.serving.http.test_app import INFER, Caller

STEEP = """
import torch

class Steep(torch.nn.Module):
    def __init__(self, schema):
        super().__init__()
        self.idle = torch.nn.Parameter(torch.zeros(1))

    def forward(self, batch):
        return batch.dense + 0 * self.idle
"""


def write(site, columns, **settings):
    for index in range(4):
        site.write_pass(index)
        (site.partition(index) / "rows.csv").write_text(to_csv(columns))
    site.settings |= {"data.dense": [], "data.keep": [], "data.sparse": ["item"], **settings}


@pytest.mark.parametrize("loss", ["softmax", "pairwise"])
def test_scattered_groups_are_learned_and_only_metrics_of_order_are_reported(site, loss):
    """Each request has two neighbouring items, and takes the greater."""
    request, click = np.tile(np.arange(400), 2), np.repeat([1, 0], 400)
    write(site, {"request": request, "item": request % 4 + click, "click": click})
    site.settings |= {"train.loss": loss, "data.group": "request", "data.split_mb": 0.002}
    site.settings |= {"holdout.path": str(site.partition(0)), "holdout.patience": 2}
    site.settings["passes.days"] = "20240101+1"
    site.train()
    last = site.status()["passes"][-1]
    assert (last["rows"], last["holdout"]["gauc"], last["precision"], last["logloss"]) == (800, 1, None, None)
    assert len(site.passes("rows")) == 3  # the holdout's NDCG was at its best after the first
    assert "gauc" in site.command("status", "output")
    site.command("report", "output")


def test_evaluate_shows_recall_and_no_metric_of_probabilities_for_two_towers(site):
    write(site, {"user": np.arange(200) % 5, "item": np.arange(200) % 20, "click": [1] * 200})
    site.settings |= {"data.sparse": ["user", "item"], "model.name": "two_tower"}
    site.settings["model.args"] = {"towers": {"user": ["user"], "item": ["item"]}}
    site.train()
    shown = {line.split()[0] for line in site.command("evaluate", "output", site.partition(0)).splitlines()}
    assert shown == {
        *("dump", "bad_rows", "rows", "actual_rate", "label_std", "score_std", "score_min", "score_max"),
        *("recall_at_1", "recall_at_10", "recall_at_50"),
    }
    assert site.passes("accuracy") == site.passes("logloss") == [None] * 4


def test_every_way_out_keeps_the_order_of_extreme_logits(site):
    logits = [-1e6, -900, -899.99, -120, -119, -17, 0, 17, 17.001, 40, 40.001, 900, 1e6]
    columns = {"price": logits, "click": [0] * 10 + [1] * 3, "request": [1] * 13}
    write(site, columns, **{"data.dense": ["price"], "data.sparse": [], "data.group": "request"})
    (site.folder / "steep.py").write_text(STEEP)
    site.settings |= {"model.name": "steep.py:Steep", "train.loss": "softmax", "data.shuffle": False}
    site.settings["passes.save_predictions"] = True
    site.train()
    predictor = Predictor(site.folder / "output")
    scores = predictor.predict({"price": logits})
    assert (np.diff(scores) > 0).all()
    np.testing.assert_allclose(scores, (1 + np.tanh(np.array(logits) / 2)) / 2, atol=1e-6)

    for name, read in (("scores.csv", pyarrow.csv.read_csv), ("scores.parquet", pq.read_table)):
        site.command("predict", "output", site.partition(0), "--out", name)
        assert read(site.folder / name)["score"].to_pylist() == scores.tolist()
    saved = next((site.folder / "output/predictions").rglob("*.parquet"))
    assert pq.read_table(saved)["score"].to_pylist() == scores.tolist()
    caller, tensor = Caller(predictor), {"name": "price", "shape": [13], "datatype": "FP32", "data": logits}
    _, plain = asyncio.run(caller.call("/predict", {"rows": [{"price": each} for each in logits]}))
    (output,) = asyncio.run(caller.call(INFER, {"inputs": [tensor]}))[1]["outputs"]
    assert (plain["scores"], output["data"], output["datatype"]) == (scores.tolist(), scores.tolist(), "FP64")

    metrics = json.loads(site.command("evaluate", "output", site.partition(0), "--json"))
    assert metrics["gauc"] == site.passes("gauc")[-1] == 1
    assert metrics["auc"] == pytest.approx(1 - 0.5 / 30)  # 40 and 40.001 share a bin
