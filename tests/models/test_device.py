"""Which device a worker takes, with stand-ins for the GPUs."""

import pytest
import torch

from ps_trainer.config.training import TrainSettings
from ps_trainer.errors import UserError
from ps_trainer.models.device import pick_device


def test_a_gpu_that_is_not_there_is_an_error_unless_the_device_is_auto(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    assert pick_device(TrainSettings(device="auto"), 0).type == "cpu"
    with pytest.raises(UserError, match=r'train\.device is "cuda", but'):
        pick_device(TrainSettings(device="cuda"), 0)


def test_the_workers_of_a_host_take_its_gpus_in_turn(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    assert [pick_device(TrainSettings(device="auto"), worker).index for worker in range(3)] == [0, 1, 0]
    assert pick_device(TrainSettings(), 0).type == "cpu"


def test_a_hosts_second_worker_takes_the_one_gpu_that_its_launcher_shows_it(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    assert pick_device(TrainSettings(device="cuda", strategy="collective"), 1) == torch.device("cuda", 0)
