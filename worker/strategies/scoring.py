"""Scores rows as serving would, and changes nothing."""

from functools import cached_property

import numpy as np

from ps_trainer import progress
from ps_trainer.data.rows import NO_VALUE
from ps_trainer.models.objectives.in_batch import InBatchSoftmax
from ps_trainer.models.row_inputs import RowInputs, RowPacker
from ps_trainer.models.scores import sigmoid
from ps_trainer.sigmoid import logits_of
from ps_trainer.table.keys import GOLDEN
from ps_trainer.table.lookup import Indexed
from ps_trainer.wire.messages import Probe, Report, Update, Weights
from worker import push_size
from worker.chunks import BatchSlice, Chunk
from worker.strategies.base import Computation


class Scoring(Computation):
    calls_in_flight = 2

    def batches_per_push(self, done: int) -> int:
        """A probe needs its rows together."""
        task = self.task
        return (task.probe and task.batches_per_split) or push_size.most_batches(self.config.cluster.servers)

    @property
    def most_ids(self) -> float:
        return push_size.id_limit(self.config)

    def compute(self, chunk: Chunk, indexed: Indexed, weights: Weights) -> tuple[Update | None, Report]:
        """The batches are scored one by one, so that no result depends on how they fall into chunks."""
        stats, scores, remembered = self.stats_by_key(weights), dict[BatchSlice, np.ndarray](), []
        for part in chunk.parts:
            inputs = self.inputs(indexed, weights.sparse, stats, part.start, part.stop)
            arrays = inputs.rows.dense, *inputs[1:]
            with progress.working():
                own = self.network.score(*arrays)
            if np.isfinite(own).all():
                scores[part] = own
                self.count_recall(self.network.retrieval(*arrays), inputs.rows)
                if self.task.remembered_share:
                    remembered.append(self._remembered(part, inputs))
        report = self.report(chunk, scores)
        if self.task.probe:
            report = report._replace(probe=self._probe(self.inputs(indexed, weights.sparse, stats)))
        return None, report._replace(inputs=np.concatenate(remembered) if remembered else None)

    def _probe(self, inputs: RowInputs) -> Probe | None:
        """None if all rows are alike."""
        if not any((each != each[:1]).any() for each in (inputs.rows.dense, inputs.embeddings)):
            return None
        scores = self.network.score(inputs.rows.dense, *inputs[1:])
        finite = scores[np.isfinite(scores).all(axis=1)]
        ranges = {
            label: (float(own.min()), float(own.max())) if len(own) else None
            for label, own in zip(self.config.dataset.label_names, self._probed(finite).T, strict=True)
        }
        return Probe(len(finite) or len(scores), ranges)

    def _remembered(self, part: BatchSlice, inputs: RowInputs) -> np.ndarray:
        """A share of the rows, drawn by lots that depend only on the seed and their place in the pass."""
        seed, breakdown = (self.config.seed, self.task.pass_.start), inputs.rows.breakdown
        lots = _draw(hash((*seed, part.split, part.number)), len(inputs.rows))
        if self.config.ranks_within_groups and breakdown and (groups := breakdown.groups) is not None:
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
