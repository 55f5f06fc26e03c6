"""One server's part of the model: what a pull reads and an update changes."""

from typing import NamedTuple

import numpy as np

from ps_trainer.config import Config
from ps_trainer.models.optimizer import FlatOptimizer, rate_factor
from ps_trainer.table.keys import Keys
from ps_trainer.table.shard import Tables
from ps_trainer.wire.bfloat16 import narrow, widen
from ps_trainer.wire.messages import Dense, Pull, Restore, Task, Update
from ps_trainer.wire.routing import dense_slices


class Found(NamedTuple):
    """Pulled keys of one group with their row numbers, which hold until the pass ends."""

    keys: Keys
    rows: np.ndarray


class Shard:
    def __init__(self, config: Config, index: int, start: Restore) -> None:
        self.tables = Tables(config, index, config.cluster.servers)
        self.steps = start.steps
        self._schedule = config.train.schedule
        self._takes_differences = config.train.strategy == "geo"
        self._weights, self._buffers = start.dense.weights.copy(), start.dense.buffers.copy()
        own = dense_slices(int(start.offsets[-1]), config.cluster.servers)[index]
        self._optimizer = FlatOptimizer(config.train.optimizer, start.offsets, own.start, own.stop)
        self._optimizer.state, self._optimizer.steps = start.dense.state.copy(), start.dense.steps.copy()

    def find(self, keys: list[Keys]) -> list[Found]:
        return [Found(each, self.tables[group].find(each)) for group, each in enumerate(keys)]

    def read(self, pull: Pull, found: list[Found]) -> tuple[list[np.ndarray], np.ndarray, np.ndarray]:
        sparse = [self.tables[group].gather(each.rows, pull.with_state) for group, each in enumerate(found)]
        if pull.with_state:
            sparse = [narrow(values) for values in sparse]
        return sparse, self._weights.copy(), self._buffers

    def apply(self, task: Task, found: list[Found], update: Update) -> None:
        factor = rate_factor(self._schedule, self.steps)
        rates, day = task.rates.tables * np.float32(factor), task.pass_.day_number
        for table, each, (values, shows, clicks) in zip(self.tables, found, update.sparse, strict=True):
            if self._takes_differences:
                table.add(each.keys, each.rows, widen(values), shows, clicks, rates, day)
            else:
                table.push(each.keys, each.rows, values, shows, clicks, rates, day)
        if self._takes_differences:
            self._weights += update.dense
        else:
            self._optimizer.step(self._weights, update.dense, update.used, task.rates.dense * factor)
        # The last writer wins: running statistics would overshoot if many stale changes were added up.
        self._buffers = update.buffers.copy()
        self.steps += update.steps

    def dense(self) -> Dense:
        return Dense(self._weights, self._buffers, self._optimizer.state, self._optimizer.steps)

    def is_finite(self) -> bool:
        # A buffer may hold infinities on purpose, as an attention mask does.
        dense = np.isfinite(self._weights).all() and np.isfinite(self._optimizer.state).all()
        return bool(dense and not np.isnan(self._buffers).any() and self.tables.finite())
