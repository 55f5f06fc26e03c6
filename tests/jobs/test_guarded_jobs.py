"""A bad pass never reaches serving, and serving always sees what training saw."""

import random
import signal

import numpy as np
import pytest

from ps_trainer import Predictor
from tests.jobs import faults
from tests.jobs.harness import STRATEGIES, assert_identical
from tests.waiting import wait_until


def flip(columns):
    columns["click"] = [1 - click for click in columns["click"]]


def guarded(site, action, edits, days=2):
    site.settings |= {"train.strategy": "sync", "guard.max_auc_drop": 0.1, "guard.action": action}
    site.settings |= {"train.batch_size": 128, "retention.dumps": 20}
    site.write_days(days, 700, 500, edits=edits)
    return site


@pytest.mark.parametrize("checkpoint_every", [1, 4])
def test_a_flipped_pass_is_rolled_back_as_if_it_had_been_empty(sites, checkpoint_every):
    flipped, empty = guarded(sites(), "rollback", {6: flip}), guarded(sites(), "rollback", {})
    flipped.settings |= {"passes.checkpoint_every": checkpoint_every, "passes.save_predictions": True}
    empty.empty(6)
    flipped.train()
    empty.train()
    assert_identical(flipped.state(), empty.state())
    flipped.forget(6)
    flipped.assert_each_row_trained_once()
    assert "guard.max_auc_drop" in flipped.passes("skipped")[6]
    assert "guard.max_auc_drop" in flipped.command("status", "output")

    rows = empty.columns(7)
    for record in flipped.records[4:]:
        at = str(record.dump.pass_)
        served, clean = (Predictor(site.folder / "output", at=at).predict(rows) for site in (flipped, empty))
        assert np.array_equal(served, clean)
    (rollback,) = (record for record in flipped.records if record.kind == "rollback")
    assert rollback.dump.pass_ == rollback.checkpoint.pass_


def test_a_stop_commits_nothing_of_the_pass_and_a_rollback_by_hand_leaves_it_out(site):
    site.settings |= {"passes.checkpoint_steps": 2, "passes.save_predictions": True}
    console = guarded(site, "stop", {5: flip}).train(expect=1)
    assert "stopped the run at pass 20240102/2" in console
    assert "--to 20240102/1 --skip 20240102/2" in console
    assert len(site.predictions()["row"]) == 5 * 1200
    last = site.records[-1]
    assert (last.provisional, str(last.checkpoint.pass_), str(last.dump.pass_)) == (None, *["20240102/1"] * 2)

    predictor, rows = Predictor(site.folder / "output"), site.columns(7)
    donefile = site.output.read("donefile.txt")
    site.command("rollback", "output", "--to", "20240101/4", "--skip", "20240102/2")
    assert predictor.refresh()
    earlier = Predictor(site.folder / "output", at="20240101/4")
    assert np.array_equal(predictor.predict(rows), earlier.predict(rows))
    site.train()
    site.forget(5)
    site.assert_each_row_trained_once()
    assert site.output.read("donefile.txt").startswith(donefile)


def test_rollbacks_lower_the_rate_for_good_and_give_way_to_a_hold(site):
    site.settings |= {"guard.lr_factor": 0.5, "guard.max_rollbacks": 2, "passes.checkpoint_every": 4}
    guarded(site, "rollback", dict.fromkeys(range(5, 12), flip), days=3).train()
    assert [bool(each) for each in site.passes("skipped")] == [False] * 5 + [True] * 2 + [False] * 5
    assert "its rows are kept" in site.passes("held")[7]
    assert site.passes("lr_factor") == [1] * 5 + [0.5] + [0.25] * 6
    site.write_days(4, 10)
    site.train()
    assert site.passes("lr_factor")[-1] == 0.25


def stop_before_the_skipped_pass():
    def around(original, loop, outcome):
        if outcome.skipped:
            faults.stopping.set()
        return original(loop, outcome)

    faults.wrap("passes.loop:PassLoop._wait_for_data", around)


