"""What all strategies must do, and what sets each apart."""

from collections import defaultdict

import numpy as np
import pytest
import torch

from ps_trainer.config import load
from ps_trainer.models.build import build_model
from ps_trainer.models.contract import Batch, Schema
from ps_trainer.table.keys import Keys, Sums
from ps_trainer.table.shard import Tables
from ps_trainer.wire.messages import Task
from tests.jobs import faults
from tests.jobs.harness import FEATURES, STRATEGIES, assert_identical


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_uneven_data_is_trained_exactly_once(site, strategy):
    site.settings |= {"train.strategy": strategy, "cluster.servers": 2, "cluster.workers": 3}
    site.settings |= {"passes.save_predictions": True, "data.shuffle": False}
    site.real = strategy in ("async", "sync")
    site.write_pass(0, 32, 5 * 32, 20 * 32)  # workers with 1, 5 and 20 batches
    site.write_pass(1, 4000)  # one file for all
    site.write_pass(2)  # an empty partition
    site.write_pass(3, 33, 0)  # a short last batch, a header alone, and a file of no bytes
    (site.partition(3) / "part-9.csv").touch()
    site.settings["data.split_mb"] = 0.02
    site.train()
    site.assert_each_row_trained_once()
    uneven, shared, empty, _ = site.status()["passes"]
    if strategy in ("sync", "collective"):
        assert (uneven["workers"]["rows"]["min"], uneven["workers"]["rows"]["max"]) == (32, 640)
        assert uneven["staleness"] == {"mean": 0, "max": 0}
    assert shared["workers"]["rows"]["min"] > 0
    assert shared["workers"]["seconds"]["min"] > 0
    assert shared["bytes_sent"] > 4000
    assert shared["auc"] > 0.6
    assert (empty["rows"], empty["auc"], empty["logloss"]) == (0, None, None)


def test_the_strategy_may_change_at_each_restart(site):
    for days, strategy in enumerate(["geo", "sync", "collective", "async", "half_async"], 1):
        site.settings["train.strategy"] = strategy
        site.write_days(days, 100, 70)
        site.train()
    site.assert_each_row_trained_once()


def test_more_workers_than_rpc_threads_pass_the_barriers(site):
    site.settings |= {"train.strategy": "sync", "cluster.workers": 10, "data.shuffle": False}
    site.write_days(1, *[70] * 10)
    site.real = True
    site.train()
    site.assert_each_row_trained_once()
    assert site.passes("steps") == [3, 6, 9, 12]


def test_half_async_holds_a_fast_worker_back_and_async_does_not(sites):
    leads = {}
    for strategy in ("half_async", "async"):
        site = sites()
        site.settings |= {"train.strategy": strategy, "train.merge_steps": 1, "train.max_staleness": 3}
        site.settings |= {"cluster.servers": 2, "data.shuffle": False}
        site.write_pass(0, 40 * 32, 40 * 32)
        site.write_days(1)
        site.train(faults.slow_worker_0)
        site.assert_each_row_trained_once()
        leads[strategy] = site.passes("max_lead")[0]
    assert leads["half_async"] == 3
    assert leads["async"] > 10


def test_geo_sends_a_fifth_of_the_bytes_of_async_at_most(sites):
    sent = {}
    for strategy in ("async", "geo"):
        site = sites()
        site.settings |= {"train.strategy": strategy, "train.push_num": 100}
        site.settings |= {"model.args": {"hidden": [100, 100]}, "passes.checkpoint_every": 4}
        site.write_pass(0, 3200, 3200)
        site.write_days(1)
        site.train()
        sent[strategy] = site.passes("bytes_sent")[0]
    assert 0 < sent["geo"] < sent["async"] / 5


