"""Turns a worker's splits into chunks: the batches that one pull and one push are for."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from itertools import chain, islice
from typing import NamedTuple

from ps_trainer.data.reader import Reader
from ps_trainer.data.rows import BadRow, Rows, SplitBatch
from ps_trainer.wire.messages import DONE, Assignment, BatchRange

# The most chunks that a paused worker has read but not trained on: two in flight, and the next one.
_CHUNKS_READ_AHEAD = 3


class BatchSlice(NamedTuple):
    """One batch of a chunk: its split, its index in that split, and which of the chunk's rows it has."""

    split: int
    number: int
    start: int
    stop: int


class Chunk(NamedTuple):
    rows: Rows
    parts: list[BatchSlice]  # without the empty batches
    batches: list[BatchRange]
    left_out: dict[str, int]
    bad_samples: list[BadRow]
    classes: dict[str, int]


class _NumberedBatch(NamedTuple):
    split: int
    number: int
    batch: SplitBatch


def read_chunks(
    reader: Reader,
    assignments: Sequence[Assignment],
    size_after: Callable[[int], int],
    *,
    limit: int | None,
    more: Iterable[Assignment] = (),
    most_ids: float = math.inf,
    screen: Callable[[SplitBatch], SplitBatch] = lambda batch: batch,
) -> Iterator[Chunk]:
    """Reads each split from its position, up to the index `limit`. `screen` may take rows out of a batch.

    The splits of `more` are taken as late as possible, since another worker may be free sooner.

    `size_after(n)` is the number of batches in a chunk after n batches have been read. It must not decrease.
    A chunk ends early at `most_ids`. Also, a server must have applied all of a chunk or none of it. So
    batches that some server has applied make chunks of their own, which end at each server's position.
    """
    gathered, done, ids = list[_NumberedBatch](), 0, 0
    rewind = 0 if limit else _CHUNKS_READ_AHEAD * size_after(DONE)  # a read that has a limit is never paused
    later_splits, next_split = (reader.read_ahead(each.split) for each in assignments[1:]), None
    for number, split, position, cuts in chain(assignments, more):
        this_split, next_split = next_split, next(later_splits, None)
        applied = max(cuts, default=0)
        if gathered and position < applied:
            yield _chunk(gathered)
            gathered, done, ids = [], done + len(gathered), 0
        with closing(reader.batches(split, position, rewind=rewind, ahead=this_split)) as batches:
            for index, batch in enumerate(islice(batches, limit and max(limit - position, 0)), position):
                last = batch.last or index + 1 == limit
                gathered.append(_NumberedBatch(number, index, screen(batch)._replace(last=last)))
                if next_split and index > position:  # the first batch has had parsing of its own to wait for
                    next_split.advance()
                ids += len(batch.rows.ids)
                is_at_cut = index + 1 in cuts or (last and index < applied)
                is_full = len(gathered) == size_after(done) or ids >= most_ids or reader.is_cut_short(batch)
                if is_at_cut or is_full:
                    yield _chunk(gathered)
                    gathered, done, ids = [], done + len(gathered), 0
    if gathered:
        yield _chunk(gathered)


def _chunk(batches: list[_NumberedBatch]) -> Chunk:
    parts, ranges, start = list[BatchSlice](), dict[int, BatchRange](), 0
    left_out, bad_samples, classes = Counter[str](), list[BadRow](), Counter[str]()
    for split, index, batch in batches:
        if len(batch.rows):
            parts.append(BatchSlice(split, index, start, start := start + len(batch.rows)))
        first = ranges[split].first if split in ranges else index
        ranges[split] = BatchRange(split, first, DONE if batch.last else index + 1)
        left_out.update(batch.left_out)
        bad_samples += batch.bad_samples
        classes.update(batch.classes)
    rows = batches[0].batch.rows if len(batches) == 1 else Rows.concat([each.batch.rows for each in batches])
    return Chunk(rows, parts, list(ranges.values()), dict(left_out), bad_samples, dict(classes))
