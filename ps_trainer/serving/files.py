"""Scores data files, in the order of their rows."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from ps_trainer.data.files import list_named
from ps_trainer.data.reader import Reader
from ps_trainer.data.rows import Rows, too_many_bad
from ps_trainer.data.splits import cut
from ps_trainer.errors import UserError
from ps_trainer.metrics.tally import Tally
from ps_trainer.serving.model import ServedModel
from ps_trainer.serving.results import PART_ROWS, ResultFile
from ps_trainer.storage import redact

Paths = Sequence[str | os.PathLike[str]]


class BadRowError(UserError):
    """A row cannot be scored. Leaving it out silently would misalign the scores with the input."""


@dataclass
class SkippedRows:
    """The bad rows that got no score."""

    count: int = 0
    first: str = ""


def score_files(
    model: ServedModel,
    paths: Paths,
    *,
    labelled: bool = False,
    keep: bool = False,
    skipped: SkippedRows | None = None,
) -> Iterator[tuple[Rows, np.ndarray]]:
    """Yields batches of rows with their scores. A bad row raises, unless `skipped` is there to count it."""
    data = model.config.data
    data = data.model_copy(update={"shuffle": False, "keep": data.keep if keep else ()})
    regression = model.config.train.regression
    reader = Reader(
        data, batch_size=PART_ROWS, regression=regression, training=False, labels_optional=not labelled
    )
    files = [file for path in paths for file in list_named(os.fspath(path), data)]
    for split in cut(files, data):
        for batch in reader.batches(split):
            if bad := batch.left_out.get("bad"):
                cause = str(batch.bad_samples[0]) if batch.bad_samples else redact(split.path)
                if skipped is None:
                    raise BadRowError(cause)
                skipped.count, skipped.first = skipped.count + bad, skipped.first or cause
            if len(batch.rows):
                yield batch.rows, model.score(batch.rows)


def predict_files(model: ServedModel, paths: Paths, result: ResultFile, skipped: SkippedRows | None) -> int:
    """Writes the scores and the columns of `data.keep`, and returns the number of rows."""
    labels = model.config.data.label
    names = ["score", *(f"score_{label}" for label in labels[1:])]

    def to_arrow(scores: np.ndarray, keep: pa.Table | None) -> pa.Table:
        columns = dict(zip(names, np.ascontiguousarray(scores.T), strict=True))
        if keep is not None:
            columns |= {f"kept_{name}" if name in names else name: keep[name] for name in keep.column_names}
        return pa.table(columns)

    scored = score_files(model, paths, keep=True, skipped=skipped)
    no_keep = pa.table({name: pa.array([], pa.string()) for name in model.config.data.keep})
    empty = to_arrow(np.empty((0, len(labels)), np.float32), no_keep)
    return result.write((to_arrow(scores, rows.keep) for rows, scores in scored), empty)


def evaluate_files(model: ServedModel, paths: Paths) -> dict[str, Any]:
    """The model's metrics on labelled files. It tolerates as many bad rows as training does."""
    config, skipped = model.config, SkippedRows()
    tally = Tally(config.data.label, config.train.regression)
    for rows, scores in score_files(model, paths, labelled=True, skipped=skipped):
        tally.add(rows.labels, scores, rows.weights)
    total = tally.rows + skipped.count
    if too_many_bad(skipped.count, total, config.data.max_bad_rows) or skipped.count == total > 0:
        raise UserError(f"{skipped.count:,} of {total:,} rows cannot be read. The first: {skipped.first}")
    return tally.summary(config.monitor.threshold) | {"bad_rows": skipped.count}
