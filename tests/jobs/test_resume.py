"""The same command goes on from the donefile, and no row is lost or trained twice."""

import shutil
import signal

import numpy as np
import pytest

from ps_trainer import Predictor
from tests.jobs import faults
from tests.jobs.harness import assert_identical

KILLED = -signal.SIGKILL


def test_a_run_trains_each_row_once_and_learns(site):
    site.settings |= {"passes.save_predictions": True, "cluster.servers": 2}
    site.write_days(2, 500, 300)
    console = site.train()
    site.assert_each_row_trained_once()
    status = site.status()
    assert status["state"] == "finished"
    assert status["checkpoint"] == status["dump"] == {"day": "20240102", "pass": 4}
    places = [(each["day"], each["pass"]) for each in status["passes"]]
    assert places == [(day, number) for day in ("20240101", "20240102") for number in (1, 2, 3, 4)]
    assert all(type(number) is int for _, number in places)
    assert status["passes"][-1]["auc"] > 0.8
    assert "20240102/4" in console


@pytest.mark.parametrize(
    ("sparse", "dense"),
    [("adagrad_elementwise", "adamw"), ("sgd", "adagrad"), ("adam", "sgd"), ("ftrl", "adam")],
)
def test_a_resume_changes_no_bit_with_any_optimizer(sites, sparse, dense):
    whole, resumed = sites(), sites()
    for site in (whole, resumed):
        site.settings |= {"train.strategy": "sync", "cluster.servers": 2}
        site.settings["embedding.optimizer"] = {"name": sparse, "lr": 0.05}
        site.settings["train.optimizer"] = {"name": dense, **({"momentum": 0.9} if dense == "sgd" else {})}
        site.write_days(1, 130, 40)
    whole.train()
    resumed.train_until(faults.RECORD, 2)
    resumed.train_until(faults.APPLY, 1)
    assert resumed.records[-1].provisional
    resumed.train()
    assert_identical(whole.state(), resumed.state())


def test_metrics_are_those_of_the_saved_predictions(site):
    from sklearn.metrics import log_loss, roc_auc_score

    site.settings |= {"passes.save_predictions": True, "cluster.workers": 3}
    site.write_days(1, 400, 300, 200)
    site.train()
    saved, last = site.predictions(), site.status()["passes"][-1]
    for metrics, rows in ((last, slice(-900, None)), (last["day_metrics"], slice(None))):
        labels, scores = saved["label"][rows], saved["score"][rows]
        assert metrics["auc"] == pytest.approx(roc_auc_score(labels, scores), abs=5e-4)
        assert metrics["logloss"] == pytest.approx(log_loss(labels, scores), abs=1e-5)
        assert metrics["predicted_rate"] == pytest.approx(scores.mean(), abs=1e-6)


def test_a_finished_run_trains_nothing_until_its_days_grow(site):
    site.write_days(1, 100)
    site.train()
    donefile, log = site.output.read("donefile.txt"), site.output.read("logs/server-0.log")
    assert "trained already" in site.train()
    assert site.output.read("donefile.txt") == donefile

    site.write_days(2, 100)
    site.train()
    site.assert_each_row_trained_once()
    assert site.output.read("donefile.txt").startswith(donefile)
    assert site.output.read("logs/server-0.log").startswith(log)


def test_a_dump_after_midnight_neither_moves_the_resume_point_nor_is_published_again(site):
    site.settings |= {"passes.checkpoint_every": 4, "passes.save_predictions": True}
    site.write_days(2, 200, 100)
    site.train(site.fault(faults.RECORD, 6, after=True), expect=KILLED)
    day, _, path, checkpoint_pass, covered = (
        site.output.read("donefile.txt").splitlines()[-1].split(b"\t")[:5]
    )
    assert (day, checkpoint_pass, covered) == (b"20240102", b"0", b"2")
    assert b"/checkpoints/20240101-0004" in path
    assert site.status()["state"] != "running"

    site.train()
    site.assert_each_row_trained_once()
    dumps = [record.dump for record in site.records]
    assert [str(dump.pass_) for dump in dumps] == [f"2024010{d}/{n}" for d in (1, 2) for n in (1, 2, 3, 4)]
    assert dumps[5].parent and not dumps[6].parent  # the retrained weights differ from those in serving
    assert site.passes("published") == [True] * 8


def test_a_torn_last_line_costs_one_pass_and_fuses_with_nothing(site):
    site.write_days(2, 200)
    site.train_until(faults.RECORD, 5)
    donefile = site.folder / "output/donefile.txt"
    torn = donefile.read_bytes()[:-40]
    donefile.write_bytes(torn)
    assert "resuming after pass 20240101/4" in site.train()
    site.assert_each_row_trained_once()
    assert donefile.read_bytes().startswith(torn + b"\n20240102\t")


def test_a_changed_pass_length_goes_on_from_the_same_minute(site):
    site.settings["passes.save_predictions"] = True
    site.write_days(2, 100)
    site.train_until(faults.RECORD, 3)
    site.settings["passes.minutes"] = 720
    site.train()
    site.assert_each_row_trained_once()
    assert site.passes("rows") == [100, 100, 100, 100, 200, 200]


def test_days_that_start_after_the_resume_point_leave_a_recorded_gap(site):
    site.write_days(3, 100)
    site.settings["passes.days"] = "20240101+1"
    site.train()
    site.settings["passes.days"] = "20240103+1"
    gap = "the rows from 2024-01-02 00:00 until then are left out"
    assert gap in " ".join(site.command("check", site.write_config()).split())
    assert gap in site.train()
    assert any(gap in (record.reason or "") for record in site.records)
    for index in range(4, 8):
        site.forget(index)
    site.assert_each_row_trained_once()


