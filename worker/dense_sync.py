"""How a worker's copy of the dense net stays up to date. By default the servers step the net."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch

from ps_trainer.config.training import TrainSettings
from ps_trainer.models.network import Network
from ps_trainer.wire.messages import Task, Update, Weights
from ps_trainer.wire.routing import DenseSubset, cut_by, dense_slices


class DenseSync:
    """Pulls the dense weights from the servers, and pushes the gradient. `Replica` is the alternative."""

    _changing: DenseSubset  # set by `begin`
    _pulled: np.ndarray  # the servers' weights, as of the last pull

    def __init__(self, settings: TrainSettings, network: Network, worker: int) -> None:
        self._settings, self._network, self._net, self._worker = settings, network, network.state, worker

    def begin(self, task: Task, servers: int) -> list[slice]:
        """Is called before a task's first pull. Returns each server's part of an update's `dense`."""
        offsets, size = self._net.offsets, len(self._net.weights)
        self._changing = DenseSubset(offsets, task.changing, slice(0, size))
        return cut_by([DenseSubset(offsets, task.changing, own).size for own in dense_slices(size, servers)])

    def handlers(self) -> dict[type, Callable[[Any], Any]]:
        """The requests from the pass loop that the worker answers besides `Work`."""
        return {}

    def averaged(self) -> AbstractContextManager[None]:
        """Within it, the net has its averaged weights. The servers send those by themselves."""
        return nullcontext()

    def load(self, pulled: Weights) -> None:
        """Frozen weights are loaded again too, since the model may have changed them."""
        if len(pulled.dense) == len(self._net.weights):
            self._pulled = pulled.dense
        else:
            self._changing.unpack(pulled.dense, into=self._pulled)
        self._net.load(self._pulled, pulled.buffers)

    def pack(self, flat: np.ndarray) -> np.ndarray:
        """Leaves the frozen parameters out of an array that is laid out as the weights."""
        return flat if self._changing.size == len(flat) else self._changing.pack(flat)

    def before_chunk(self, batch_sizes: list[int]) -> None:
        """Is called before the worker trains on a chunk."""

    def add_gradient(
        self, update: Update, gradient: torch.Tensor, used: np.ndarray, pulled: Weights
    ) -> Update:
        """Takes the chunk's mean dense gradient, and returns the update to push."""
        buffers = self._net.buffers()
        running = self._net.running_stats(pulled.buffers, buffers)
        dense = self.pack(gradient.numpy(force=True))
        return update._replace(dense=dense, used=used, buffers=buffers, running_stats=running)

    def after_push(self, lr: float) -> None:
        """Is called once the chunk's update is on its way to the servers."""

    def after_last_push(self, lr: float) -> None:
        """Is called when the worker has no more data to train on, or has paused."""
