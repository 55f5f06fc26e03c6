"""`collective`: the dense net stays on the workers, and learns what it would under `sync`."""

import subprocess
import sys
import threading

import numpy as np
import pytest
import torch

from tests.jobs import faults
from tests.launch.stage import BIN, needs_mpirun

ODD = """
import torch

class Model(torch.nn.Module):
    def __init__(self, schema):
        super().__init__()
        self.norm, self.out = torch.nn.BatchNorm1d(schema.width), torch.nn.Linear(schema.width, 1)
        self.rare, self.unused = torch.nn.Linear(1, 1), torch.nn.Linear(1, 1)
        self.register_buffer("mask", torch.tensor([0.1, -torch.inf]))

    def forward(self, batch):
        logits = self.out(self.norm(batch.embeddings + batch.dense))
        return logits if len(logits) == 32 else logits + self.rare(batch.dense)
"""


def assert_close(one, other):
    assert one.keys() == other.keys()
    for name in one:
        np.testing.assert_allclose(one[name], other[name], atol=1e-5, rtol=1e-6, err_msg=name)


def pair(sites, **settings):
    made = sites(), sites()
    for site, strategy in zip(made, ("sync", "collective"), strict=True):
        (site.folder / "odd.py").write_text(ODD)
        site.settings |= {"train.strategy": strategy, "cluster.workers": 3, "data.shuffle": False, **settings}
        site.write_pass(1)  # an empty partition
        site.write_pass(2, 50)  # two workers without any data
        site.write_days(1, 150, 40, 100)
    return made


@pytest.mark.parametrize(
    "optimizer",
    [
        {"name": "adamw"},
        {"name": "adam", "weight_decay": 0.01, "betas": [0.8, 0.9]},
        {"name": "adagrad", "lr": 0.01},
        {"name": "sgd", "lr": 0.01, "momentum": 0.5},
    ],
    ids=lambda optimizer: optimizer["name"],
)
def test_weights_buffers_and_optimizer_state_are_those_of_sync_through_a_stop(sites, optimizer):
    sync, collective = pair(sites, **{"model.name": "odd.py:Model", "train.optimizer": optimizer})
    sync.train()
    collective.settings["passes.checkpoint_steps"] = 3
    collective.train_until(faults.APPLY, 2)
    assert collective.records[-1].kind == "provisional"
    collective.train()
    state = collective.state()
    assert_close(sync.state(), state)
    assert 0 == state["optimizer/steps/unused.bias"] < state["optimizer/steps/rare.bias"] < 12
    assert collective.passes("steps")[-1] == 12 < state["optimizer/steps/out.bias"]  # the others rehearse


@needs_mpirun
def test_under_mpirun_too(sites):
    sync, collective = pair(sites, **{"cluster.workers": 2, "model.name": "lr"})
    sync.train()
    train = [sys.executable, "-m", "ps_trainer", "train", collective.write_config()]
    done = subprocess.run([f"{BIN}/mpirun", "-n", "3", *train], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert_close(sync.state(), collective.state())


def test_the_bytes_to_the_servers_do_not_depend_on_the_dense_net(sites):
    sent = []
    for hidden in ([4], [200, 200]):
        site = sites()
        site.settings |= {"train.strategy": "collective", "model.args": {"hidden": hidden}}
        site.write_days(1, 100, 100)
        site.train()
        sent.append(site.passes("bytes_sent"))
    assert sent[1] == pytest.approx(sent[0], rel=0.05)  # other scores fill other bins of the tally
    assert all(sent[0])


def test_the_guard_sees_the_workers_net_and_a_rollback_restores_it(sites):
    sync, collective = pair(sites, **{"train.optimizer": {"name": "sgd", "lr": 0.01, "momentum": 0.5}})
    for site in (sync, collective):
        site.settings["stages"] = [
            {"start": "20240101/3", "dense_lr": 1e300, "embedding_lr": 0},
            {"start": "20240101/4", "dense_lr": 0.01},
        ]
        site.train()
    assert len(collective.records[-1].skips) == 1
    assert_close(sync.state(), collective.state())


def test_synchronised_batch_norm_is_called_by_all_workers_or_by_none(site, without_prior):
    """torch's layer runs only on GPUs, so a stand-in waits for all three workers as it would."""
    everyone, sizes = threading.Barrier(3, timeout=60), []

    def forward(layer, values):
        everyone.wait()
        sizes.append(len(values))
        return torch.nn.modules.batchnorm._BatchNorm.forward(layer, values)

    def patch():
        faults.patcher.setattr(torch.nn.SyncBatchNorm, "forward", forward)
        faults.patcher.setattr("worker.loop.pick_device", lambda *_: torch.device("cpu"))

    (site.folder / "odd.py").write_text(ODD)
    site.settings |= {"train.strategy": "collective", "train.sync_batch_norm": True, "cluster.workers": 3}
    site.settings |= {"model.name": "odd.py:Model", "data.shuffle": False}
    site.write_pass(0, 150, 40, 100)
    site.write_pass(1, 64, 33, 64)
    site.write_days(1)
    site.train(patch)
    site.assert_each_row_trained_once()
    assert sorted(sizes) == [8] + [32] * 8
    assert site.state()["model/norm.num_batches_tracked"] == 7


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"train.strategy": "sync"}, "needs train.strategy collective, and it is sync"),
        ({"train.precision": "fp16"}, "use train.precision bf16"),
        ({}, "torch offers it only on GPUs"),
    ],
)
def test_synchronised_batch_norm_is_refused_where_it_cannot_work(site, settings, message):
    site.settings |= {"train.strategy": "collective", "train.sync_batch_norm": True, **settings}
    site.write_days(1, 40)
    assert message in site.command("check", site.write_config(), expect=2)


MOVING = """
import torch

class Model(torch.nn.Module):
    def __init__(self, schema, moves):
        super().__init__()
        self.gru, self.moves = torch.nn.GRU(schema.width, 1), moves

    def forward(self, batch):
        for parameter in self.parameters() if self.moves else ():
            parameter.data = parameter.data.clone()  # as `flatten_parameters` does on a GPU
        return self.gru(batch.embeddings[None])[0][0]
"""


@pytest.mark.parametrize("strategy", ["sync", "geo", "collective"])
def test_a_model_that_moves_its_weights_learns_as_one_that_does_not(sites, strategy):
    states = []
    for moves in (False, True):
        site = sites()
        (site.folder / "moving.py").write_text(MOVING)
        site.settings |= {"model.name": "moving.py:Model", "model.args": {"moves": moves}}
        site.settings |= {"train.strategy": strategy, "cluster.workers": 1}
        site.write_days(1, 200)
        site.train()
        states.append(site.state())
    assert_close(*states)
