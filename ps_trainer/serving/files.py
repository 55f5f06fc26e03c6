"""Scores data files, in the order of their rows."""

import logging
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from ps_trainer.data.features.columns import Columns, MissingColumnError
from ps_trainer.data.features.misspelt import lacking_columns
from ps_trainer.data.features.subsets import Rearrangement, without
from ps_trainer.data.files import list_named
from ps_trainer.data.formats.absent import refuse_absent
from ps_trainer.data.reader import Reader
from ps_trainer.data.rows import Rows, SplitBatch
from ps_trainer.data.splits import cut_final
from ps_trainer.errors import UserError
from ps_trainer.metrics.features import FIRST_BUCKET, UNKNOWN
from ps_trainer.serving.model import ServedModel
from ps_trainer.serving.results import PART_ROWS, ResultFile
from ps_trainer.serving.stand_ins import lacking_note
from ps_trainer.spec import Dataset, DataSpec
from ps_trainer.storage import redact

Paths = Sequence[str | os.PathLike[str]]
_TELLING_IDS = 10  # fewer may all be new by chance
log = logging.getLogger("ps_trainer")


class BadRowError(UserError):
    """A row cannot be scored. Leaving it out silently would misalign the scores with the input."""


@dataclass
class SkippedRows:
    """The bad rows that got no score."""

    count: int = 0
    first: str = ""
    classes: Counter[str] = field(default_factory=Counter)  # of the good rows too


class Unlabelled(NamedTuple):
    rows: Rows  # with all of the model's features
    lacking: frozenset[str]  # the added columns that their file does not have


def as_paths(given: Any) -> Paths:
    """The paths in what `predict` takes; none if it is rows."""
    paths = given if isinstance(given, list | tuple) else [given]
    return paths if all(isinstance(path, str | os.PathLike) for path in paths) else []


def read_rows(
    spec: DataSpec,
    given: Any,
    *,
    labelled: bool = False,
    keep: bool = False,
    skipped: SkippedRows | None = None,
) -> Iterator[Rows]:
    """Reads files or a table in batches. A bad row raises, unless `skipped` is there to count it."""
    data = Dataset.of(spec).replace(keep=spec.keep if keep else ())
    reader = Reader(data, batch_size=PART_ROWS, training=False, labels_optional=not labelled)
    sources: list[tuple[str, Iterator[SplitBatch]]]
    if paths := as_paths(given):
        files = [file for path in paths for file in list_named(os.fspath(path), data)]
        refuse_absent(files, reader.features_only[0], data)
        splits = cut_final(files, data)
        sources = [(redact(split.path), reader.batches(split)) for split in splits]
    else:
        sources = [("the input", reader.batches_of_table(given))]
    for place, batches in sources:
        for batch in batches:
            if skipped:
                skipped.classes.update(batch.classes)
            if bad := batch.left_out.get("bad"):
                cause = str(batch.bad_samples[0]) if batch.bad_samples else place
                if skipped is None:
                    raise BadRowError(cause)
                skipped.count, skipped.first = skipped.count + bad, skipped.first or cause
            if len(batch.rows):
                yield batch.rows


def read_unlabelled(
    model: ServedModel, own: DataSpec, paths: Paths, *, keep: bool = False, skipped: SkippedRows | None = None
) -> Iterator[Unlabelled]:
    """Reads the features of `own`, and leaves the model's others empty. A file may lack added columns."""
    if own.added:
        paths = [file.path for path in paths for file in list_named(os.fspath(path), Dataset.of(own))]
    for lacking, group in groupby(paths, lambda path: _lacking_in(own, os.fspath(path))):
        alike, present = list(group), without(own, lacking)
        if lacking:
            log.warning(lacking_note(redact(os.fspath(alike[0])), lacking))
        batches = read_rows(present, alike, keep=keep, skipped=skipped)
        if present != model.spec.data:
            batches = map(Rearrangement(model.spec.data, present), batches)
        yield from (Unlabelled(rows, lacking) for rows in warning_of_unknown(model, batches))


def rows_in(model: ServedModel, own: DataSpec, paths: Paths) -> Iterator[Rows]:
    """The good rows of `read_unlabelled`, for a first reading that only notes their keys."""
    return (rows for rows, _ in read_unlabelled(model, own, paths, skipped=SkippedRows()))


def _lacking_in(data: DataSpec, path: str) -> frozenset[str]:
    """Tries to read a file without each added column that it turns out not to have."""
    lacking, needed = frozenset[str](), data.feature_columns
    optional = needed.intersection(data.added) if needed.difference(data.added) else set()
    while optional - lacking:
        try:
            next(read_rows(without(data, lacking), [path], skipped=SkippedRows()), None)
            break
        except MissingColumnError as error:
            if error.column not in optional:
                break
            lacking_columns(set(error.present), Columns(data, labelled=False), redact(path))  # if misspelt
            lacking |= {error.column}
    return lacking


def warning_of_unknown(model: ServedModel, batches: Iterator[Rows]) -> Iterator[Rows]:
    """Passes the batches on, and names the features of which the model knows no value in the first.

    That is how a column looks that a spreadsheet has rewritten, such as dates in a local form.
    """
    if (first := next(batches, None)) is None:
        return
    for feature, counts in zip(model.spec.data.sparse, model.count_features(first), strict=False):
        if counts[UNKNOWN] == counts[FIRST_BUCKET:].sum() >= _TELLING_IDS:
            log.warning(
                f'feature "{feature.name}": the model knows none of its values in the first {len(first):,} '
                "rows. Unless they are all new, write them as they were in training"
            )
    yield first
    yield from batches


def predict_files(model: ServedModel, paths: Paths, result: ResultFile, skipped: SkippedRows | None) -> int:
    """Writes the scores and the columns of `data.keep`, and returns the number of rows."""
    labels = model.spec.data.label_names
    names = ["score", *(f"score_{label}" for label in labels[1:])]

    def to_arrow(scores: np.ndarray, keep: pa.Table | None) -> pa.Table:
        columns = dict(zip(names, np.ascontiguousarray(scores.T), strict=True))
        if keep is not None:
            columns |= {f"kept_{name}" if name in names else name: keep[name] for name in keep.column_names}
        return pa.table(columns)

    batches = read_unlabelled(model, model.spec.data, paths, keep=True, skipped=skipped)
    no_keep = pa.table({name: pa.array([], pa.string()) for name in model.spec.data.keep})
    empty = to_arrow(np.empty((0, len(labels)), model.score_type), no_keep)
    return result.write((to_arrow(model.score(*each), each.rows.keep) for each in batches), empty)
