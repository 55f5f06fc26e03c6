"""Labels that are unknown, late or of other kinds, in whole jobs on data whose truth is known."""

import json

import numpy as np
import pytest

from ps_trainer import Predictor
from tests.jobs import faults
from tests.jobs.harness import assert_identical
from tests.models.in_process import CHAIN

WATCHED = {"name": "watched", "optional": True, "loss": "squared", "weight": 0.3}


def true_rate(items):
    return np.where(np.array(items) % 2, 0.5, 0.2)


def add_labels(columns):
    """A purchase follows a click. A watch time is known in every third row."""
    random, items = np.random.default_rng(columns["row"][0]), np.array(columns["item"])
    columns["buy"] = (np.array(columns["click"]) * (random.random(len(items)) < true_rate(items))).tolist()
    seconds = (600 + 300 * (items % 2) + random.normal(0, 30, len(items))).round(1)
    columns["watched"] = [
        each if row % 3 == 0 else "" for row, each in zip(columns["row"], seconds, strict=True)
    ]


def log_twice(columns):
    """Each row is logged as a negative, and again as a positive if it converts."""
    random, count = np.random.default_rng(columns["row"][0]), len(columns["row"])
    again = np.flatnonzero(random.random(count) < true_rate(columns["item"]))
    order = random.permutation(count + len(again))
    for name, values in columns.items():
        columns[name] = np.concatenate([values, np.array(values)[again]])[order].tolist()
    columns["buy"] = (order >= count).astype(int).tolist()