def test_a_stop_just_before_a_skipped_pass_lowers_the_rate_only_once(site):
    site.settings |= {"guard.lr_factor": 0.5, "passes.checkpoint_every": 4}
    guarded(site, "rollback", {6: flip})
    site.train(stop_before_the_skipped_pass, expect=143)
    assert str(site.records[-1].checkpoint.pass_) == "20240102/2"
    site.train()
    assert site.passes("lr_factor") == [1] * 6 + [0.5] * 2


def test_a_pass_of_many_small_files_is_judged(site):
    site.write_pass(5, *[10] * 120, edit=flip)
    guarded(site, "rollback", {}).train()
    assert [index for index, why in enumerate(site.passes("skipped")) if why] == [5]


def test_a_rollback_does_not_publish_a_checkpoint_that_was_held(site):
    guarded(site, "hold", {3: flip}, days=1).train()
    site.settings["passes.checkpoint_every"] = 4
    guarded(site, "rollback", {}, days=2)
    site.train(make_weights_infinite)
    assert site.passes("held")[3]
    assert any(record.kind == "rollback" for record in site.records)
    assert "20240101/4" not in {str(record.dump.pass_) for record in site.records}


def test_a_net_that_has_seen_no_row_is_not_published(site):
    site.write_pass(0)
    site.write_days(1, 100)
    site.train()
    assert site.passes("published") == [False, True, True, True]


POISONED = """
import torch
class Model(torch.nn.Module):
    def __init__(self, schema):
        super().__init__()
        self.out = torch.nn.Linear(9, 1)
    def forward(self, batch):
        return self.out(batch.sparse["item"] + batch.sparse["user"]) + batch.dense.sqrt()
"""


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_batch_with_a_non_finite_loss_is_dropped_and_counted(site, strategy):
    def poison(columns):
        columns["price"][40] = -1.0

    (site.folder / "model.py").write_text(POISONED)
    site.settings |= {"model.name": "model.py:Model", "train.strategy": strategy, "cluster.servers": 2}
    site.settings |= {"passes.save_predictions": True, "data.shuffle": False}
    site.write_days(1, 300, 100, edits={1: poison})
    site.train()
    assert site.passes("left_out") == [{}, {"non_finite": 64}, {}, {}]
    for path, columns in site.files.items():
        if path.parent == site.partition(1):
            for values in columns.values():
                del values[32:64]
    site.assert_each_row_trained_once()
    assert all(np.isfinite(array).all() for array in site.state().values())


def _ruin(value, original, policy, *arguments):
    original(policy, *arguments)
    if policy.task.pass_.number == 3:
        policy.shard.dense.weights[:] = value


def make_weights_infinite():
    faults.wrap(faults.APPLY, lambda *arguments: _ruin(np.inf, *arguments))


def make_scores_constant():
    faults.wrap(faults.APPLY, lambda *arguments: _ruin(0, *arguments))


def make_scores_overflow():
    faults.wrap(faults.APPLY, lambda *arguments: _ruin(3e38, *arguments))


OVERFLOWING = POISONED.replace(" + batch.dense.sqrt()", " + (self.out.bias * 2 - self.out.bias * 2)")


@pytest.mark.parametrize(
    ("ruin", "reason", "batch_size", "rows"),
    [
        (make_weights_infinite, "not finite", 32, 200),
        (make_scores_overflow, "are not finite", 32, 200),
        (make_scores_constant, "collapsed", 32, 200),
        (make_scores_constant, "collapsed", 4, 200),
        (make_scores_constant, "collapsed", 32, 3),
    ],
)
def test_a_broken_model_is_rolled_back_without_any_limit(site, ruin, reason, batch_size, rows):
    (site.folder / "model.py").write_text(OVERFLOWING)
    site.settings |= {
        "model.name": "model.py:Model",
        "train.batch_size": batch_size,
        "guard.action": "rollback",
        "train.rehearse": False,  # which would revive so simple a model
    }
    site.write_pass(2, rows)
    site.write_days(1, 200)
    site.train(ruin)
    assert reason in site.passes("skipped")[2]
    assert Predictor(site.folder / "output", at="20240101/3").predict(site.columns(3)).std() > 0.01
    site.forget(2)
    site.assert_each_row_trained_once()