class PlainTable:
    """Row-wise AdaGrad in a dict. A new key's first values are the one thing taken from the product."""

    def __init__(self, config, number):
        self.weights, self.sums = {}, {}
        self.settings, self.number = config.tables[FEATURES[number]].optimizer, number
        self.source = Tables.of(config)[0]

    def first_values(self, id_):
        keys, one = Keys(np.array([id_], np.uint64), np.array([self.number], np.uint16)), np.ones(1, "f4")
        self.source.push(
            keys, self.source.find(keys), Sums(np.zeros((1, 9), "f4"), one, one), np.ones(3, "f4"), 0
        )
        return torch.from_numpy(self.source.gather(self.source.find(keys))[0])

    def pull(self, cells):
        cells = [[int(each) for each in str(cell).split("|") if each] for cell in cells]
        ids = {id_ for cell in cells for id_ in cell}
        self.pulled = {id_: self.weights.get(id_, torch.zeros(9)).clone().requires_grad_() for id_ in ids}
        return torch.stack([sum((self.pulled[id_] for id_ in cell), torch.zeros(9)) for cell in cells])

    def update(self, factor):
        for id_, pulled in self.pulled.items():
            weights = self.weights[id_] if id_ in self.weights else self.first_values(id_)
            self.sums[id_] = self.sums.get(id_, self.settings.initial_sum) + pulled.grad.square().mean()
            step = factor * self.settings.lr * pulled.grad / (self.sums[id_].sqrt() + self.settings.eps)
            self.weights[id_] = weights - step


class PlainStats:
    """The stats as docs/reference/tables.md defines them, from a list of all rows by pass."""

    def __init__(self, half_lives):
        self.half_lives, self.passes = half_lives, []

    def begin_pass(self):
        self.passes.append(defaultdict(list))

    def add(self, rows, scores):
        for at, (click, score) in enumerate(zip(rows["click"], scores, strict=True)):
            for key in [None, *(key for name in (*FEATURES, "pair") for key in self.keys(name, rows, at))]:
                self.passes[-1][key].append([1, click, click - score])

    def inputs(self, rows):
        def pooled(name, at):
            return np.mean([self.of_key(key) for key in self.keys(name, rows, at)] or [np.zeros(9)], axis=0)

        order = "user", "pair", "item", None, "tags", None
        columns = [[pooled(name, at) for at in range(len(rows["click"]))] for name in order]
        return torch.tensor(np.hstack(columns), dtype=torch.float32)

    def keys(self, name, rows, at):
        if name == "pair":
            return [(name, (rows["user"][at], rows["item"][at]))]
        return [(name, each) for each in str(rows[name][at]).split("|") if each] if name else []

    def sums(self, key):
        """Shows, clicks and residuals by half-life, over the passes before this one."""
        earlier = [np.sum(each.get(key, [[0, 0, 0]]), axis=0) for each in self.passes[:-1]]
        kept = [[0.5 ** (age / each) for age in range(len(earlier))][::-1] for each in self.half_lives]
        return (np.array(kept) @ np.reshape(earlier, (-1, 3))).T

    def of_key(self, key):
        (shows, clicks, residuals), (all_shows, all_clicks, _) = self.sums(key), self.sums(None)
        usual = (all_clicks + 4 * (all_clicks[-1] + 0.5) / (all_shows[-1] + 1)) / (all_shows + 4)
        if not (seen := [age for age, each in enumerate(self.passes[-2::-1]) if key in each]):
            return np.zeros(9)
        if key[0] == "pair":
            usual[:] = usual[-1]
        rate = (clicks + 4 * usual) / (shows + 4)
        odds = np.log(rate / (1 - rate)) - np.log(usual / (1 - usual))
        residual = residuals[0] / (shows[0] * usual[0] * (1 - usual[0]) + 1.5)
        return [*np.log1p(shows) / 10, *odds, residual, (1 + max(seen)) ** -0.3, np.log1p(min(seen)) / 4]


