"""`geo`: the worker trains its own copy through a chunk, and pushes how far the weights moved."""

import numpy as np

from ps_trainer.bfloat16 import narrow, widen
from ps_trainer.config import Config
from ps_trainer.models.network import Network
from ps_trainer.models.optimizer import FlatOptimizer, rate_factor
from ps_trainer.table.index import ABSENT
from ps_trainer.table.keys import Sums
from ps_trainer.table.lookup import Indexed, Lookup
from ps_trainer.table.optimizers import Optimizer
from ps_trainer.wire.messages import Report, Task, Update, Weights
from worker.chunks import BatchSlice, Chunk
from worker.dense_sync import DenseSync
from worker.strategies.base import Computation


class LocalTraining(Computation):
    def __init__(
        self, config: Config, task: Task, lookup: Lookup, network: Network, dense: DenseSync
    ) -> None:
        super().__init__(config, task, lookup, network, dense)
        self._sparse_optimizers = [Optimizer(group.settings) for group in lookup.groups if group.settings.dim]
        offsets = network.state.offsets
        self._optimizer = FlatOptimizer(config.train.optimizer, offsets, 0, int(offsets[-1]))

    def batches_per_push(self, done: int) -> int:
        return self.config.train.push_num

    def compute(self, chunk: Chunk, indexed: Indexed, weights: Weights) -> tuple[Update | None, Report]:
        start = self.network.state.weights.numpy(force=True).copy()
        dense, values = start.copy(), [widen(group) for group in weights.sparse]
        sums, scores = self.lookup.new_sums(indexed), dict[BatchSlice, np.ndarray]()
        stats, shares = self.stats_by_key(weights), self.rate_shares.of(chunk.rows)
        table_rates = self.task.rates.tables * shares
        for part in chunk.parts:
            seen_before = [group.shows.copy() for group in sums]
            if gradients := self.learn(part, indexed, values, stats, sums, weights.shows):
                steps, rows = weights.steps + len(scores) * weights.workers, part.stop - part.start
                factor = rate_factor(self.config.train.schedule, steps)
                self.clip(gradients.dense, sums, rows)
                self._step_keys(indexed, values, sums, seen_before, table_rates * np.float32(factor))
                mean = gradients.dense.numpy(force=True) / np.float32(rows)
                self._optimizer.step(dense, mean, gradients.used, self.task.rates.dense * factor)
                self.network.state.load_weights(dense)
                scores[part] = gradients.scores
        report = self.report(chunk, scores)
        if not scores:
            return None, report

        share = np.float32(1 / weights.workers)
        sparse = [
            counts._replace(values=narrow((now - widen(before)) * share))
            for now, before, counts in zip(values, weights.sparse, sums, strict=True)
        ]
        moved, buffers = self.dense.pack((dense - start) * share), self.network.state.buffers()
        used, running = self.task.rates.trainable, self.network.state.running_stats(weights.buffers, buffers)
        return Update(report.rows, len(scores), sparse, shares, moved, used, buffers, running), report

    def _step_keys(
        self,
        indexed: Indexed,
        values: list[np.ndarray],
        sums: list[Sums],
        seen_before: list[np.ndarray],
        rates: np.ndarray,
    ) -> None:
        """Updates the keys whose shows have risen. Then it zeroes their gradients in `sums`."""
        for number, optimizer in enumerate(self._sparse_optimizers):
            touched = sums[number].shows != seen_before[number]
            places = np.where(touched, np.arange(len(touched), dtype=np.int32), ABSENT)
            optimizer.step(values[number], places, sums[number].values, rates[indexed.keys[number].tables])
            sums[number].values[touched] = 0