def predicted_over_true(site, edit):
    """For the items of the low rate and for those of the high one."""
    site.settings |= {"train.strategy": "sync", "train.batch_size": 256, "data.sparse": ["item"]}
    site.settings |= {"embedding.stats": [], "train.optimizer": {"lr": 0.015}, "data.dense": []}
    site.write_days(1, 40_000, edits=dict.fromkeys(range(4), edit))
    steps = sum(len(each["row"]) // 256 + 1 for each in site.files.values())
    site.settings["train.schedule"] = {"cosine_steps": steps}  # so that the last batches add no noise
    site.train()
    rows = site.columns(3)
    scores, truth = Predictor(site.folder / "output").predict(rows), true_rate(rows["item"])
    return [scores.reshape(len(truth), -1)[truth == rate, -1].mean() / rate for rate in (0.2, 0.5)]


@pytest.mark.parametrize("model", ["mmoe", "esmm"])
def test_given_scores_the_rate_among_the_clicks(site, model):
    """Without `given`, the scores would be less than half of it."""
    site.settings |= {"model.name": model, "data.label": CHAIN}
    assert predicted_over_true(site, add_labels) == pytest.approx([1, 1], abs=0.05)
    last, rows = site.status()["passes"][-1]["labels"], site.columns(3)
    assert (last["click"]["rows"], last["buy"]["rows"]) == (40_000, sum(rows["click"]))
    assert last["buy"]["actual_rate"] == pytest.approx(sum(rows["buy"]) / sum(rows["click"]))


def test_fake_negative_scores_the_true_rate(site):
    """Log loss would score 1 / 1.2 and 1 / 1.5 of it."""
    site.settings |= {"data.label": "buy", "train.loss": "fake_negative"}
    assert predicted_over_true(site, log_twice) == pytest.approx([1, 1], abs=0.05)


@pytest.mark.parametrize("strategy", ["sync", "geo", "collective"])
def test_a_click_a_purchase_and_a_watch_time_train_resume_and_serve(sites, strategy):
    made = [sites() for _ in range(1 + (strategy == "sync"))]
    for site in made:
        site.settings |= {"model.name": "ple", "data.label": [*CHAIN, WATCHED], "train.strategy": strategy}
        site.settings |= {
            "passes.save_predictions": True,
            "train.optimizer": {"lr": 0.003},
            "train.batch_size": 64,
        }
        site.write_days(1, 900, 600, edits=dict.fromkeys(range(4), add_labels))
    site.train_until(faults.APPLY, 4)
    for each in made:
        each.train()
    if strategy == "sync":
        assert_identical(made[0].state(), site.state())
    site.assert_each_row_trained_once()
    rows, last = site.columns(3), site.status()["passes"][-1]["labels"]
    assert last["watched"]["rows"] == 500 == np.isfinite(site.predictions()["label_watched"][-1500:]).sum()
    assert last["watched"]["auc"] is None
    assert last["click"]["auc"] > 0.7
    scores = Predictor(site.folder / "output").predict(rows)
    assert 0 < scores[:, :2].min() < scores[:, :2].max() < 1
    # The mean of all rows errs by 150.
    assert np.abs(scores[:, 2] - (600 + 300 * (np.array(rows["item"]) % 2))).mean() < 100
    judged = json.loads(site.command("evaluate", "output", site.partition(3), "--json"))["labels"]
    assert [each["rows"] for each in judged.values()] == [each["rows"] for each in last.values()]
    assert "watched" in site.command("status", "output")


def test_an_unknown_first_label_counts_as_a_show_and_moves_no_rate(site):
    def hide(columns):
        columns["click"] = [
            each if row % 2 else "" for row, each in zip(columns["row"], columns["click"], strict=True)
        ]

    site.settings["data.label"] = {"name": "click", "optional": True}
    site.write_days(1, 1000, edits=dict.fromkeys(range(4), hide))
    site.train()
    state, clicks = site.state(), sum(each for at in range(4) for each in site.columns(at)["click"] if each)
    assert (state["item/shows"].sum(), state["item/clicks"].sum()) == (4000, clicks)
    assert state["item/stats"][:, 6:8].sum(0).tolist() == [2000, clicks]
    assert site.passes("auc")[-1] > 0.7


def test_an_empty_label_is_a_bad_row_whose_message_names_the_settings(site):
    site.settings |= {"model.name": "mmoe", "data.label": ["click", {**WATCHED, "optional": False}]}
    site.write_days(1, 100, edits={0: add_labels})
    assert "give it `optional: true` or `given`" in site.train(expect=2)


def test_the_guard_watches_the_label_that_it_is_given(site):
    def flip_purchases(columns):
        add_labels(columns)
        columns["buy"] = [1 - item % 2 for item in columns["item"]]

    site.settings |= {"model.name": "mmoe", "data.label": CHAIN, "train.optimizer": {"lr": 0.003}}
    site.settings["guard"] = {"label": "buy", "min_auc": 0.5, "warmup_passes": 2, "min_rows": 500}
    site.settings["train.batch_size"] = 128
    site.write_days(1, 3000, edits={0: add_labels, 1: add_labels, 2: flip_purchases, 3: add_labels})
    assert "is below guard.min_auc" in site.train()
    assert 'label "buy"' in site.passes("unhealthy")[2] and not site.passes("published")[2]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"data.label": CHAIN[::-1]}, 'is given "click", which is no label before it'),
        ({"data.label": [WATCHED, {"name": "buy", "given": "watched"}]}, '"watched" is a number'),
        ({"data.label": [{"name": "click", "optinal": True}]}, "did you mean data.label[0].optional"),
        ({"guard.label": "buy"}, '"buy" is not in data.label; choose from click'),
        (
            {"data.label": ["click", WATCHED], "guard": {"label": "watched", "min_auc": 0.5}},
            "guard.min_auc: needs",
        ),
        ({"train.loss": "softmax"}, "data.group: pairwise and softmax rank within it"),
        ({"model.name": "esmm", "data.label": ["click", "buy"]}, "esmm has a loss of its own"),
    ],
)
def test_labels_that_cannot_be_learned_are_refused(site, settings, message):
    site.settings |= settings
    site.write_days(1, 40, edits={0: add_labels})
    assert message in site.command("check", site.write_config(), expect=2)


def test_another_label_is_not_held_to_the_recent_aucs_of_the_first(site):
    site.settings |= {
        "model.name": "mmoe",
        "data.label": CHAIN,
        "guard.max_auc_drop": 0.1,
        "guard.min_rows": 500,
        "train.batch_size": 128,
    }
    site.write_days(2, 1500, edits=dict.fromkeys(range(8), add_labels))
    site.train_until(faults.RECORD, 7)
    site.settings["guard.label"] = "buy"
    site.train()
    last = site.status()["passes"][-1]
    assert last["labels"]["buy"]["auc"] < last["auc"] - 0.1
    assert site.passes("rows") == [1500] * 8


def test_a_label_that_turns_from_a_number_into_classes_loses_its_scale(site):
    def as_classes(columns):
        add_labels(columns)
        columns["watched"] = columns["click"]

    site.settings |= {
        "model.name": "mmoe",
        "data.label": ["click", WATCHED, {"name": "buy", "loss": "squared"}],
    }
    site.write_days(1, 300, edits=dict.fromkeys(range(4), add_labels))
    site.train()
    site.settings["data.label"][1] = "watched"
    site.write_days(2, 1500, edits=dict.fromkeys(range(8), as_classes))
    assert '"watched" as a number' in site.train(expect=2)
    site.settings |= {"output": "later", "warm_start": "output", "passes.days": "20240102+1"}
    site.train()
    assert site.passes("labels")[-1]["watched"]["auc"] > 0.7
