"""Turns a worker's splits into chunks: the batches that one pull and one push are for."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from itertools import islice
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
    assignments: Iterable[Assignment],
    size_after: Callable[[int], int],
    *,
    cross_splits: bool,
    limit: int | None,
    screen: Callable[[SplitBatch], SplitBatch] = lambda batch: batch,
) -> Iterator[Chunk]:
    """Reads each split from its position, up to the index `limit`.

    `size_after(n)` is the number of batches in a chunk after n batches have been read. It must not decrease.
    `screen` may take rows out of a batch.
    """
    gathered, done = list[_NumberedBatch](), 0
    rewind = 0 if limit else _CHUNKS_READ_AHEAD * size_after(DONE)  # a read that has a limit is never paused
    for number, split, position, cuts in assignments:
        with closing(reader.batches(split, position, rewind=rewind)) as batches:
            for index, batch in enumerate(islice(batches, limit and max(limit - position, 0)), position):
                last = batch.last or index + 1 == limit
                gathered.append(_NumberedBatch(number, index, screen(batch)._replace(last=last)))
                must_end = (last and not cross_splits) or index + 1 in cuts or reader.is_cut_short(batch)
                if must_end or len(gathered) == size_after(done):
                    yield _chunk(gathered)
                    gathered, done = [], done + len(gathered)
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
