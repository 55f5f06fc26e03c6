"""`train.phases`: each pass is trained several times, over the same tables."""

import signal

import numpy as np
import pytest

from ps_trainer import Predictor
from ps_trainer.store.snapshot import read_manifest
from tests.jobs import faults
from tests.jobs.harness import FEATURES, STRATEGIES, assert_identical, draw, to_csv

TWO_NETS = """
import torch

class Model(torch.nn.Module):
    def __init__(self, schema):
        super().__init__()
        self.nets = torch.nn.ModuleDict({phase: torch.nn.Linear(schema.width, 1) for phase in schema.phases})

    def forward(self, batch):
        return self.nets[batch.phase](batch.embeddings) + batch.fields[:, :, 0].sum(1, True) + batch.dense
"""
PHASES = [{"name": "join", "freeze": FEATURES}, {"name": "second"}]
STEPS = 4 * 10  # of each phase under `sync`


def in_phases(site, **settings):
    (site.folder / "nets.py").write_text(TWO_NETS)
    site.settings |= {
        "model.name": "nets.py:Model",
        "train.phases": PHASES,
        "train.strategy": "sync",
        "data.shuffle": False,
        **settings,
    }
    site.write_days(1, 320, 200)
    return site


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_rows_count_once_and_the_first_phase_is_scored_and_served(site, strategy):
    settings = {"train.score": "pass", "passes.save_predictions": True, "cluster.servers": 2}
    in_phases(site, **{"train.strategy": strategy, **settings}).train()
    site.assert_each_row_trained_once()
    assert len(site.records) == 4
    last, state = site.status()["passes"][-1], site.state()
    assert last["phases"] == dict.fromkeys(("join", "second"), {"rows": 520, "left_out": {}})  # noqa: RUF024
    assert last["auc"] > 0.7  # only the second phase has trained the tables
    assert state["item/stats"][:, 6].sum() == 4 * 520
    assert state["item/weights"][:, 1:].all()
    served = Predictor(site.folder / "output", at="20240101/3").predict(site.columns(3))
    np.testing.assert_allclose(served, site.predictions()["score"][-520:], atol=1e-5)


def test_each_phase_has_its_own_net_rates_and_frozen_parts(sites):
    def trained(*phases):
        site = in_phases(sites(), **{"train.phases": list(phases), "embedding.admit_after": 3})
        site.train()
        return site.state()

    both, idle = trained(*PHASES), trained(PHASES[0], {"name": "second", "dense_lr": 0, "embedding_lr": 0})
    # Only the first phase rehearses.
    assert both["optimizer/steps/nets.join.weight"] > both["optimizer/steps/nets.second.weight"] == STEPS
    assert not np.array_equal(both["model/nets.second.weight"], idle["model/nets.second.weight"])
    assert both["item/weights"].all()
    assert not idle["item/weights"].any()
    alone = trained(PHASES[0])  # a second phase admits no key sooner
    assert alone["user/shows"].tolist() == both["user/shows"].tolist()


@pytest.mark.parametrize("checkpoint_steps", [None, 3])
def test_a_kill_in_the_second_phase_changes_no_bit(sites, checkpoint_steps):
    whole, killed = (in_phases(sites(), **{"passes.save_predictions": True}) for _ in range(2))
    whole.train()
    killed.settings["passes.checkpoint_steps"] = checkpoint_steps
    killed.train(killed.fault(faults.APPLY, 20 + 10 + 7), expect=-signal.SIGKILL)
    if checkpoint_steps:
        within = read_manifest(killed.output, killed.records[-1].provisional).state["progress"]
        assert list(within["later"]) == ["second"]
    killed.train()
    assert_identical(whole.state(), killed.state())
    killed.assert_each_row_trained_once()
    assert killed.passes("phases") == whole.passes("phases")
    assert killed.passes("auc") == pytest.approx(whole.passes("auc"), abs=1e-9)


def test_a_worker_killed_in_the_second_phase_under_async_leaves_every_count_exact(site):
    in_phases(site, **{"train.strategy": "async", "cluster.workers": 1, "cluster.servers": 2})
    site.settings["cluster.transport"] = "zmq"
    site.train(site.fault(faults.STEP, 19 + 8, action=faults.kill_process))
    site.assert_each_row_trained_once()
    assert [each["second"]["rows"] for each in site.passes("phases")] == [520] * 4


def test_a_phase_waits_for_its_own_data_and_counts_it(site):
    in_phases(site, **{"train.phases": [PHASES[0], {"name": "second", "path": "more/%Y%m%d/%H"}]})
    site.settings["data.on_missing"], own = "fail", {}
    for hour in ("00", "06", "12", "18"):
        (folder := site.folder / "more/20240101" / hour).mkdir(parents=True)
        own[folder / "part.csv"] = columns = draw(np.random.default_rng(int(hour)), 90, users=900)
        (folder / "part.csv").write_text(to_csv(columns) + "1,yes?,0,1,1,1\n")
        if hour == "18":
            assert "more/20240101/18/_SUCCESS is overdue" in site.train(expect=2)
        (folder / "_SUCCESS").touch()
    assert "more/20240101/18/part.csv line 92" in site.train()
    assert site.passes("phases")[-1]["second"] == {"rows": 90, "left_out": {"bad": 1}}
    assert site.passes("rows") == [520] * 4
    assert site.state()["user/shows"].sum() == 4 * (520 + 90)


@pytest.mark.parametrize(
    ("phases", "message"),
    [
        (["a", "a"], 'two are named "a"'),
        ([{"name": "a", "freeze": "usr"}], 'train.phases[a].freeze: "usr" matches no table'),
        (
            ["a", {"name": "b", "path": ["data/%Y%m%d/%H", "more/%Y%m%d/%H"]}],
            "train.phases[b].path: mixes rows",
        ),
    ],
)
def test_phases_that_cannot_be_trained_are_refused(site, phases, message):
    assert message in in_phases(site, **{"train.phases": phases}).command(
        "check", site.write_config(), expect=2
    )


def test_check_tries_each_phase(site):
    in_phases(site)
    console = site.command("check", site.write_config())
    assert console.count("rows in phase join") == console.count("rows in phase second") == 2