def train_plainly(config, passes, rows_per_step):
    model, schema = build_model(config.spec), Schema.of(config.spec)
    tables = [PlainTable(config, number) for number in range(3)]
    optimizer = torch.optim.Adam(model.parameters(), lr=0.002)
    averaged, steps = {name: each.detach().clone() for name, each in model.named_parameters()}, 0
    warmup, clip_norm = config.train.schedule.warmup_steps, config.train.clip_norm
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min(1, (step + 1) / (warmup or 1)))
    stats = PlainStats(config.spec.half_lives)
    for files in passes:
        stats.begin_pass()
        for start in range(0, max(len(file["row"]) for file in files), rows_per_step):
            rows = {key: [v for file in files for v in file[key][start:][:rows_per_step]] for key in files[0]}
            pooled = torch.cat(
                [table.pull(rows[name]) for table, name in zip(tables, FEATURES, strict=True)], 1
            )
            dense = torch.tensor(rows["price"])[:, None][:, : schema.dense_size]
            logits = model(Batch(schema, dense, pooled, None, stats.inputs(rows), "")).view(-1)
            stats.add(rows, logits.sigmoid().tolist())
            labels = torch.tensor(rows["click"], dtype=torch.float32)
            torch.nn.functional.binary_cross_entropy_with_logits(logits, labels, reduction="sum").backward()
            if clip_norm:
                leaves = [*model.parameters(), *(each for table in tables for each in table.pulled.values())]
                torch.nn.utils.clip_grad_norm_(leaves, clip_norm * len(labels))
            for parameter in (each for each in model.parameters() if each.grad is not None):
                parameter.grad /= len(labels)
            for table in tables:
                table.update(schedule.get_last_lr()[0] / 0.002)
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
            for name, each in model.named_parameters():
                averaged[name].lerp_(each.detach(), 1 / min(100, 1 + (steps + 1) / 4))
            steps += 1
    return model, averaged, tables


@pytest.mark.parametrize("strategy", ["sync", "collective"])
@pytest.mark.parametrize(
    ("sizes", "settings"),
    [
        ((150, 40, 100), {"cluster.servers": 2, "cluster.workers": 3}),
        ((150, 70), {"train.accumulate": 2, "train.schedule": {"warmup_steps": 5}, "data.dense": []}),
        ((150,), {"train.clip_norm": 0.15}),
    ],
    ids=["uneven workers", "accumulation and warm-up", "clipping"],
)
def test_rounds_equal_plain_pytorch_on_the_joined_batches(site, strategy, sizes, settings, without_prior):
    site.settings |= {"train.strategy": strategy, "data.shuffle": False, "train.score": "batch", **settings}
    site.settings["train.rehearse"] = False
    site.write_days(1, *sizes)
    site.train()
    config, state = load(site.write_config()), site.state()
    files = list(site.files.values())
    passes = [files[at : at + len(sizes)] for at in range(0, len(files), len(sizes))]
    model, averaged, tables = train_plainly(config, passes, 32 * config.train.accumulate)
    for name, tensor in model.named_parameters():
        np.testing.assert_allclose(state[f"trained/{name}"], tensor.detach(), atol=2e-5, err_msg=name)
        np.testing.assert_allclose(state[f"model/{name}"], averaged[name], atol=2e-5, err_msg=name)
    # Running statistics move with each batch, so they follow the joined batches only without accumulation.
    for name, tensor in model.named_buffers() if config.train.accumulate == 1 else ():
        np.testing.assert_allclose(state[f"model/{name}"], tensor, atol=1e-5, err_msg=name)
    for name, table in zip(FEATURES, tables, strict=True):
        expected = torch.stack([table.weights[id_] for id_ in sorted(table.weights)])
        np.testing.assert_allclose(state[f"{name}/weights"], expected, atol=1e-5, err_msg=name)


def test_sync_is_the_same_to_the_bit_when_interrupted_within_a_pass(sites):
    whole, interrupted = sites(), sites()
    for site in (whole, interrupted):
        site.settings |= {"train.strategy": "sync", "cluster.servers": 2, "cluster.workers": 3}
        site.settings |= {"data.shuffle": True, "data.negative_rate": 0.7, "embedding.admit_after": 2}
        site.settings["train.schedule"] = {"warmup_steps": 10, "cosine_steps": 30}
        site.write_days(1, 700, 100, 500, 300)
    whole.train()
    interrupted.train_until(faults.APPLY, 33)
    assert interrupted.records[-1].kind == "provisional"
    interrupted.settings["passes.checkpoint_steps"] = 7
    interrupted.train(interrupted.fault(faults.APPLY, 38), expect=-9)
    interrupted.train()
    assert_identical(whole.state(), interrupted.state())
    assert whole.passes("left_out") == interrupted.passes("left_out")
    assert whole.passes("auc") == pytest.approx(interrupted.passes("auc"), abs=1e-9)


