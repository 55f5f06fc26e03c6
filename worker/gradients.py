"""`async`, `sync` and `half_async`: the worker pushes the gradient of a chunk, and servers update."""

import numpy as np

from ps_trainer.config import Config
from ps_trainer.models.network import Network
from ps_trainer.table.lookup import Indexed, Lookup
from ps_trainer.wire.messages import Report, SparseUpdate, Update, Weights, Work
from worker.chunks import Chunk
from worker.computation import Computation


class MergedGradients(Computation):
    def __init__(self, config: Config, work: Work, lookup: Lookup, network: Network) -> None:
        super().__init__(config, work, lookup, network)
        train = config.train
        self.batches = train.merge_steps if train.strategy == "half_async" else train.accumulate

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
        return Update(report.rows, 1, sparse, dense, used, self.network.state.buffers()), report


class PipelinedGradients(MergedGradients):
    """Computes while the servers work. A push stays within a split, so any worker would send the same."""

    calls_in_flight = 2
    cross_splits = False
