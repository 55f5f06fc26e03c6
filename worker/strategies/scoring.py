"""Scores rows as serving would, and changes nothing."""

import numpy as np

from ps_trainer.models.objectives.in_batch import InBatchSoftmax
from ps_trainer.models.scores import sigmoid
from ps_trainer.sigmoid import logits_of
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
                for label, own in zip(
                    self.config.dataset.label_names, self._probed(scores[finite]).T, strict=True
                )
            }
            report = report._replace(probe=Probe(int(finite.sum()) or len(scores), ranges))
        return None, report

    def _probed(self, scores: np.ndarray) -> np.ndarray:
        """What must vary in a sound model: the logits if only their order counts, and else the probabilities.

        Those of a model that has diverged all round to 0 or to 1, though its scores still differ.
        """
        dataset, logits = self.config.dataset, logits_of(scores)
        is_retrieval = isinstance(self.network.objective, InBatchSoftmax)
        only_orders = [is_retrieval or label.is_graded for label in dataset.labels]
        with np.errstate(over="ignore"):
            of_classes = np.where(only_orders, logits, sigmoid(logits.astype(np.float32)))
        return np.where(dataset.regressions, scores, of_classes)
