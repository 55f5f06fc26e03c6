"""Scores rows as serving would, and changes nothing."""

import numpy as np

from ps_trainer.table.lookup import Indexed
from ps_trainer.wire.messages import Probe, Report, Update, Weights
from worker.chunks import Chunk
from worker.strategies.base import Computation


class Scoring(Computation):
    calls_in_flight = 2
    cross_splits = False

    def batches_per_push(self, done: int) -> int:
        return (self.task.probe and self.task.batches_per_split) or 1  # a probe needs its rows together

    def compute(self, chunk: Chunk, indexed: Indexed, weights: Weights) -> tuple[Update | None, Report]:
        dense, (embeddings, lengths) = chunk.rows.dense, self.lookup.pool(indexed, weights.sparse)
        inputs = dense, embeddings, lengths, self.lookup.pool_stats(indexed, self.stats_by_key(weights))
        scores = self.network.score(*inputs)
        finite = np.isfinite(scores).all(axis=1)
        used = [part for part in chunk.parts if finite[part.start : part.stop].all()]
        if used:
            self.count_recall(self.network.retrieval(*inputs), chunk.rows)
        report = self.report(chunk, {part: scores[part.start : part.stop] for part in used})
        if self.task.probe and any((inputs != inputs[:1]).any() for inputs in (dense, embeddings)):
            ranges = {
                label: (float(own.min()), float(own.max())) if len(own) else None
                for label, own in zip(self.config.dataset.label_names, scores[finite].T, strict=True)
            }
            report = report._replace(probe=Probe(int(finite.sum()) or len(scores), ranges))
        return None, report
