"""Scores rows as serving would, and changes nothing."""

from functools import cached_property

import numpy as np

from ps_trainer.data.rows import NO_VALUE
from ps_trainer.models.objectives.in_batch import InBatchSoftmax
from ps_trainer.models.row_inputs import RowInputs, RowPacker
from ps_trainer.models.scores import sigmoid
from ps_trainer.sigmoid import logits_of
from ps_trainer.table.keys import GOLDEN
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
        stats = self.lookup.pool_stats(indexed, self.stats_by_key(weights))
        inputs = dense, embeddings, lengths, stats
        scores = self.network.score(*inputs)
        finite = np.isfinite(scores).all(axis=1)
        used = [part for part in chunk.parts if finite[part.start : part.stop].all()]
        if used:
            self.count_recall(self.network.retrieval(*inputs), chunk.rows)
        report = self.report(chunk, {part: scores[part.start : part.stop] for part in used})
        if self.task.remembered_share and used == chunk.parts and used:
            report = report._replace(inputs=self._remembered(chunk, RowInputs(chunk.rows, *inputs[1:])))
        if self.task.probe and any((inputs != inputs[:1]).any() for inputs in (dense, embeddings)):
            ranges = {
                label: (float(own.min()), float(own.max())) if len(own) else None
                for label, own in zip(
                    self.config.dataset.label_names, self._probed(scores[finite]).T, strict=True
                )
            }
            report = report._replace(probe=Probe(int(finite.sum()) or len(scores), ranges))
        return None, report

    def _remembered(self, chunk: Chunk, inputs: RowInputs) -> np.ndarray:
        """A share of the rows, drawn by lots that depend only on the seed and their place in the pass."""
        (split, number, *_), rows, seed = (
            chunk.parts[0],
            chunk.rows,
            (self.config.seed, self.task.pass_.start),
        )
        lots = _draw(hash((*seed, split, number)), len(rows))
        if (
            self.config.ranks_within_groups
            and rows.breakdown
            and (groups := rows.breakdown.groups) is not None
        ):
            of_groups = (groups ^ _draw(hash(seed), 1)) * GOLDEN
            lots = np.where(groups == NO_VALUE, lots, (of_groups ^ of_groups >> 32) * GOLDEN)
        return self._packer.pack(inputs, lots, np.flatnonzero(lots <= self.task.remembered_share * 2.0**64))

    @cached_property
    def _packer(self) -> RowPacker:
        return RowPacker(self.network.objective.schema)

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


def _draw(seed: int, count: int) -> np.ndarray:
    return np.random.PCG64(seed % 2**63).random_raw(count)
