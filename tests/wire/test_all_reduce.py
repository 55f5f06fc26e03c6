"""How workers agree on NCCL or gloo. The store and gloo are real, and the GPUs and NCCL are stand-ins."""

import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch

from ps_trainer.errors import UserError
from ps_trainer.wire.all_reduce import WorkerGroup, open_rendezvous


class OnGpu:
    is_cpu = False

    def __init__(self, tensor):
        self.cpu, self.copy_ = tensor.clone, tensor.copy_


@pytest.fixture
def in_nccl(monkeypatch):
    ranks = []
    monkeypatch.setattr(torch.distributed, "init_process_group", lambda _, rank, **__: ranks.append(rank))
    return ranks


@pytest.fixture
def run_workers(monkeypatch, in_nccl):
    """Each worker sees the GPU with its UUID as number 0, or has none. Gives a future for each."""
    own, rendezvous = threading.local(), open_rendezvous("127.0.0.1")
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(uuid=own.uuid))

    def run(uuids, work=lambda group, rank: None):
        def worker(rank):
            own.uuid = uuids[rank]
            device = torch.device("cuda:0" if own.uuid else "cpu")
            return work(WorkerGroup("127.0.0.1", rendezvous.port, rank, len(uuids), device), rank)

        with ThreadPoolExecutor(len(uuids)) as threads:
            return [threads.submit(worker, rank) for rank in range(len(uuids))]

    return run


def test_workers_that_see_different_gpus_under_one_number_all_enter_nccl(run_workers, in_nccl):
    assert not any(each.exception() for each in run_workers(["a1", "b2", "c3"]))
    assert sorted(in_nccl) == [0, 1, 2]


@pytest.mark.parametrize("other", ["b2", None])
def test_all_workers_refuse_if_two_have_the_same_gpu(run_workers, in_nccl, other):
    for each in run_workers(["a1", other, "a1"]):
        with pytest.raises(UserError, match=r"needs a GPU of its own, but two on \S+ have GPU-a1; run fewer"):
            each.result()
    assert not in_nccl


def test_if_one_worker_has_no_gpu_all_add_up_through_gloo(run_workers, in_nccl, caplog):
    uuids = ["a1", None, "b2"]

    def add_up(group, rank):
        values = torch.tensor([10.0**rank])
        group.add_up(OnGpu(values) if uuids[rank] else values)
        return values.item()

    assert [each.result() for each in run_workers(uuids, add_up)] == [111] * 3
    assert not in_nccl and "uses gloo and not NCCL" in caplog.text
