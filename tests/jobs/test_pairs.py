"""Stats for pairs of features, the ages of ids, and half-lives that are durations."""

import numpy as np
import pytest

from ps_trainer import Predictor, UserError
from ps_trainer.config import load
from ps_trainer.config.pairs import default_pairs
from ps_trainer.spec import SparseSpec
from ps_trainer.store.snapshot import read_manifest
from tests.jobs.faults import wrap
from tests.jobs.harness import STRATEGIES
from tests.jobs.test_learning import only, write
from tests.table.driving import make_config

INF = float("inf")


def write_tastes(site, passes, rows=800, others=()):
    """Each user likes other items, and no user or item is better than another."""
    rng = np.random.default_rng(0)
    likes = rng.integers(0, 2, (30, 30))
    for index in passes:
        user, item = np.random.default_rng(index).integers(0, 30, (2, rows))
        write(
            site,
            index,
            {"user": user, "item": item, "click": likes[user, item]} | dict.fromkeys(others, user % 2),
        )


def spec_of(site):
    return read_manifest(site.output, site.records[-1].dump).spec


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_what_only_a_pair_tells_is_learned_and_served(site, strategy):
    only(site, days=2, sparse=["user", "item"])
    site.settings |= {"train.strategy": strategy, "cluster.servers": 2, "model.name": "lr"}
    write_tastes(site, range(8))
    site.train()
    assert site.passes("auc")[-1] > 0.8
    assert site.passes("keys")[-1] == 60
    assert site.state()["pairs/stats"][:, 6].sum() == 8 * 800
    predictor, items = Predictor(site.folder / "output"), [{"item": item} for item in range(30)]
    scores = predictor.predict([{"user": 3} | each for each in items])
    assert np.ptp(scores) > 0.3
    np.testing.assert_allclose(predictor.predict(items, context={"user": 3}), scores, atol=1e-6)


def test_pairs_stay_within_their_cap_and_the_frequent_ones_survive(site, monkeypatch):
    monkeypatch.setattr("ps_trainer.table.shard.MOST_PAIR_KEYS", 400)
    only(site, sparse=["user", "item"])
    site.settings |= {"cluster.servers": 2, "passes.checkpoint_steps": 2, "passes.dump_every": 1}
    for index in range(4):
        user = np.where(np.arange(1000) % 2, 1, 1000 * index + np.arange(1000) + 2)
        write(site, index, {"user": user, "item": [7] * 1000, "click": np.arange(1000) % 3 // 2})
    held = []

    def watch():
        wrap(
            "ps_trainer.table.bounds.eviction:leave_room",
            lambda evict, table: held.append(len(table)) or evict(table),
        )

    site.train(watch)
    shows = site.state()["pairs/shows"]
    assert (max(held), len(shows), shows.max()) == (200, 300, 2000)
    assert site.passes("evicted") == [0] * 4


def test_a_job_that_grows_wide_keeps_its_pairs(site):
    others = [f"f{number}" for number in range(12)]
    only(site, sparse=["user", "item"])
    write_tastes(site, range(8), others=others)
    site.train()
    only(site, days=2, sparse=[*others, "user", "item"])
    assert "nothing is published" not in site.train()
    assert spec_of(site).pairs == (("user", "item"),)
    assert site.passes("auc")[4] > site.passes("auc")[3]


@pytest.mark.parametrize(("features", "pairs"), [(1, 0), (2, 1), (3, 3), (7, 21), (12, 21), (13, 0)])
def test_few_features_get_all_their_pairs_and_many_get_none(features, pairs):
    chosen = default_pairs([SparseSpec(str(number)) for number in range(features)])
    assert len(set(map(frozenset, chosen))) == len(chosen) == pairs


def test_lists_crosses_and_towers_get_no_pairs():
    sparse = ["a", "b", {"name": "c", "separator": "|"}, {"name": "d", "cross": ["a", "b"]}]
    assert make_config(sparse, stats=None).spec.pairs == (("a", "b"),)
    towers = {"model": {"name": "two_tower", "args": {"towers": {"query": ["a"], "item": ["b"]}}}}
    assert make_config(sparse, towers, stats=None).spec.pairs == ()


@pytest.mark.parametrize(
    ("minutes", "stats", "passes"),
    [
        (1, None, (30, 1440, INF)),
        (10, None, (3, 144, INF)),
        (60, None, (2, 24, INF)),
        (1440, None, (2, 24, INF)),
        (10, ["1d", INF, 2, "90m", "20m"], (2, 9, 144, INF)),
        (60, "inf", (INF,)),
    ],
)
def test_half_lives_are_durations_or_passes(minutes, stats, passes):
    data = {"path": "%Y%m%d/%H%M", "partition_minutes": 1, "label": "y", "sparse": ["a"]}
    top = {"passes": {"days": "20240101+1", "minutes": minutes}, "data": data}
    assert make_config(top=top, stats=stats).spec.half_lives == passes


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"embedding.stats": ["2 weeks"]}, '"2 weeks" is not a duration'),
        ({"embedding.stats": [0]}, "must be a duration such as 2h"),
        ({"embedding.stats": ["90s"]}, "1.5 minutes is less than a tenth of a pass"),
        ({"embedding.pairs": [["user", "itme"]]}, '"itme" is no sparse feature; did you mean "item"'),
        ({"embedding.pairs": [["user", "tags"]]}, '"tags" is a list'),
        ({"embedding.pairs": [["user", "user"]]}, "is paired with itself"),
        ({"embedding.pairs": [["user", "item"], ["item", "user"]]}, "is there twice"),
        ({"embedding.pairs": ["user", "item"]}, r"write each pair as a list of two"),
    ],
)
def test_a_mistake_names_its_key_and_the_fix(site, settings, message):
    site.settings |= settings
    with pytest.raises(UserError, match=f"{next(iter(settings))}.*{message}"):
        load(site.write_config())
