"""One server's slice of the dense net, with its optimizer."""

import numpy as np

from ps_trainer.config.training import DenseOptimizer
from ps_trainer.models.optimizer import FlatOptimizer
from ps_trainer.wire.messages import DenseSlice, Update


class DenseShard:
    def __init__(self, settings: DenseOptimizer, start: DenseSlice, offsets: np.ndarray, own: slice) -> None:
        """`offsets` are where the parameters start in the whole net, and `own` is this server's part."""
        self.weights, self.buffers = start.weights.copy(), start.buffers.copy()
        self._optimizer = FlatOptimizer(settings, offsets, own.start, own.stop)
        self._optimizer.state, self._optimizer.steps = start.state.copy(), start.steps.copy()

    def step(self, gradient: np.ndarray, used: np.ndarray, lr: float) -> None:
        self._optimizer.step(self.weights, gradient, used, lr)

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
        return DenseSlice(self.weights, self.buffers, self._optimizer.state, self._optimizer.steps)
