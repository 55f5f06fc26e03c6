"""Takes the steps of a rehearsal: the dense net trains on recent rows, and no table is read or written."""

import numpy as np
import torch

from ps_trainer import progress
from ps_trainer.config import Config
from ps_trainer.models.average import MovingAverage
from ps_trainer.models.contract import Schema
from ps_trainer.models.network import Network, StepOptions
from ps_trainer.models.optimizer import FlatOptimizer
from ps_trainer.models.row_inputs import RowPacker
from ps_trainer.wire.messages import DenseSlice, Rehearse

# A row's embeddings identify it, so that a net which meets the row again and again would memorise its label.
# Dropout shrinks an id's effect, which only the stats make up for, and those are about the first label alone.
_EMBEDDING_DROPOUT = 1 / 3


def rehearse(config: Config, network: Network, request: Rehearse) -> DenseSlice:
    """Returns the net after the steps. It overwrites the weights that `network` holds."""
    train, state, packer = config.train, network.state, RowPacker(Schema.of(config.spec))
    net = DenseSlice(*map(np.copy, request.net))
    optimizer = FlatOptimizer(train.optimizer, state.offsets, 0, len(net.weights))
    optimizer.state, optimizer.steps = net.state, net.steps
    average = MovingAverage(train.average_steps, state.offsets, 0, len(net.weights))
    options = StepOptions(tuple(request.trainable.tolist()), request.phase)
    network.share_batch_norm(False)
    state.load(net.weights, net.buffers)
    draws = np.random.default_rng([request.seed, 1])
    dropout = _EMBEDDING_DROPOUT if config.spec.stats and len(config.dataset.labels) == 1 else 0
    for number, places in enumerate(request.batches):
        with progress.working():
            inputs = packer.unpack(request.rows[places])
            if dropout:
                is_kept = draws.random(inputs.embeddings.shape, np.float32) >= dropout
                inputs.embeddings[:] *= is_kept * np.float32(1 / (1 - dropout))
            gradients = network.learn(*inputs, seed=request.seed + number, options=options, is_rehearsal=True)
        if gradients:
            mean = gradients.dense / len(places)
            if train.clip_norm:
                mean *= (train.clip_norm / torch.linalg.vector_norm(mean)).clamp(max=1)
            optimizer.step(net.weights, mean.numpy(force=True), gradients.used, request.lr)
            average.update(net.average, net.weights, gradients.used, max(request.steps, net.steps.max()))
            state.load_weights(net.weights)
    # A buffer may count or sum rows, and these have been counted. BatchNorm's must follow the weights.
    after = state.buffers()
    for start, stop, _ in state.running_stats(net.buffers, after)[::2]:
        net.buffers[start:stop] = after[start:stop]
    return net
