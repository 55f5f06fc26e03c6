"""How a worker's copy of the dense net stays up to date. By default the servers step the net."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch

from ps_trainer.config.training import TrainSettings
from ps_trainer.models.network import Network
from ps_trainer.wire.messages import Update, Weights


class DenseSync:
    """Pulls the dense weights from the servers, and pushes the gradient. `Replica` is the alternative."""

    def __init__(self, settings: TrainSettings, network: Network, worker: int) -> None:
        self._settings, self._network, self._net, self._worker = settings, network, network.state, worker

    @property
    def weights_on_servers(self) -> int:
        return len(self._net.weights)

    def handlers(self) -> dict[type, Callable[[Any], Any]]:
        """The requests from the pass loop that the worker answers besides `Work`."""
        return {}

    def averaged(self) -> AbstractContextManager[None]:
        """Within it, the net has its averaged weights. The servers send those by themselves."""
        return nullcontext()

    def load(self, pulled: Weights) -> None:
        self._net.load(pulled.dense, pulled.buffers)

    def before_chunk(self, batch_sizes: list[int]) -> None:
        """Is called before the worker trains on a chunk."""

    def add_gradient(
        self, update: Update, gradient: torch.Tensor, used: np.ndarray, pulled: Weights
    ) -> Update:
        """Takes the chunk's mean dense gradient, and returns the update to push."""
        buffers = self._net.buffers()
        running = self._net.running_stats(pulled.buffers, buffers)
        dense = gradient.numpy(force=True)
        return update._replace(dense=dense, used=used, buffers=buffers, running_stats=running)

    def after_push(self, lr: float) -> None:
        """Is called once the chunk's update is on its way to the servers."""

    def after_last_push(self, lr: float) -> None:
        """Is called when the worker has no more data to train on, or has paused."""