def test_held_out_data_keeps_the_best_checkpoint_and_ends_the_run_across_a_restart(site):
    site.write_pass(40, 500)
    site.forget(40)
    site.settings |= {
        "holdout.path": str(site.partition(40)),
        "holdout.keep_best": True,
        "holdout.patience": 3,
    }
    site.settings |= {"train.strategy": "sync", "retention.checkpoints": 1, "passes.full_checkpoint_every": 1}
    site.write_days(3, 600, edits=dict.fromkeys(range(3, 12), flip))
    site.train_until(faults.RECORD, 5)
    assert "stopping early" in site.train()
    assert "stopping early" in site.train()
    losses = [each["logloss"] for each in site.passes("holdout")]
    assert len(losses) == 7  # the served average still improves in the first flipped pass
    assert min(losses) == losses[3]
    best = site.records[-1].best
    assert str(best.pass_) == "20240101/4"
    assert site.output.exists(best.path)


@pytest.mark.parametrize("seed", range(2))
def test_a_following_predictor_a_fresh_one_and_the_trainer_agree(site, seed):
    """Through evictions, crashes, and rollbacks by the guard and by hand."""
    rng = random.Random(seed)
    site.settings |= {"train.score": "pass", "passes.save_predictions": True, "passes.days": "20240101+"}
    site.settings |= {
        "embedding.expire_days": 1,
        "embedding.max_keys": 900,
        "embedding.admit_after": seed + 1,
    }
    site.settings |= {
        "guard.max_auc_drop": 0.25,
        "guard.min_rows": 500,
        "guard.action": "rollback",
        "cluster.servers": 1 + seed % 2,
    }
    site.settings |= {"train.batch_size": 64, "passes.checkpoint_steps": 5 if seed else None}
    output, flipped, follower, compared = site.folder / "output", rng.randrange(5, 12), None, 0
    crashes, by_hand = rng.sample(range(2, 14), 3), rng.randrange(4, 14)

    def trained(index):
        name = f"202401{index // 4 + 1:02}/{index % 4 + 1}"
        records = site.records
        return records and str(records[-1].through) == name and records[-1].kind == "pass"

    site.partition(0).mkdir(parents=True)
    run = site.start()
    for index in range(14):
        site.write_pass(index, 400, 300, users=1500, ready=False, edit=flip if index == flipped else None)
        if index in crashes or index == by_hand:
            run.process.kill()
            run.wait(-signal.SIGKILL)
            if index == by_hand:
                earlier = list(dict.fromkeys(str(r.checkpoint.pass_) for r in site.records if r.checkpoint))
                site.command("rollback", "output", "--to", earlier[-2])
                follower.refresh()
            run = site.start()
            wait_until(lambda index=index: trained(index - 1), "the job has caught up")
        if index:
            follower = follower or Predictor(output)
            follower.refresh()
            expected = follower.predict(site.columns(index))
            assert np.array_equal(expected, Predictor(output).predict(site.columns(index)))
        (site.partition(index) / "_SUCCESS").touch()
        wait_until(lambda index=index: trained(index), f"pass {index} is committed")
        if index and index != flipped:
            np.testing.assert_allclose(site.predictions()["score"][-700:], expected, atol=1e-5)
            compared += 1
    assert compared == 12
    assert sum(site.passes("evicted")) > 0
    assert [index for index, why in enumerate(site.passes("skipped")) if why] == [flipped]
    assert any(record.dump and record.dump.parent for record in site.records)