def test_geo_on_one_worker_with_a_push_a_step_is_sync_but_for_rounding(sites):
    states = {}
    for strategy in ("sync", "geo"):
        site = sites()
        site.settings |= {"train.strategy": strategy, "train.push_num": 1, "cluster.workers": 1}
        site.settings["train.optimizer"] = {"name": "sgd", "lr": 0.01}  # whose state geo cannot lose
        site.write_days(1, 150)
        site.train()
        states[strategy] = site.state()
    for name in FEATURES:
        exact, rounded = (state[f"{name}/weights"] for state in states.values())
        assert np.linalg.norm(rounded - exact) < 0.02 * np.linalg.norm(exact), name


def test_geo_does_not_divide_by_a_worker_that_has_run_out_of_data(sites):
    moved = []
    for workers in (1, 2):
        site = sites()
        site.settings |= {"train.strategy": "geo", "cluster.workers": workers, "model.name": "lr"}
        site.settings |= {"train.push_num": 1, "data.shuffle": False}
        site.write_pass(0, 3200, 1)
        site.write_days(1)
        site.train()
        state = site.state()
        moved.append(np.linalg.norm(state["user/weights"]))
    assert moved[1] == pytest.approx(moved[0], rel=0.05)


NORMED = """
import torch

class Model(torch.nn.Module):
    def __init__(self, schema):
        super().__init__()
        self.norm, self.out = torch.nn.BatchNorm1d(1), torch.nn.Linear(1, 1)

    def forward(self, batch):
        return self.out(self.norm(batch.dense))
"""


@pytest.mark.parametrize("strategy", ["async", "geo"])
def test_batch_norm_counts_the_batches_of_all_workers(site, strategy):
    (site.folder / "normed.py").write_text(NORMED)
    site.settings |= {"model.name": "normed.py:Model", "train.strategy": strategy, "cluster.workers": 3}
    site.settings["data.shuffle"] = False
    site.write_pass(0, 320, 320, 320)
    site.write_days(1)
    site.train()
    state = site.state()
    [count] = [array for name, array in state.items() if name.endswith("num_batches_tracked")]
    assert count == 30


@pytest.mark.parametrize("strategy", ["async", "sync", "half_async", "geo"])
def test_frozen_dense_weights_travel_once_a_task_and_the_others_learn_as_if_all_did(sites, strategy):
    def send_all():
        faults.patcher.setattr(Task, "changing", property(lambda task: np.ones_like(task.rates.trainable)))

    states, sent = [], []
    for patches in ([send_all], []):
        site = sites()
        site.settings |= {"train.strategy": strategy, "cluster.servers": 3, "cluster.workers": 1}
        site.settings |= {"model.args": {"hidden": [16, 200, 200, 8]}, "train.freeze": ["deep.rest.5.*"]}
        site.write_pass(0, 40 * 32)
        site.write_days(1)
        site.train(*patches)
        states.append(site.state())
        sent.append(site.passes("bytes_sent")[0])
    assert_identical(*states)
    assert sent[1] < 0.4 * sent[0]


DRIFTING = """
import torch

class Model(torch.nn.Linear):
    def __init__(self, schema):
        super().__init__(schema.width, 1)
        self.calls = torch.nn.Parameter(torch.zeros(1), requires_grad=False)

    def forward(self, batch):
        if self.training:
            assert self.calls <= 1  # a first batch takes two calls
            self.calls.data += 1
        return super().forward(batch.embeddings)
"""


def test_each_pull_undoes_what_a_model_has_done_to_a_frozen_parameter(site):
    (site.folder / "drifting.py").write_text(DRIFTING)
    site.settings |= {"model.name": "drifting.py:Model", "train.strategy": "sync", "train.rehearse": False}
    site.write_days(1, 200)
    site.train()
    assert site.state()["model/calls"] == 0
