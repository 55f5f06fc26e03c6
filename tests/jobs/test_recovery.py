"""Real kills, freezes and signals, at chosen steps. The cases take turns on the two transports."""

import os
import signal
from itertools import cycle

import psutil
import pytest

from tests.jobs import faults
from tests.jobs.harness import STRATEGIES, TRANSPORTS, assert_identical
from tests.waiting import wait_until

KILLED = -signal.SIGKILL

# In the order in which a commit takes them, with the call that falls within a job's second commit.
COMMIT_STEPS = [
    ("server.sparse:write_dump_rows", 2, True),
    ("passes.commit.committer:write_manifest", 3, False),
    ("passes.commit.committer:write_manifest", 3, True),
    ("server.sparse:write_checkpoint_rows", 2, True),
    ("passes.commit.committer:write_manifest", 4, False),
    ("passes.commit.committer:write_manifest", 4, True),
    ("ps_trainer.store.history:History.append", 2, True),
    (faults.RECORD, 2, False),
    (faults.RECORD, 2, True),
    ("ps_trainer.store.output:Output.remove", 1, True),
]


def test_a_kill_at_each_step_of_a_commit_changes_no_bit(sites):
    whole, killed = sites(), sites()
    for site in (whole, killed):
        site.settings |= {"train.strategy": "sync", "cluster.servers": 2, "retention.checkpoints": 1}
        site.write_days(4, 70, 40)
    whole.train()
    for (target, nth, after), transport in zip(COMMIT_STEPS, cycle(TRANSPORTS)):
        killed.settings["cluster.transport"] = transport
        killed.train(killed.fault(target, nth, after=after), expect=KILLED)
    killed.train()
    assert_identical(whole.state(), killed.state())
    killed.assert_each_row_trained_once()
    killed.command("verify", "output")


@pytest.mark.parametrize(("strategy", "transport"), [("async", "zmq"), *zip(STRATEGIES, cycle(TRANSPORTS))])
def test_dead_and_frozen_processes_are_replaced(site, strategy, transport):
    site.settings["cluster.transport"] = transport
    site.settings |= {"train.strategy": strategy, "cluster.servers": 2, "cluster.timeout_seconds": 4}
    site.settings |= {"passes.save_predictions": True, "passes.checkpoint_steps": 20}
    site.settings |= {"train.merge_steps": 2, "train.push_num": 2}
    site.write_days(1, 1200, 700, 300)
    strikes = [(faults.STEP, 5, faults.kill_process), (faults.APPLY, 30, faults.kill_process)]
    if strategy in ("async", "sync"):  # the others restart as sync does, and a freeze takes seconds
        strikes.append((faults.STEP, 40, faults.freeze_process))
    console = site.train(*(site.fault(target, nth, action=action) for target, nth, action in strikes))
    site.assert_each_row_trained_once()
    assert site.passes("rows") == [2200] * 4
    assert "was killed by SIGKILL" in console


@pytest.mark.parametrize(
    ("reached", "score", "transport"), [(0, "batch", "zmq"), (1, "batch", None), (1, "pass", None)]
)
def test_async_servers_keep_their_memory_when_a_worker_dies_in_mid_push(site, reached, score, transport):
    site.settings["cluster.transport"] = transport
    site.settings |= {"cluster.servers": 2, "passes.save_predictions": True, "train.score": score}
    site.settings |= {"passes.checkpoint_every": 4, "passes.dump_every": 4}
    site.write_pass(0, 50)
    site.write_pass(1, 600, 500, ready=False)
    site.write_days(1, 50)
    fault = faults.HalfSentPush(site.marker(), reached)
    run = site.start(fault)
    wait_until(lambda: "waiting for" in run.console, "the job waits")
    before = site.status()["processes"]
    (site.partition(1) / "_SUCCESS").touch()
    site.partition(3).joinpath("_SUCCESS").unlink()
    wait_until(lambda: "20240101/3" in run.console, "the pass after the kill is trained")
    after = site.status()["processes"]
    site.partition(3).joinpath("_SUCCESS").touch()
    run.wait()
    assert fault.fired
    assert after[:2] == before[:2]
    assert after[2:] != before[2:]
    site.assert_each_row_trained_once()


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_sigterm_commits_the_position_within_a_pass(site, strategy):
    site.settings |= {"train.strategy": strategy, "cluster.servers": 2, "passes.save_predictions": True}
    site.settings["train.score"] = "pass" if strategy in ("async", "geo") else "batch"
    site.write_pass(0, 4000, 3000)
    site.write_days(1, 50)
    stop = faults.terminate_job if strategy == "async" else faults.ask_to_stop
    site.train(site.fault(faults.APPLY, 3, action=stop), expect=143)
    (record,) = site.records
    assert (record.kind, record.checkpoint, record.dump) == ("provisional", None, None)
    assert site.status()["state"] == "stopped"

    site.settings |= {"cluster.servers": 1, "cluster.workers": 3}
    assert "resuming within pass 20240101/1" in site.train()
    site.assert_each_row_trained_once()


def test_ctrl_c_while_waiting_saves_the_passes_since_the_last_checkpoint(site):
    site.settings |= {"passes.checkpoint_every": 4, "passes.days": "20240101+", "cluster.transport": "zmq"}
    site.write_pass(0, 100)
    site.write_pass(1, 100)
    run = site.start()
    wait_until(lambda: "waiting for" in run.console, "the job waits")
    roles = [psutil.Process(each["pid"]) for each in site.status()["processes"]]
    os.kill(run.process.pid, signal.SIGINT)
    run.wait(130)
    assert len(roles) == 3
    assert not any(role.is_running() for role in roles)
    site.assert_each_row_trained_once()


@pytest.mark.parametrize("change", ["files", "batch size"])
def test_a_provisional_checkpoint_is_given_up_when_its_pass_has_changed(site, change):
    site.settings |= {"passes.checkpoint_steps": 4, "passes.save_predictions": True}
    site.write_pass(0, 50)
    site.write_days(1, 900)
    site.train_until(faults.APPLY, 20)
    assert site.records[-1].provisional
    if change == "files":
        site.write_pass(1, 300, 200)
    else:
        site.settings["train.batch_size"] = 50
    assert "have changed since it was begun" in site.train()
    site.assert_each_row_trained_once()


@pytest.mark.parametrize("transport", [*TRANSPORTS, "rpc"])
def test_without_restarts_a_death_ends_the_job_and_names_the_process(site, transport):
    site.settings |= {"cluster.max_restarts": 0, "cluster.transport": transport}
    site.write_days(1, 500)
    console = site.train(site.fault(faults.STEP, 5, action=faults.kill_process), expect=1)
    assert "worker 0" in console
    assert "SIGKILL" in console
    assert site.status()["state"] == "failed"


def test_an_exception_in_the_model_fails_at_once_with_its_traceback(site):
    (site.folder / "model.py").write_text(
        "import torch\n"
        "class Model(torch.nn.Module):\n"
        "    def __init__(self, schema):\n"
        "        super().__init__()\n"
        "        self.out = torch.nn.Linear(1, 1)\n"
        "    def forward(self, batch):\n"
        "        return self.out(batch.dense) * (1 // (len(batch.dense) - 7))\n"
    )
    site.settings |= {"model.name": "model.py:Model", "train.strategy": "sync"}
    site.write_days(1, 32 + 7, 500)
    site.real = True
    console = site.train(expect=1)
    assert 'model.py", line 7' in console
    assert "ZeroDivisionError" in console
    assert "restart" not in console
