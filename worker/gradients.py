"""`async`, `sync` and `half_async`: the worker pushes the gradient of a chunk, and servers update."""

import numpy as np

from ps_trainer.table.lookup import Indexed
from ps_trainer.wire.messages import Report, SparseUpdate, Update, Weights
from worker.chunks import Chunk
from worker.computation import Computation


class MergedGradients(Computation):
    def compute(self, chunk: Chunk, indexed: Indexed, weights: Weights) -> tuple[Update | None, Report]:
        sums, learned = self.lookup.new_sums(indexed), {}
        for part in chunk.parts:
            if gradients := self.learn(part, indexed, weights.sparse):
                self.lookup.fold(indexed, gradients.embeddings, part.start, sums)
                learned[part] = gradients
        report = self.report(chunk, {part: each.scores for part, each in learned.items()})
        if not learned:
            return None, report

        first, *others = learned.values()
        dense, used = first.dense, first.used
        for each in others:
            dense += each.dense
            used |= each.used
        self.clip([dense, *(group.gradients for group in sums)], report.rows)
        dense /= np.float32(report.rows)
        sparse = [SparseUpdate(*group) for group in sums]
        steps = -(-len(learned) // self.config.train.accumulate)
        return Update(report.rows, steps, sparse, dense, used, self.network.state.buffers()), report


class PipelinedGradients(MergedGradients):
    """Computes while the servers work. A push stays within a split, so any worker would send the same."""

    calls_in_flight = 2
    cross_splits = False
