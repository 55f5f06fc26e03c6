"""Plans the splits of a pass whose groups are scattered, so that a ranking loss still sees them whole."""

import math
from collections.abc import Iterator, Sequence
from contextlib import closing
from typing import NamedTuple

import numpy as np

from ps_trainer import progress
from ps_trainer.data import grouping
from ps_trainer.data.files import DataFile
from ps_trainer.data.reader import Reader
from ps_trainer.data.rows import NO_VALUE, Rows
from ps_trainer.data.splits import Lot, Split, with_cap
from ps_trainer.errors import UserError
from ps_trainer.spec import Dataset
from ps_trainer.storage import redact

# Each lot parses all its files, so a few lots are cheap, and many take longer than training does.
_FEW_LOTS, _MOST_LOTS = 4, 32
_STRAYS = 0.01  # the share of the groups that may stay in pieces, where it takes many lots to gather them
_MOST_RUNS = 1 << 20  # that are kept in memory; beyond it, the groups are sampled
_BATCH_ROWS = 1 << 14


class Scatter(NamedTuple):
    rows: list[int]  # by file
    in_pieces: float  # the share of the groups whose rows are not all adjacent
    across_files: float  # the share of the groups that are in several files


def with_whole_groups(
    splits: list[Split], files: Sequence[DataFile], data: Dataset, max_batches: int | None = None
) -> list[Split]:
    """Returns the splits as they are if each group's rows are adjacent, and otherwise lots in their place."""
    files = [file for file in files if file.size]
    scatter = _measure(files, data)
    if not scatter.in_pieces:
        return splits
    row_bytes = _row_bytes(files[np.argmax(scatter.rows)], data)
    needs = [rows * row_bytes / grouping.LOT_BYTES for rows in scatter.rows]  # in lots, by file
    if sum(needs) <= _FEW_LOTS:
        counts = {tuple(files): max(math.ceil(sum(needs)), min(len(splits), _FEW_LOTS))}
    elif scatter.in_pieces <= _STRAYS:
        return splits
    elif scatter.across_files <= _STRAYS:
        counts = {(file,): max(math.ceil(need), 1) for file, need in zip(files, needs, strict=True)}
    else:
        counts = {tuple(files): math.ceil(sum(needs))}
    lots = []
    for own, count in counts.items():
        if count > _MOST_LOTS:
            place = redact(own[0].path) + (f" and {len(own) - 1:,} more files" if own[1:] else "")
            raise UserError(
                f"data.group: in {place}, the rows of {scatter.in_pieces:.0%} of the groups "
                "are scattered, and there are too many rows to gather them for the ranking loss. "
                f'Sort the rows by "{data.group}", or partition them by it into smaller files'
            )
        lots += [Split.whole(own[0])._replace(lot=Lot(own, number, count)) for number in range(count)]
    return lots if max_batches is None else with_cap(lots, max_batches)


def _measure(files: Sequence[DataFile], data: Dataset) -> Scatter:
    """Reads only the labels and the groups, and notes the group and the file of each run."""
    only_groups = data.replace(dense=(), sparse=(), keep=(), slices=())
    reader = Reader(only_groups, batch_size=_BATCH_ROWS, training=False)
    runs, kept, limit, shares, counts = [np.empty((0, 2), np.uint64)], 0, 2**64, (0.0, 0.0), [0] * len(files)
    for number, file in enumerate(files):
        last = np.array([NO_VALUE], np.uint64)
        for rows in _rows_of(reader, file):
            groups = grouping.groups_of(rows)
            starts = (groups != np.append(last, groups[:-1])) & (groups != NO_VALUE)
            hashes = grouping.spread(groups[starts])
            hashes, last = hashes[hashes < limit], groups[-1:]
            runs.append(np.column_stack([hashes, np.full_like(hashes, number)]))
            kept, counts[number] = kept + len(hashes), counts[number] + len(rows)
            if kept > _MOST_RUNS:
                joined, limit = np.concatenate(runs), limit // 2
                shares, runs = _shares(joined), [joined[joined[:, 0] < limit]]
                kept = len(runs[0])
    # A sample of a few huge groups may end up with none of them.
    return Scatter(counts, *(_shares(np.concatenate(runs)) if kept else shares))


def _shares(runs: np.ndarray) -> tuple[float, float]:
    _, firsts, inverse, counts = np.unique(
        runs[:, 0], return_index=True, return_inverse=True, return_counts=True
    )
    in_later_files = np.bincount(inverse, runs[:, 1] != runs[firsts[inverse], 1])
    return float(np.mean(counts > 1)), float(np.mean(in_later_files > 0))


def _row_bytes(file: DataFile, data: Dataset) -> float:
    with closing(Reader(data, batch_size=1, training=False).peek(Split.whole(file), 1 << 20)) as pieces:
        rows = next(filter(len, pieces), None)
    return rows.nbytes / len(rows) if rows else 0.0


def _rows_of(reader: Reader, file: DataFile) -> Iterator[Rows]:
    with closing(reader.batches(Split.whole(file))) as batches:
        for batch in batches:
            with progress.working():  # tells the watch for stalls that reading goes on
                pass
            if len(batch.rows):
                yield batch.rows