def test_an_output_goes_on_after_it_is_moved(site):
    site.write_days(1, 100)
    site.train()
    shutil.move(site.folder / "output", site.folder / "else where")
    site.settings["output"] = "else where"
    site.write_days(2, 100)
    site.train()
    site.assert_each_row_trained_once()


def test_the_dump_alone_reproduces_the_scores_of_the_trainer(site):
    site.settings |= {"train.score": "pass", "passes.save_predictions": True, "cluster.servers": 2}
    site.settings["retention.dumps"] = 4
    site.write_days(1, 300, 100, users=2000)
    site.train()
    alone = site.folder / "alone"
    shutil.copytree(site.folder / "output/inference", alone / "inference")
    shutil.copy(site.folder / "output/donefile.txt", alone)
    scores = Predictor(alone, at="20240101/3").predict(site.columns(3))
    assert scores.std() > 0.1
    np.testing.assert_allclose(scores, site.predictions()["score"][-400:], atol=1e-6)


def test_resizing_leaves_the_export_identical(site):
    import pyarrow.parquet as pq

    site.settings |= {"cluster.servers": 2, "passes.checkpoint_every": 2, "passes.dump_every": 4}
    site.write_days(1, 300)
    exports, states = [], []
    for days, (servers, workers) in enumerate([(2, 2), (3, 1), (1, 3)], 1):
        site.settings |= {"cluster.servers": servers, "cluster.workers": workers}
        site.write_days(days)
        site.train()
        site.command("export", "output", "--feature", "user", "--out", "user.parquet")
        exports.append(pq.read_table(site.folder / "user.parquet"))
        states.append(site.state())
    assert len(exports[0]) > 250
    assert exports[0] == exports[1] == exports[2]
    assert_identical(states[0], states[1])
    assert_identical(states[0], states[2])


def test_increments_restore_what_a_full_save_does_and_stay_small(sites):
    states = []
    for every in (1, 24):
        site = sites()
        site.settings |= {"train.strategy": "sync", "passes.full_checkpoint_every": every}
        site.settings["train.batch_size"] = 512
        site.write_pass(0, 12_000, users=10**9)
        site.write_days(1, 60, users=10**9)  # 1% of the keys: 60 users, and the items and tags
        site.train()
        states.append(site.state())
    assert_identical(*states)
    first, *_, last = (site.folder / "output" / record.checkpoint.path for record in site.records)
    full, increment = (sum(each.stat().st_size for each in folder.glob("keys*")) for folder in (first, last))
    assert 0 < increment < 0.03 * full


def test_a_warm_start_keeps_what_fits_and_says_what_starts_fresh(sites):
    old, new = sites(), sites()
    old.settings["data.sparse"] = ["user", "item"]
    old.write_days(1, 200)
    old.train()
    new.settings["warm_start"] = str(old.folder / "nowhere")
    new.write_days(1)
    assert "holds no checkpoint" in new.train(expect=2)

    new.settings["warm_start"] = str(old.folder / "output")
    new.settings["model.args"] = {"hidden": [64, 8]}
    console, before, after = new.train(), old.state(), new.state()
    assert f"loaded {len(before['user/id']) + len(before['item/id'])} keys" in console
    assert 'table "tags" is new' in console
    assert "dense weights start fresh" in console
    assert np.array_equal(before["user/weights"], after["user/weights"])
    kept = [name for name in before if name.startswith("model/") and before[name].shape == after[name].shape]
    assert len(kept) > 2
    assert all(np.array_equal(before[name], after[name]) for name in kept)


def test_changes_are_honoured_or_refused_with_both_values(site):
    site.write_days(1, 100)
    site.train()
    site.write_days(2, 100)
    settings, before = site.settings, site.state()
    site.settings = settings | {"embedding.dim": 4}
    assert "has dim 9 in the checkpoint, but 4 in the config" in site.train(expect=2)
    site.settings = settings | {"model.args": {"hidden": [8]}}
    assert "[64" in site.train(expect=2)
    site.settings = settings | {"model.args": {"hidden": [8]}, "data.sparse": ["row", "user", "item"]}
    assert "[64" in site.train(expect=2)
    site.settings = settings | {"model.name": "deepfm"}
    assert "holds wide_deep, but the config names deepfm" in site.train(expect=2)
    site.settings = settings | {"data.label": "row"}
    assert 'predicts "click", but the config names "row"' in site.train(expect=2)
    site.settings = settings | {"train.loss": "squared"}
    assert 'predicts "click", but the config names "click" as a number' in site.train(expect=2)

    site.settings = settings | {"train.optimizer": {"lr": 0}, "embedding.optimizer": {"lr": 0}}
    site.settings["train.strategy"] = "half-async"
    site.train()
    site.assert_each_row_trained_once()
    after = site.state()
    assert np.array_equal(before["item/weights"], after["item/weights"])
    weights = [name.replace("optimizer/state", "model") for name in before if "optimizer/state" in name]
    assert weights
    assert all(np.array_equal(before[name], after[name]) for name in weights)


def test_a_damaged_checkpoint_falls_back_loudly_and_never_to_a_fresh_start(site):
    site.settings["cluster.servers"] = 2
    site.write_days(1, 200)
    site.train()

    def damage(record):
        file = max((site.folder / "output" / record.checkpoint.path).glob("keys*"))
        file.write_bytes(file.read_bytes()[::-1])
        return file.name

    name = damage(site.records[-1])
    assert name in site.command("verify", "output", expect=1)
    site.write_days(2, 200)
    console = site.train()
    assert name in console
    assert "going back to the checkpoint of 20240101/3" in console
    site.assert_each_row_trained_once()

    for record in site.records:
        if site.output.exists(record.checkpoint.path) and not record.checkpoint.parent:
            damage(record)
    assert "no earlier checkpoint is whole" in site.train(expect=1)
