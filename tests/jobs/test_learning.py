"""What the defaults learn: stats that follow drift and leak nothing, and data of any shape."""

import numpy as np
import pytest

from ps_trainer import Predictor
from ps_trainer.store.snapshot import read_manifest
from tests.jobs.harness import STRATEGIES, to_csv

PENDING = slice(-3, None)


def write(site, index, columns, name="part.csv"):
    folder = site.partition(index)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / name).write_text(to_csv({key: list(values) for key, values in columns.items()}))
    (folder / "_SUCCESS").touch()


def only(site, days=1, **data):
    site.settings |= {"data.dense": [], "data.keep": [], "passes.days": f"20240101+{days}"}
    site.settings |= {"passes.checkpoint_every": 4, "passes.dump_every": 4, "train.batch_size": 256}
    site.settings |= {f"data.{key}": value for key, value in data.items()}


def stats_of(site):
    return read_manifest(site.output, site.records[-1].checkpoint).spec.stats


def test_stats_follow_ids_whose_rates_keep_changing(sites):
    aucs = {}
    for stats in (None, []):
        site, rng, rates = sites(), np.random.default_rng(0), np.zeros(50)
        only(site, days=6, sparse=["item"])
        site.settings |= {"embedding.stats": stats, "train.score": "pass", "train.strategy": "sync"}
        for index in range(24):
            rates, item = 0.7 * rates + rng.normal(size=50), rng.integers(0, 50, 1000)
            write(
                site, index, {"item": item, "click": 1 * (rng.random(1000) < 1 / (1 + np.exp(-rates[item])))}
            )
        site.train()
        aucs[stats is None] = np.mean(site.passes("auc")[16:])
    assert aucs[True] > aucs[False] + 0.03, aucs


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_no_label_leaks_and_each_row_counts_once_with_its_weight(site, strategy):
    rng, shows, clicks = np.random.default_rng(0), np.zeros(1200), np.zeros(1200)
    only(site, sparse=["item"], weight="weight")
    site.settings |= {"train.strategy": strategy, "cluster.servers": 2, "passes.checkpoint_steps": 8}
    for index in range(4):  # each pass has ids of its own, so only a leak could tell their labels
        item, click = rng.integers(0, 300, 3000) + 300 * index, rng.integers(0, 2, 3000)
        weight = rng.integers(1, 4, 3000) / 2
        write(site, index, {"item": item, "click": click, "weight": weight})
        np.add.at(shows, item, weight)
        np.add.at(clicks, item, weight * click)
    site.train()
    assert np.mean(site.passes("auc")) == pytest.approx(0.5, abs=0.02)
    state = site.state()
    stats, ids = state["item/stats"], state["item/id"]
    assert stats[:, 6].tolist() == shows[ids].tolist()
    assert stats[:, 7].tolist() == clicks[ids].tolist()
    assert not stats[:, PENDING].any()


@pytest.mark.parametrize("loss", ["logloss", "squared"])
def test_a_dump_scores_as_the_next_pass_does_whether_it_is_a_base_or_deltas(site, loss):
    site.settings |= {"train.score": "pass", "passes.save_predictions": True, "train.loss": loss}
    site.settings |= {"cluster.servers": 2, "retention.dumps": 9, "train.optimizer": {"lr": 0.02}}
    site.write_days(2, 150)
    site.train()
    scores = site.predictions()["score"].reshape(8, 150)
    assert {bool(each.dump.parent) for each in site.records} == {False, True}
    for index, record in enumerate(site.records[:-1]):
        served = Predictor(site.output.url, at=str(record.dump.pass_)).predict(site.partition(index + 1))
        np.testing.assert_allclose(served, scores[index + 1], atol=1e-6)

    assert np.abs(site.state()["model/stats.linear.weight"]).max() > 0.05
    site.command("rollback", "output", "--to", "20240102/3")
    np.testing.assert_allclose(Predictor(site.output.url).predict(site.partition(7)), scores[7], atol=1e-6)


def test_the_counts_of_a_half_life_survive_a_change_of_the_others(site):
    def train_a_day(**settings):
        site.settings = plain | settings
        site.write_days(len(site.records) // 4 + 1, 50)
        return site.train()

    plain = site.settings
    train_a_day(**{"embedding.stats": []})
    assert stats_of(site) == ()
    assert "dense weights start fresh" not in train_a_day(**{"embedding.stats": [float("inf"), 3]})
    assert stats_of(site) == (3, "inf")
    for_ever = site.state()["item/stats"][:, 4].sum()
    assert for_ever == 4 * 50
    assert "the counts of a new half-life start at zero" in train_a_day(**{"embedding.stats": [1, 9, "inf"]})
    assert site.state()["item/stats"][:, 6].sum() == for_ever + 4 * 50


def test_a_history_reads_the_stats_of_its_table_and_adds_nothing_to_them(site):
    site.settings["data.sparse"] = ["item", {"name": "tags", "separator": "|", "table": "item"}]
    site.write_days(1, 50)
    site.train()
    assert site.state()["item/stats"][:, 6].sum() == 4 * 50 < site.state()["item/shows"].sum()


@pytest.mark.parametrize(("mean", "scale"), [(5000, 1000), (0, 1e-4), (1e6, 50)])
def test_a_regression_learns_labels_of_any_scale(site, mean, scale):
    rng = np.random.default_rng(0)
    only(site, sparse=["item"], dense=["price"])
    site.settings |= {"train.loss": "squared", "train.batch_size": 64}
    for index in range(4):
        item, price = rng.integers(0, 40, 2000), rng.random(2000)
        label = mean + scale * (np.sin(item) + price + rng.normal(0, 0.1, 2000))
        write(site, index, {"item": item, "price": price, "click": label})
    site.train()
    assert site.passes("rmse")[-1] < 0.3 * label.std()
    assert (Predictor(site.output.url).predict(site.partition(3)) - label).std() < 0.3 * label.std()
    site.settings["train.scale_labels"] = False
    site.settings["passes.days"] = "20240101+2"
    for index in range(4, 8):
        write(site, index, {"item": item[:64], "price": price[:64], "click": label[:64]})
    assert "keeps the units that it has learned" in site.train()
    assert site.passes("rmse")[-1] < 0.3 * label.std()


def test_three_hundred_features_with_random_labels_do_not_blow_up(site):
    rng, names = np.random.default_rng(0), [f"f{number}" for number in range(300)]
    only(site, sparse=names)
    for index in range(4):
        write(
            site,
            index,
            {name: rng.integers(0, 50, 2000) for name in names} | {"click": rng.integers(0, 2, 2000)},
        )
    site.train()
    assert max(site.passes("logloss")) < 0.8


def test_shuffling_mixes_positives_and_negatives_that_come_in_separate_files(site):
    rng = np.random.default_rng(0)
    only(site, sparse=["item"], shuffle=True, split_mb=0.05)
    for index in range(4):
        for click, rows in (1, 8000), (0, 24_000):
            write(site, index, {"item": rng.integers(0, 50, rows), "click": [click] * rows}, f"{click}.csv")
    site.train()
    assert site.passes("rows") == [32_000] * 4
    scores = Predictor(site.folder / "output").predict({"item": np.arange(50)})
    assert scores.mean() == pytest.approx(0.25, abs=0.03)
