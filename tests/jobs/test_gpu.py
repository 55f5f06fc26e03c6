"""Whole jobs of real processes on a GPU. One card is enough, and without one they are skipped."""

import os

import numpy as np
import pytest
import torch

from tests.jobs import faults
from tests.jobs.harness import STRATEGIES, assert_identical

pytestmark = pytest.mark.skipif(not torch.cuda.device_count(), reason="needs a CUDA GPU")


def prepare(site, strategy, **settings):
    site.real = True
    site.settings |= {"train.device": "cuda", "train.strategy": strategy, "cluster.servers": 2}
    site.settings |= {"cluster.workers": 1 if strategy == "collective" else 2} | settings
    site.write_days(1, 2400, 2400)
    return site


ASKING = """
import pyarrow.csv
import torch

assert torch.cuda.is_available()

def read(path):
    yield pyarrow.csv.read_csv(path)

class Model(torch.nn.Linear):
    def __init__(self, schema):
        super().__init__(schema.width, 1)

    def forward(self, batch):
        assert batch.embeddings.is_cuda or not self.training
        return super().forward(batch.embeddings)
"""


def test_a_users_file_may_ask_for_cuda_as_it_is_imported(site):
    (site.folder / "asking.py").write_text(ASKING)
    prepare(site, "async", **{"model.name": "asking.py:Model", "data.reader": "asking.py:read"}).train()
    site.assert_each_row_trained_once()


def show_one_gpu():
    os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]


@pytest.mark.parametrize("precision", ["auto", "bf16", "fp16"])
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_each_strategy_learns_in_each_precision(site, strategy, precision):
    prepare(site, strategy, **{"train.precision": precision}).train()
    site.assert_each_row_trained_once()
    assert site.passes("auc")[-1] > 0.8


@pytest.mark.parametrize("strategy", ["sync", "collective"])
def test_a_killed_worker_and_a_killed_job_change_no_bit(sites, strategy):
    calm, troubled = prepare(sites(), strategy), prepare(sites(), strategy)
    calm.train()
    worker = troubled.fault(faults.STEP, 100, action=faults.kill_process)
    troubled.train(worker, troubled.fault(faults.RECORD, 3), expect=-9)
    troubled.train()
    assert_identical(calm.state(), troubled.state())


def test_async_goes_on_without_a_killed_worker(site):
    prepare(site, "async").train(site.fault(faults.STEP, 20, action=faults.kill_process))
    site.assert_each_row_trained_once()


def note_nccl():
    def around(original, tensor, **options):
        if tensor.is_cuda and torch.distributed.get_backend() == "nccl":
            open("nccl", "w").close()
        return original(tensor, **options)

    faults.wrap("torch.distributed:all_reduce", around)


def test_collective_goes_through_nccl_and_learns_what_a_cpu_does(sites):
    on_gpu, on_cpu = (prepare(sites(), "collective", **{"train.device": each}) for each in ("auto", "cpu"))
    for site in (on_gpu, on_cpu):
        site.train(note_nccl)
    assert [(site.folder / "nccl").exists() for site in (on_gpu, on_cpu)] == [True, False]
    np.testing.assert_allclose(on_gpu.passes("logloss"), on_cpu.passes("logloss"), atol=0.003)


def test_two_workers_on_one_card_are_refused_under_collective(site):
    console = prepare(site, "collective", **{"cluster.workers": 2}).train(show_one_gpu, expect=2)
    assert f"GPU-{torch.cuda.get_device_properties(0).uuid}" in console


def only_the_first_worker_has_a_gpu():
    faults.wrap(
        "worker.loop:pick_device", lambda pick, train, n: torch.device("cpu") if n else pick(train, n)
    )


def test_workers_with_and_without_a_gpu_train_together(site):
    prepare(site, "collective", **{"cluster.workers": 2}).train(only_the_first_worker_has_a_gpu)
    site.assert_each_row_trained_once()
    assert site.passes("auc")[-1] > 0.8
