"""`collective`: each worker steps its own replica of the dense net, and an all-reduce keeps them equal."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch

from ps_trainer.models.average import MovingAverage
from ps_trainer.models.optimizer import FlatOptimizer, rate_factor
from ps_trainer.wire.all_reduce import WorkerGroup
from ps_trainer.wire.messages import DenseSlice, GetDense, IsFinite, Replicate, Task, Update, Weights
from worker.dense_sync import DenseSync


class _LocalGradient(NamedTuple):
    rows: int
    mean: torch.Tensor
    used: np.ndarray  # bool by parameter: whether it has a gradient


class Replica(DenseSync):
    """Needs a `Replicate` request before any work. A rehearsal and a rollback each send another one."""

    _group: WorkerGroup
    _local: _LocalGradient | None = None  # None if no row of the chunk was trained on

    def begin(self, task: Task, servers: int) -> list[slice]:
        return [slice(0)] * servers

    def handlers(self) -> dict[type, Callable[[Any], Any]]:
        return {
            Replicate: self._replicate,
            GetDense: lambda _: self._to_slice(),
            IsFinite: lambda _: self._to_slice().is_finite(),
        }

    @contextmanager
    def averaged(self) -> Iterator[None]:
        trained = self._net.weights.clone()
        self._net.weights.copy_(self._average)
        self._net.tie()
        try:
            yield
        finally:
            self._net.weights.copy_(trained)
            self._net.tie()

    def load(self, pulled: Weights) -> None:
        """The servers send no dense weights."""

    def before_chunk(self, batch_sizes: list[int]) -> None:
        self._local = None
        if self._settings.sync_batch_norm:
            # SyncBatchNorm waits for every worker in every batch, so it needs a full chunk on all of them.
            is_short = len(batch_sizes) < self._settings.accumulate or min(batch_sizes) < 2
            short_workers = torch.tensor([float(is_short)])
            self._group.add_up(short_workers)
            self._network.share_batch_norm(not short_workers.item())

    def add_gradient(
        self, update: Update, gradient: torch.Tensor, used: np.ndarray, pulled: Weights
    ) -> Update:
        self._local = _LocalGradient(update.rows, gradient, used)
        return update

    def after_push(self, lr: float) -> None:
        """The all-reduce runs while the servers apply the push."""
        self._all_reduce(lr, has_data=True)

    def after_last_push(self, lr: float) -> None:
        """A worker without data takes part in the remaining rounds, to keep its replica up to date."""
        while True:
            self.before_chunk([])
            if not self._all_reduce(lr, has_data=False):
                return

    def _replicate(self, start: Replicate) -> None:
        """Only the first worker is sent the net, and it broadcasts it to the others."""
        net, device = self._net, self._net.weights.device
        if not hasattr(self, "_group"):
            self._group = WorkerGroup(start.host, start.port, self._worker, start.workers, device)
        self._optimizer = optimizer = FlatOptimizer(
            self._settings.optimizer, net.offsets, 0, len(net.weights)
        )
        arrays = start.dense or (
            net.weights.numpy(force=True),
            net.buffers(),
            optimizer.state,
            optimizer.steps,
            net.weights.numpy(force=True),
        )
        weights, buffers, state, steps, average = tensors = [torch.tensor(array) for array in arrays]
        for tensor in tensors:
            self._group.copy_from_first(tensor)
        net.load(weights.numpy(), buffers.numpy())
        self._buffers, self._steps = buffers.numpy(), start.steps
        optimizer.state, optimizer.steps = state.numpy(), steps.numpy()
        self._state = state.to(device)  # on a CPU, the same memory as `optimizer.state`
        self._average = average.to(device)
        self._averaging = MovingAverage(self._settings.average_steps, net.offsets, 0, len(net.weights))

    def _all_reduce(self, lr: float, *, has_data: bool) -> bool:
        """Takes part in a round, and applies its mean gradient. Returns False if no worker had data left."""
        local, before, now = self._local, self._buffers, self._net.buffers()
        own_rows, used = (local.rows, local.used) if local else (0, np.zeros(len(self._net.parameters)))
        # Buffers are sent as changes, so that one that no worker has changed keeps its exact value.
        changes = np.subtract(now, before, out=np.zeros_like(now), where=now != before) * own_rows
        sums = np.concatenate([[has_data, own_rows], used, changes])
        self._group.add_up(torch.from_numpy(sums))
        (workers, rows), used, changes = np.split(sums, [2, 2 + len(used)])
        if rows:
            gradient = local.mean.mul_(own_rows / rows) if local else torch.zeros_like(self._net.weights)
            self._group.add_up(gradient)
            self._step(gradient, used > 0, lr * rate_factor(self._settings.schedule, self._steps))
            self._buffers, self._steps = before + changes / rows, self._steps + 1
            self._net.load_buffers(self._buffers)
        return bool(workers)

    def _step(self, gradient: torch.Tensor, used: np.ndarray, lr: float) -> None:
        weights = self._net.weights
        if weights.is_cpu:
            self._optimizer.step(weights.numpy(), gradient.numpy(), used, lr)
        else:
            self._optimizer.step_tensors(weights, gradient, self._state, used, lr)
        if lr:
            age = self._optimizer.steps.max(initial=self._steps)
            self._averaging.update(self._average, weights, used, age)
        self._net.tie()

    def _to_slice(self) -> DenseSlice:
        weights, state = self._net.weights.numpy(force=True), self._state.numpy(force=True)
        return DenseSlice(
            weights, self._buffers, state, self._optimizer.steps, self._average.numpy(force=True)
        )
