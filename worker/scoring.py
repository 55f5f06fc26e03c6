"""Scores rows as serving would, and changes nothing."""

import numpy as np

from ps_trainer.table.lookup import Indexed
from ps_trainer.wire.messages import Report, Update, Weights
from worker.chunks import Chunk
from worker.computation import Computation


class Scoring(Computation):
    calls_in_flight = 2
    cross_splits = False

    def compute(self, chunk: Chunk, indexed: Indexed, weights: Weights) -> tuple[Update | None, Report]:
        dense, (embeddings, lengths) = chunk.rows.dense, self.lookup.pool(indexed, weights.sparse)
        scores = {part: self.network.score(dense, embeddings, lengths) for part in chunk.parts}
        finite = {part: each for part, each in scores.items() if np.isfinite(each).all()}
        varied = any((inputs != inputs[:1]).any() for inputs in (dense, embeddings))
        return None, self.report(chunk, finite)._replace(varied=varied)
