"""With default settings, two towers learn how popular each item is, however the config is spelt."""

import numpy as np
import pytest
import yaml

from ps_trainer import Predictor
from ps_trainer.config.towers import query_of
from ps_trainer.errors import UserError
from ps_trainer.spec import SparseSpec
from tests.jobs.harness import assert_identical, to_csv

SHARES = [0.4, 0.3, 0.2, 0.1]


def prepare(site, history, passes=4):
    """One user takes four items by `SHARES`, and always has the rarest in the history."""
    items = np.random.default_rng(0).permutation(np.repeat([1, 2, 3, 4], [400, 300, 200, 100]))
    text = to_csv({"click": [1] * 1000, "user": ["u"] * 1000, "item": items, "history": [4] * 1000})
    for index in range(12):
        site.write_pass(index)
        if index < passes:
            (site.partition(index) / "rows.csv").write_text(text)
    site.settings |= {"data.dense": [], "data.keep": [], "data.sparse": ["user", "item", history]}
    site.settings |= {"train.strategy": "sync", "train.batch_size": 50, "model.name": "two_tower"}
    site.settings["model.args"] = {"towers": {"user": ["user", "history"], "item": ["item"]}}


def shares(site):
    rows = {"user": ["u"] * 4, "item": [1, 2, 3, 4], "history": [4] * 4}
    scores = Predictor(site.folder / "output").predict(rows)
    odds = scores / (1 - scores)
    return odds / odds.sum()


@pytest.mark.parametrize(
    ("history", "settings"),
    [({}, {"cluster.workers": 2, "cluster.servers": 2}), ({"sequence": 3}, {"embedding.stats": []})],
)
def test_a_history_in_the_items_table_does_not_count_as_popularity(site, history, settings):
    prepare(site, {"name": "history", "table": "item", **history}, passes=8)
    site.settings |= settings
    site.train()
    site.settings["passes.days"] = "20240101+2"
    site.train()
    np.testing.assert_allclose(shares(site), SHARES, atol=0.05)
    assert site.state()["item/shows"].tolist() == [3200, 2400, 1600, 8800]


def test_days_without_rows_change_no_score(site):
    prepare(site, "history")
    site.settings |= {"embedding.decay": 0.1, "embedding.min_score": 100}
    site.train()
    before = shares(site)
    site.settings["passes.days"] = "20240101+3"
    site.train()
    np.testing.assert_array_equal(shares(site), before)
    np.testing.assert_allclose(before, SHARES, atol=0.05)


def train_with_keys_in_order(site):
    path = site.write_config()
    settings = yaml.safe_load(path.read_text())
    settings["model"]["args"] = site.settings["model.args"]
    path.write_text(yaml.safe_dump(settings, sort_keys=False))
    site.command("train", path)


def test_the_order_of_the_towers_keys_changes_nothing(sites):
    as_written, by_alphabet = sites(), sites()
    for site in (as_written, by_alphabet):
        prepare(site, "history", passes=1)
    train_with_keys_in_order(as_written)
    by_alphabet.train()
    assert_identical(as_written.state(), by_alphabet.state())


def test_an_output_keeps_the_order_that_it_was_trained_with(sites, monkeypatch):
    resumed, unbroken = sites(), sites()
    with monkeypatch.context() as patch:
        patch.setattr("ps_trainer.launch.completion.completed", lambda config: config)
        for site, days in ((resumed, 1), (unbroken, 2)):
            prepare(site, "history", passes=5)
            site.settings |= {"passes.days": f"20240101+{days}", "train.batch_size": 250}
            site.train()  # the keys are sorted, so the item is the query
    resumed.settings["passes.days"] = "20240101+2"
    train_with_keys_in_order(resumed)
    assert_identical(resumed.state(), unbroken.state())


@pytest.mark.parametrize(
    "towers",
    [
        {"query": ["item"], "item": ["user"]},
        {"user_tower": ["x"], "candidates": ["y"]},
        {"z": ["seen"], "a": ["y"]},
        {"left": ["userId"], "right": ["movieId", "x"]},
        {"query": ["x"], "other": ["y"]},
    ],
)
def test_the_query_is_told_by_names_or_by_its_history(towers):
    sparse = [SparseSpec("x"), SparseSpec("y"), SparseSpec("seen", table="y", sequence=5)]
    assert query_of(towers, sparse) == query_of(dict(reversed(towers.items())), sparse) == next(iter(towers))


def test_towers_that_cannot_be_told_apart_are_refused_unless_a_checkpoint_has_them():
    towers = {"a": ["x"], "b": ["y"]}
    with pytest.raises(UserError, match="Name the towers query and item"):
        query_of(towers, [])
    assert query_of(towers, [], trained={"b": ["y"], "a": ["x"]}) == "b"
