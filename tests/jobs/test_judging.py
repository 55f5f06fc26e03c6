"""Groups, slices, features and `compare` on whole jobs."""

import json
import signal

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

import ps_trainer
from ps_trainer.serving import evaluation
from tests.jobs.faults import pause_for_saves
from tests.jobs.harness import STRATEGIES

JUDGED = ("rows", "auc", "groups", "gauc", "gauc_by_rows", "ndcg", "mrr", "slices", "features", "day_metrics")


def add_columns(columns):
    columns["request"] = [f"r{row % 7}" for row in columns["row"]]
    columns["country"] = [("<de>", "_$fr$", "")[row % 3] for row in columns["row"]]
    columns["noise"] = [row % 5 for row in columns["row"]]
    columns["buy"] = [int(price > 0.5) for price in columns["price"]]


def prepare(site, *sizes, days=1, edits=None, **settings):
    site.write_days(days, *sizes, edits=dict.fromkeys(range(4 * days), add_columns) | (edits or {}))
    site.settings |= {"data.group": "request", "data.slices": ["country"], **settings}


def assert_judged(metrics, frame):
    def auc(rows):
        return roc_auc_score(rows["click"], rows["score"])

    assert metrics["gauc"] == pytest.approx(np.mean([auc(own) for _, own in frame.groupby("request")]))
    expected = {
        value: (len(own), pytest.approx(auc(own), abs=0.01)) for value, own in frame.groupby("country")
    }
    assert {
        value: (own["rows"], own["auc"]) for value, own in metrics["slices"]["country"].items()
    } == expected


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_group_is_whole_across_batches_files_and_workers(site, strategy):
    prepare(site, 90, 70, 50, **{"train.strategy": strategy, "passes.save_predictions": True})
    site.settings |= {"cluster.workers": 2, "cluster.servers": 2, "data.shuffle": True}
    site.train()
    frame = pd.DataFrame(site.columns(3))
    assert_judged(site.status()["passes"][3], frame.assign(score=site.predictions()["score"][frame["row"]]))


@pytest.mark.parametrize("score", ["batch", "pass"])
def test_a_kill_or_a_stop_within_a_pass_changes_no_figure(site, score):
    prepare(site, 190, 170, **{"train.strategy": "sync", "train.score": score, "passes.checkpoint_steps": 2})
    site.settings["cluster.workers"] = 1 if score == "pass" else 2  # scoring has no fixed order of sums
    site.train()
    whole = {key: site.passes(key) for key in JUDGED}
    site.settings["output"] = "stopped"
    save = "passes.commit.committer:Committer.save_checkpoint"
    if score == "batch":
        site.train(site.fault(save, 3, after=True), pause_for_saves, expect=-signal.SIGKILL)
    else:
        site.train_until(save, 3)
    assert "resuming within pass" in site.train()
    assert {key: site.passes(key) for key in JUDGED} == whole


def test_features_by_pass_and_one_that_goes_empty(site):
    def without_items(columns):
        add_columns(columns)
        columns["item"] = [""] * len(columns["row"])

    prepare(site, 200, edits={2: without_items, 3: without_items}, **{"train.score": "pass"})
    assert site.train().count('feature "item" has gone empty') == 1
    passes = json.loads(site.command("features", "output", "--json"))["passes"]
    assert [each["features"]["item"]["empty"] for each in passes] == [False, False, True, True]
    before, now = site.columns(0), site.columns(1)
    new_users = np.mean([user not in before["user"] for user in now["user"]])
    assert passes[1]["features"]["user"]["unknown"] == pytest.approx(new_users)
    assert passes[1]["features"]["tags"]["coverage"] == pytest.approx(np.mean(list(map(bool, now["tags"]))))
    assert "Gone empty: item" in site.command("features", "output")
    assert "gone empty: item" in site.command("status", "output")


