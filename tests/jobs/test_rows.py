"""Whole jobs with default settings, on rows and labels that are easy to misread."""

import json

import numpy as np
import pytest

from ps_trainer import Predictor
from tests.jobs.harness import to_csv


def write_passes(site, make, days=1):
    """`make` takes a random generator, and returns the columns of one pass."""
    site.settings |= {"train.strategy": "sync", "data.dense": [], "data.keep": [], "data.sparse": ["item"]}
    site.settings["passes.days"] = f"20240101+{days}"
    for index in range(4 * days):
        site.write_pass(index)
        (site.partition(index) / "rows.csv").write_text(to_csv(make(np.random.default_rng(index))))


def scores(site, **columns):
    return Predictor(site.folder / "output").predict(columns)


def test_files_sorted_by_label_give_the_true_rates(site):
    def make(random):
        item = random.integers(0, 2, 8000)
        click = (random.random(8000) < 0.1 + 0.3 * item).astype(int)
        return {"click": np.sort(click), "item": item[np.argsort(click)]}

    write_passes(site, make)
    site.settings |= {"data.split_mb": 0.008, "train.batch_size": 256}
    site.train()
    assert scores(site, item=[0, 1]) == pytest.approx([0.1, 0.4], abs=0.05)


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        (["clicked"] * 7 + [0] * 993, '7 rows have no valid label "click", and only 0 are positive'),
        ([-1] * 300 + [1] * 400 + [0] * 300, 'the label "click" holds both -1 and 0'),
    ],
    ids=["misspelt", "ambiguous"],
)
def test_a_pass_whose_labels_cannot_be_trusted_is_not_published(site, labels, message):
    write_passes(site, lambda random: {"click": labels, "item": random.integers(0, 9, 1000)})
    site.settings["data.split_mb"] = 0.001
    assert message in site.train(expect=2)
    assert not site.records


@pytest.mark.parametrize("repeated_click", [1, ""])
def test_a_late_conversion_does_not_count_its_click_again(site, repeated_click):
    clicks, buys = 400, 200

    def make(random):
        click = [1] * clicks + [0] * (4000 - clicks) + [repeated_click] * buys
        return {"click": click, "buy": [0] * 4000 + [1] * buys, "item": random.integers(0, 2, 4000 + buys)}

    write_passes(site, make)
    late = {"name": "buy", "given": "click", "loss": "fake_negative"}
    site.settings |= {"model.name": "mmoe", "data.label": ["click", late], "train.batch_size": 256}
    site.train()
    click, buy = scores(site, item=[0, 1]).mean(axis=0)
    assert (click, buy) == (pytest.approx(0.1, abs=0.02), pytest.approx(0.5, abs=0.1))
    last = site.status()["passes"][-1]["labels"]
    assert (last["click"]["actual_rate"], last["buy"]["rows"]) == (pytest.approx(0.1), clicks + buys)
    assert site.state()["item/clicks"].sum() == 4 * clicks

    (site.folder / "final.csv").write_text("click,buy,item\n1,1,0\n0,0,1\n")
    judged = json.loads(site.command("evaluate", "output", "final.csv", "--json"))
    assert judged["labels"]["click"]["actual_rate"] == 0.5


@pytest.mark.parametrize("loss", ["softmax", "pairwise"])
def test_scores_rise_with_the_grade(site, loss):
    def make(random):
        item = np.concatenate([random.permutation(4) for _ in range(200)])
        return {"request": np.arange(800) // 4, "item": item, "grade": item}

    write_passes(site, make)
    site.settings |= {"data.label": "grade", "data.group": "request", "train.loss": loss}
    site.train()
    assert (np.diff(scores(site, item=[0, 1, 2, 3])) > 0).all()


def test_only_a_retrieval_model_needs_no_label(site):
    def make(random):
        user = random.integers(0, 4, 1500)
        return {"user": user, "item": user}

    write_passes(site, make)
    del site.settings["data.label"]
    site.settings["data.sparse"] = ["user", "item"]
    assert "data.label: is required" in site.train(expect=2)
    site.settings["model"] = {"name": "two_tower", "args": {"towers": {"user": ["user"], "item": ["item"]}}}
    site.train()
    found = scores(site, user=np.arange(16) // 4, item=np.arange(16) % 4).reshape(4, 4)
    assert found.argmax(axis=1).tolist() == [0, 1, 2, 3]
