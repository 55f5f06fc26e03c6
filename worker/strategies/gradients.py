"""The strategies in which a worker computes a chunk's gradient, and does not train on its own."""

import math

import numpy as np

from ps_trainer.table.lookup import Indexed
from ps_trainer.wire.messages import Report, Update, Weights
from worker import push_size
from worker.chunks import BatchSlice, Chunk
from worker.strategies.base import Computation

_HALF_ASYNC_MERGED = 4
_JOINED = (4, 2)  # the batches that may go through the model at once. Each size takes a recording of its own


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
        spans = []
        while parts:
            count = next((count for count in _JOINED if self._may_join(parts[:count], count)), 1)
            spans.append(parts[:count])
            parts = parts[count:]
        return spans

    def _may_join(self, parts: list[BatchSlice], count: int) -> bool:
        train = self.config.train
        are_full = len(parts) == count and all(each.stop - each.start == train.batch_size for each in parts)
        return are_full and train.accumulate == 1 and self.network.may_join(count, self.options)


class MergedGradients(SummedGradients):
    """`half_async`"""

    def batches_per_push(self, done: int) -> int:
        return self.config.train.merge_steps or _HALF_ASYNC_MERGED


class PipelinedGradients(SummedGradients):
    """`async`"""

    calls_in_flight = 2

    def batches_per_push(self, done: int) -> int:
        train = self.config.train
        if self._is_fixed:
            return (train.merge_steps or 1) * train.accumulate
        done += self.task.rows_done // train.batch_size
        return push_size.batches_after(done, self.config.cluster.servers)

    @property
    def most_ids(self) -> float:
        return math.inf if self._is_fixed else push_size.id_limit(self.config)

    @property
    def _is_fixed(self) -> bool:
        return bool(self.config.train.merge_steps or self.config.train.accumulate > 1)