def test_a_trained_job_as_a_ranking_team_judges_it(site, monkeypatch):
    prepare(site, 500, days=2, **{"data.label": ["click", "buy"], "model.name": "shared_bottom"})
    site.settings["data.sparse"] = ["item", "noise"]
    site.train()
    output, file = site.folder / "output", site.partition(7) / "part-0.csv"
    frame = pd.DataFrame(site.columns(7))

    metrics = ps_trainer.evaluate(output, frame)
    assert_judged(metrics, frame.assign(score=ps_trainer.Predictor(output).predict(frame)[:, 0]))
    assert (
        metrics
        == ps_trainer.evaluate(output, file)
        == json.loads(site.command("evaluate", output, file, "--json"))
    )
    assert metrics == ps_trainer.evaluate(output, frame.to_dict("records"))
    assert "(empty)" in site.command("evaluate", output, file)
    with pytest.raises(ps_trainer.UserError, match='there is no column "request"'):
        ps_trainer.evaluate(output, frame.drop(columns="request"))
    assert (
        ps_trainer.status(output)["passes"] == json.loads(site.command("status", output, "--json"))["passes"]
    )
    assert "buy gauc" in site.command("status", output)

    # The file is sorted by the feature that matters, and is larger than the sample.
    monkeypatch.setattr(evaluation, "_SAMPLE_ROWS", 400)
    monkeypatch.setattr("ps_trainer.serving.files.PART_ROWS", 10)
    frame.sort_values("item").to_csv(site.folder / "sorted.csv", index=False)
    files = json.loads(site.command("features", output, "sorted.csv", "--json"))["files"]
    item, noise, price = (files["features"][name] for name in ("item", "noise", "price"))
    assert files["rows"] == 500 and 300 < files["sampled_rows"] <= 400
    assert item["importance"] > 0.1 > 5 * abs(noise["importance"]) and item["auc_drop"] > 0.1
    assert price["labels"]["buy"]["importance"] > item["labels"]["buy"]["importance"]
    assert "buy importance" in site.command("features", output, "sorted.csv")

    site.command("report", output)
    page = (output / "report.html").read_text()
    for text in (
        "buy: Grouped AUC",
        "click: AUC by country",
        "buy by country",
        "<td>&lt;de&gt;",
        "_$fr$</text>",
    ):
        assert text in page
    assert "<de>" not in page


def test_a_warm_start_over_days_that_were_learned_warns(site):
    prepare(site, 60, days=2)
    site.settings["passes.days"] = "20240101+1"
    site.train()
    site.settings |= {"output": "later", "warm_start": "output", "passes.days": "20240102+1"}
    assert "flatter" not in site.train()
    site.settings |= {"output": "again", "passes.days": "20240101+2", "train.score": "pass"}
    assert "flatter" in site.command("check", site.write_config())
    site.train_until("passes.commit.committer:Committer.commit", 2)
    site.train()
    assert site.passes("seen_before") == [True] * 4 + [False] * 4
    assert "the metrics flatter" in site.command("status", "again")
    printed = site.command("compare", "output", "again")
    assert "run 2 had a warm start that flatters 4 of these passes" in printed
    assert "train.score is pass in run 2, but served in run 1" in printed
    assert "two or more" in site.command("compare", "output", expect=2)

    site.settings |= {"output": "behind", "warm_start": "again", "passes.days": "20240101+1"}
    site.train()
    site.settings |= {"output": "third", "warm_start": "behind", "passes.days": "20240102+1"}
    assert "has learned up to 20240103 00:00" in site.command("check", site.write_config())


def test_runs_are_compared_by_the_names_of_their_labels(site):
    prepare(site, 60)
    for output, labels in {"one": ["click"], "two": ["buy", "click"], "other": ["buy"]}.items():
        site.settings |= {"output": output, "data.label": labels, "model.name": "shared_bottom"}
        site.train()
    found = json.loads(site.command("compare", "one", "two", "--json"))
    clicks = [each["labels"]["click"]["auc"] for each in ps_trainer.status(site.folder / "two")["passes"]]
    assert found["runs"][1]["metrics"]["auc"] == pytest.approx(np.mean(clicks))
    assert list(found["runs"][1]["labels"]) == ["click"] and not found["warnings"]
    assert "the first of each is compared: click, buy" in site.command("compare", "one", "other")
