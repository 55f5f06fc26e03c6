"""One server's slice of the dense net, with its optimizer."""

import numpy as np

from ps_trainer.config.training import TrainSettings
from ps_trainer.models.average import MovingAverage
from ps_trainer.models.optimizer import FlatOptimizer
from ps_trainer.wire.messages import DenseSlice, Update
from ps_trainer.wire.routing import DenseSubset


class DenseShard:
    def __init__(self, settings: TrainSettings, start: DenseSlice, offsets: np.ndarray, own: slice) -> None:
        """`offsets` are where the parameters start in the whole net, and `own` is this server's part."""
        self._optimizer = FlatOptimizer(settings.optimizer, offsets, own.start, own.stop)
        self._averaging = MovingAverage(settings.average_steps, offsets, own.start, own.stop)
        self._offsets, self._own = offsets, own
        self.replace(start)

    def subset(self, chosen: np.ndarray) -> DenseSubset:
        """It is empty if the workers hold the net, since a server then knows of no parameters."""
        return DenseSubset(self._offsets, chosen[: len(self._offsets) - 1], self._own)

    def replace(self, dense: DenseSlice) -> None:
        optimizer = self._optimizer
        self.weights, self.buffers, optimizer.state, optimizer.steps, self.average = map(np.copy, dense)

    def step(self, gradient: np.ndarray, used: np.ndarray, lr: float) -> None:
        self._optimizer.step(self.weights, gradient, used, lr)

    def update_average(self, update: Update, job_steps: int) -> None:
        # The optimizer's count includes rehearsals, and the job's includes the local steps of `geo`.
        age = self._optimizer.steps.max(initial=job_steps)
        self._averaging.update(self.average, self.weights, update.used, age, update.steps)

    def merged(self, pulled: np.ndarray, update: Update) -> np.ndarray:
        """Merges a push's buffers, which started from `pulled`, with the changes of the pushes since then.

        Running statistics become what they would be had the worker started from their present values. In
        other buffers, the values that the worker has changed replace the present ones.
        """
        if not len(pulled):
            return pulled
        merged = np.where(update.buffers == pulled, self.buffers, update.buffers)
        for start, stop, kept in update.running_stats:
            own = slice(start, stop)
            merged[own] = update.buffers[own] + kept * (self.buffers[own] - pulled[own])
        return merged

    def to_slice(self) -> DenseSlice:
        return DenseSlice(
            self.weights, self.buffers, self._optimizer.state, self._optimizer.steps, self.average
        )
