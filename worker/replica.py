"""`collective`: a worker's own copy of the dense net and its optimizer, which all workers keep equal."""

from typing import NamedTuple

import numpy as np
import torch

from ps_trainer.config.training import TrainSettings
from ps_trainer.models.dense import DenseState
from ps_trainer.models.optimizer import FlatOptimizer, rate_factor
from ps_trainer.wire.all_reduce import WorkerGroup
from ps_trainer.wire.messages import DenseSlice, Replicate


class Share(NamedTuple):
    """What one worker adds to a round."""

    rows: int
    gradient: torch.Tensor  # the mean over these rows
    used: np.ndarray  # bool by parameter: whether it has a gradient


class Replica:
    def __init__(
        self, settings: TrainSettings, net: DenseState, group: WorkerGroup, start: Replicate
    ) -> None:
        """Only the first worker is sent the net. The others get it from that one."""
        self.group, self._net, self._settings, self._steps = group, net, settings, start.steps
        self._optimizer = optimizer = FlatOptimizer(settings.optimizer, net.offsets, 0, len(net.weights))
        arrays = start.dense or DenseSlice(
            net.weights.numpy(force=True), net.buffers(), optimizer.state, optimizer.steps
        )
        weights, buffers, state, steps = tensors = [torch.tensor(array) for array in arrays]
        for tensor in tensors:
            group.copy_from_first(tensor)
        net.load(weights.numpy(), buffers.numpy())
        self._buffers, optimizer.state, optimizer.steps = buffers.numpy(), state.numpy(), steps.numpy()
        self._state = state.to(net.weights.device)  # on a CPU, the same memory as `optimizer.state`

    def step(self, share: Share | None, lr: float, *, has_data: bool) -> bool:
        """Takes part in a round, and applies its mean gradient. Returns False if no worker had data left."""
        own_rows, before, now = share.rows if share else 0, self._buffers, self._net.buffers()
        # Buffers travel as changes, so that one that no worker has changed keeps its exact value.
        changes = np.subtract(now, before, out=np.zeros_like(now), where=now != before) * own_rows
        used = share.used if share else np.zeros(len(self._optimizer.steps))
        sums = np.concatenate([[has_data, own_rows], used, changes])
        self.group.add_up(torch.from_numpy(sums))
        (workers, rows), used, changes = np.split(sums, [2, 2 + len(used)])
        if rows:
            gradient = share.gradient.mul_(own_rows / rows) if share else torch.zeros_like(self._net.weights)
            self.group.add_up(gradient)
            self._update(gradient, used > 0, lr * rate_factor(self._settings.schedule, self._steps))
            self._buffers, self._steps = before + changes / rows, self._steps + 1
            self._net.load_buffers(self._buffers)
        return bool(workers)

    def to_slice(self) -> DenseSlice:
        weights, state = self._net.weights.numpy(force=True), self._state.numpy(force=True)
        return DenseSlice(weights, self._buffers, state, self._optimizer.steps)

    def _update(self, gradient: torch.Tensor, used: np.ndarray, lr: float) -> None:
        weights = self._net.weights
        if weights.is_cpu:
            self._optimizer.step(weights.numpy(), gradient.numpy(), used, lr)
        else:
            self._optimizer.step_tensors(weights, gradient, self._state, used, lr)
        self._net.tie()
