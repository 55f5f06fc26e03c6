import numpy as np
import pytest
import torch

from ps_trainer.config.training import TrainSettings
from ps_trainer.models.dense import DenseState
from ps_trainer.wire.messages import DenseSlice, Update
from server.dense import DenseShard


def new_model(momentum):
    model = torch.nn.Sequential(torch.nn.BatchNorm1d(3, momentum=momentum), torch.nn.BatchNorm1d(3))
    model.register_buffer("mask", torch.tensor([0, -torch.inf]))
    model.register_buffer("last_seen", torch.zeros(8))
    return model, DenseState(model)


@pytest.mark.parametrize("momentum", [0.1, 0.9])
def test_pushes_from_one_stale_pull_leave_the_buffers_as_one_worker_would(momentum):
    (alone, expected), (model, state) = new_model(momentum), new_model(momentum)
    pulled, nothing = state.buffers(), np.empty(0)
    shard = DenseShard(
        TrainSettings(), DenseSlice(nothing, pulled, nothing, nothing, nothing), state.offsets, slice(0, 0)
    )
    torch.manual_seed(0)
    for worker in range(8):
        state.load_buffers(pulled)
        for batch in worker + 0.1 * torch.randn(3, 16, 3):
            for each in (alone, model):
                each(batch)
                each.last_seen[worker] = 1
        buffers = state.buffers()
        update = Update(48, 3, [], nothing, nothing, nothing, buffers, state.running_stats(pulled, buffers))
        shard.buffers = shard.merged(pulled, update)
    np.testing.assert_allclose(shard.buffers, expected.buffers(), rtol=1e-4, atol=1e-6)
