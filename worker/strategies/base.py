"""The interface of a worker's computation, and the steps that all of them share."""

import math
from abc import ABC, abstractmethod

import numpy as np
import torch

from ps_trainer import progress
from ps_trainer.config import Config
from ps_trainer.data.rows import Rows
from ps_trainer.metrics.recall import count_hits
from ps_trainer.metrics.tally import Tally
from ps_trainer.models.network import Gradients, Network, StepOptions
from ps_trainer.models.objectives.base import Retrieval
from ps_trainer.models.row_inputs import RowInputs
from ps_trainer.table.keys import Sums
from ps_trainer.table.lookup import Indexed, Lookup
from ps_trainer.table.stats import InputReader, label_sums
from ps_trainer.wire.messages import Report, Scored, Task, Update, Weights
from worker.chunks import BatchSlice, Chunk
from worker.dense_sync import DenseSync
from worker.rate_shares import RateShares


class Computation(ABC):
    """An instance lasts for one `Work` request, so it carries no state from one pass to the next."""

    calls_in_flight = 1  # with two, the worker computes while the servers handle its last call

    def __init__(
        self, config: Config, task: Task, lookup: Lookup, network: Network, dense: DenseSync
    ) -> None:
        self.config, self.task, self.lookup, self.network = config, task, lookup, network
        self.dense = dense
        self.options = StepOptions(tuple(task.rates.trainable.tolist()), task.phase)
        self._hits: list[np.ndarray] = []  # a retrieval model's recall counts since the last report
        self.rate_shares = RateShares(config)
        self._inputs = InputReader(config.spec, task.baseline)
        self._tally = Tally(config.dataset.label_names, config.dataset.regressions)

    @abstractmethod
    def batches_per_push(self, done: int) -> int:
        """How many batches make the next chunk, after this worker has read `done` batches of the task."""

    @property
    def most_ids(self) -> float:
        """A chunk ends early once it has so many ids."""
        return math.inf

    @abstractmethod
    def compute(self, chunk: Chunk, indexed: Indexed, weights: Weights) -> tuple[Update | None, Report]:
        """The update for a chunk, and the report on its rows. The dense weights are loaded already."""

    def after_push(self) -> None:  # noqa: B027
        """Is called when a chunk's result is on its way to the servers."""

    def after_last_push(self) -> None:  # noqa: B027
        """Is called when this worker has no more data, or has paused."""

    def stats_by_key(self, weights: Weights) -> list[np.ndarray]:
        return self._inputs.read(weights.counts)

    def inputs(
        self,
        indexed: Indexed,
        values: list[np.ndarray],
        stats: list[np.ndarray],
        start: int = 0,
        stop: int | None = None,
    ) -> RowInputs:
        """What the model is given for the rows [start, stop) of a chunk."""
        rows = indexed.rows if stop is None else indexed.rows.slice(start, stop)
        pooled = self.lookup.pool(indexed, values, start, stop)
        return RowInputs(rows, *pooled, self.lookup.pool_stats(indexed, stats, start, stop))

    def learn(
        self,
        part: BatchSlice,
        indexed: Indexed,
        values: list[np.ndarray],
        stats: list[np.ndarray],
        sums: list[Sums],
        shows: list[np.ndarray],
    ) -> Gradients | None:
        """Adds one batch to `sums` and returns its gradients, unless they or its loss are not finite."""
        inputs = self.inputs(indexed, values, stats, part.start, part.stop)
        seed = hash((self.config.seed, self.task.pass_.start, part.split, part.number)) % 2**63
        item, item_shows = self.network.objective.item_feature, None
        if item is not None:
            item_shows = self.lookup.of_first_ids(indexed, shows, item)[part.start : part.stop]
        with progress.working():
            gradients = self.network.learn(*inputs, seed=seed, options=self.options, item_shows=item_shows)
        if gradients:
            self.count_recall(gradients.retrieval, inputs.rows)
            if self.task.weight != 1:
                gradients.dense.mul_(self.task.weight)
                gradients.embeddings[:] *= self.task.weight
            self.lookup.fold(indexed, gradients.embeddings, part.start, sums)
            if item is not None:
                self.lookup.fold_items(indexed, item, part.start, part.stop, sums)
            if self.task.counts:
                self.lookup.fold_stats(indexed, gradients.scores, part.start, sums)
        return gradients

    def count_recall(self, retrieval: Retrieval | None, rows: Rows) -> None:
        if retrieval and self.task.scores:
            self._hits.append(count_hits(retrieval.vectors, rows, retrieval.item_feature))

    def clip(self, dense: torch.Tensor, sums: list[Sums], rows: int) -> None:
        """Scales sums over `rows` in place, so that their mean has at most the norm `train.clip_norm`."""
        if limit := self.config.train.clip_norm:
            gradients = [dense, *(torch.from_numpy(group.values) for group in sums)]
            norm = (
                math.hypot(*(torch.linalg.vector_norm(each, dtype=torch.float64) for each in gradients))
                / rows
            )
            if norm > limit:
                for each in gradients:
                    each *= limit / norm

    def report(self, chunk: Chunk, scores: dict[BatchSlice, np.ndarray]) -> Report:
        """`scores` holds the batches that were used. The others count as left out."""
        used = sum(part.stop - part.start for part in scores)
        rows, left_out = chunk.rows, chunk.left_out
        if used < len(rows):
            left_out = {**left_out, "non_finite": len(rows) - used}
            rows = Rows.concat([rows.slice(part.start, part.stop) for part in scores] or [rows.slice(0, 0)])
        counts, scored = None, None
        sums = label_sums(rows.labels, rows.weights) if self.task.learn and self.task.counts else None
        if scores and self.task.scores:
            joined = np.concatenate(list(scores.values()))
            self._tally.add(rows.labels, joined, rows.weights)
            counts = self._tally.take()
            if self.task.predictions or rows.breakdown:
                keep = _kept_columns(rows) if self.task.predictions else None
                breakdown = rows.breakdown and rows.breakdown.with_own_names()
                scored = Scored(rows.labels, joined, rows.weights, keep, breakdown)
        hits, self._hits = np.sum(self._hits, axis=0) if self._hits else None, []
        report = Report(used, left_out, chunk.bad_samples, counts, scored, label_sums=sums, hits=hits)
        return report._replace(classes=chunk.classes or None)


def _kept_columns(rows: Rows) -> bytes | None:
    if rows.keep is None:
        return None
    import pyarrow as pa

    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, rows.keep.schema) as writer:
        writer.write_table(rows.keep)
    return bytes(sink.getvalue())
