"""The strategies in which a worker computes a chunk's gradient, and does not train on its own."""

import numpy as np

from ps_trainer.table.lookup import Indexed
from ps_trainer.wire.messages import Report, Update, Weights
from worker.chunks import BatchSlice, Chunk
from worker.strategies.base import Computation

_HALF_ASYNC_MERGED = 4
_MOST_MERGED = 6  # merging more gains no speed, and costs AUC
_BATCHES_PER_MERGE = 32
_MOST_JOINED, _MOST_JOINED_ROWS = 3, 2048  # more rows would not fit the processor's cache


class SummedGradients(Computation):
    """`sync` and `collective`"""

    def batches_per_push(self, done: int) -> int:
        return self.config.train.accumulate

    def compute(self, chunk: Chunk, indexed: Indexed, weights: Weights) -> tuple[Update | None, Report]:
        self.dense.before_chunk([part.stop - part.start for part in chunk.parts])
        sums, stats = self.lookup.new_sums(indexed), self.stats_by_key(weights)
        scores: dict[BatchSlice, np.ndarray] = {}
        spans = self._spans(chunk.parts)
        while spans:
            parts = spans.pop(0)
            whole = parts[0]._replace(stop=parts[-1].stop)
            if gradients := self.learn(whole, indexed, weights.sparse, stats, sums, weights.shows):
                if not scores:
                    dense, used = gradients.dense.clone(), gradients.used
                else:
                    dense, used = dense.add_(gradients.dense), used | gradients.used
                for part in parts:
                    scores[part] = gradients.scores[part.start - whole.start : part.stop - whole.start]
            elif len(parts) > 1:  # only the batch that is at fault is left out
                spans[:0] = [[part] for part in parts]
        report = self.report(chunk, scores)
        if not scores:
            return None, report

        self.clip(dense, sums, report.rows)
        steps = -(-len(scores) // self.config.train.accumulate)
        update = Update(report.rows, steps, sums, self.rate_shares.of(chunk.rows))
        return self.dense.add_gradient(update, dense.div_(report.rows), used, weights), report

    def after_push(self) -> None:
        self.dense.after_push(self.task.rates.dense)

    def after_last_push(self) -> None:
        self.dense.after_last_push(self.task.rates.dense)

    def _spans(self, parts: list[BatchSlice]) -> list[list[BatchSlice]]:
        """Groups the batches that go through the model in one call, which is faster for small batches."""
        train, spans = self.config.train, []
        most = 1 if train.accumulate > 1 else min(_MOST_JOINED, _MOST_JOINED_ROWS // train.batch_size)
        while parts:
            count = min(most, len(parts))
            while count > 1 and parts[count - 1].stop - parts[0].start < count * train.batch_size:
                count -= 1
            if count < 2 or not self.network.may_join(count, self.options):
                count = 1
            spans.append(parts[:count])
            parts = parts[count:]
        return spans


class MergedGradients(SummedGradients):
    """`half_async`"""

    def batches_per_push(self, done: int) -> int:
        return self.config.train.merge_steps or _HALF_ASYNC_MERGED


class PipelinedGradients(SummedGradients):
    """`async`. A push stays within one split, so that a server can tell a repeated one by its position."""

    calls_in_flight = 2
    cross_splits = False

    def batches_per_push(self, done: int) -> int:
        """A call costs about as much as a small net's step, so a push holds more batches as a pass goes on.

        The first batches are pushed one by one, since the model learns most from them.
        """
        train = self.config.train
        if train.merge_steps or train.accumulate > 1:
            return (train.merge_steps or 1) * train.accumulate
        done += self.task.rows_done // train.batch_size
        return min(1 + done // _BATCHES_PER_MERGE, _MOST_MERGED)
