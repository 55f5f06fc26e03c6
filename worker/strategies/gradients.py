"""The strategies in which the worker pushes a chunk's gradient, and the servers run the optimizers."""

import numpy as np
import torch

from ps_trainer.table.lookup import Indexed
from ps_trainer.wire.messages import Report, Update, Weights
from worker.chunks import Chunk
from worker.strategies.base import Computation

_HALF_ASYNC_MERGED = 4
_MOST_MERGED = 6  # merging more gains no speed, and costs AUC
_BATCHES_PER_MERGE = 32


class SummedGradients(Computation):
    """`sync`"""

    def batches_per_push(self, done: int) -> int:
        return self.config.train.accumulate

    def compute(self, chunk: Chunk, indexed: Indexed, weights: Weights) -> tuple[Update | None, Report]:
        sums, stats, learned = self.lookup.new_sums(indexed), self.stats_by_key(weights), {}
        for part in chunk.parts:
            if gradients := self.learn(part, indexed, weights.sparse, stats, sums):
                learned[part] = gradients
        report = self.report(chunk, {part: each.scores for part, each in learned.items()})
        if not learned:
            return None, report

        first, *others = learned.values()
        dense, used = first.dense, first.used
        for each in others:
            dense += each.dense
            used |= each.used
        self.clip(dense, sums, report.rows)
        steps = -(-len(learned) // self.config.train.accumulate)
        update = Update(report.rows, steps, sums, self.rate_shares.of(chunk.rows))
        return self.with_dense(update, dense.div_(report.rows), used, weights), report

    def with_dense(
        self, update: Update, gradient: torch.Tensor, used: np.ndarray, weights: Weights
    ) -> Update:
        buffers = self.network.state.buffers()
        running = self.network.state.running_stats(weights.buffers, buffers)
        dense = gradient.numpy(force=True)
        return update._replace(dense=dense, used=used, buffers=buffers, running_stats=running)


class MergedGradients(SummedGradients):
    """`half_async`"""

    def batches_per_push(self, done: int) -> int:
        return self.config.train.merge_steps or _HALF_ASYNC_MERGED


class PipelinedGradients(SummedGradients):
    """`async`. A push stays within one split, so that a server can tell a repeated one by its position."""

    calls_in_flight = 2
    cross_splits = False

    def batches_per_push(self, done: int) -> int:
        """A call costs about as much as a small net's step, so a long pass merges more and more.

        Its first batches go one by one, since they have most to teach. A short pass has no others.
        """
        train = self.config.train
        if train.merge_steps or train.accumulate > 1:
            return (train.merge_steps or 1) * train.accumulate
        done += self.task.rows_done // train.batch_size
        return min(1 + done // _BATCHES_PER_MERGE, _MOST_MERGED)
