"""Samples, shuffles and groups the rows of a split into batches.

Rows arrive in pieces whose size depends on the format. What happens to a row depends only on the rows before
it, never on the pieces, so all formats give the same batches.
"""

import heapq
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain
from operator import itemgetter

import numpy as np
import xxhash

from ps_trainer import progress
from ps_trainer.data.rows import BATCH_IDS, NO_VALUE, BadRow, Rows, SplitBatch
from ps_trainer.data.splits import Split
from ps_trainer.errors import UserError
from ps_trainer.storage import redact

SHUFFLE_BYTES = 32 << 20
_SHUFFLE_STEP, _MIXING_STEP = 1024, 256

Regroup = Callable[[Iterable[Rows], int], Iterator[Rows]]


class LeftOut:
    """The rows that were left out since the last batch."""

    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()
        self.samples: list[BadRow] = []

    def close(self, rows: Rows, last: bool) -> SplitBatch:
        batch = SplitBatch(rows, dict(+self.counts), tuple(self.samples), last)  # + drops counts of zero
        self.counts, self.samples = Counter(), []
        return batch


def seeded(pieces: Iterator[Rows], *seeds: int) -> tuple[Iterator[Rows], list[np.random.Generator]]:
    """Returns the pieces and two random generators. The first row joins the seed, so that splits differ."""
    first = next(pieces, None)
    if first is None:
        return pieces, np.random.default_rng(0).spawn(2)
    row = first.slice(0, 1)
    digest = xxhash.xxh64_intdigest(row.dense.tobytes() + row.ids.tobytes())
    return chain([first], pieces), np.random.default_rng([*seeds, digest]).spawn(2)


def sample(
    pieces: Iterable[Rows], rate: float, classes: np.ndarray, draws: np.random.Generator, left_out: LeftOut
) -> Iterator[Rows]:
    """Keeps a share of the rows in which no label of `classes` is 1, and weights them by 1 / rate."""
    for rows in pieces:
        negative = ~(rows.labels[:, classes] == 1).any(axis=1)
        kept = np.flatnonzero(~negative | (draws.random(len(rows)) < rate))
        left_out.counts["sampled"] += len(rows) - len(kept)
        factors = np.where(negative, np.float32(1 / rate), np.float32(1))
        rows.weights = factors if rows.weights is None else rows.weights * factors
        yield rows.take(kept)


def thin(pieces: Iterable[Rows], share: float, draws: np.random.Generator) -> Iterator[Rows]:
    """Keeps a share of the rows, or of their groups if they have any."""
    for rows in pieces:
        lots = draws.random(len(rows))
        if rows.breakdown and (groups := rows.breakdown.groups) is not None:
            lots = np.where(groups == NO_VALUE, lots, groups * np.uint64(0x9E3779B97F4A7C15) / 2.0**64)
        yield rows.take(np.flatnonzero(lots < share))


def mix(
    parts: Sequence[Callable[[LeftOut], Iterator[Rows]]], left_out: LeftOut, regroup: Regroup
) -> Iterator[Rows]:
    """Interleaves the rows of all parts, in proportion to their sizes.

    That needs each part's row count, so a part that does not fit in memory is read twice.
    """
    room, streams = SHUFFLE_BYTES, []
    for number, read in enumerate(parts):
        held, count, counted = [], 0, LeftOut()
        for rows in read(counted):
            with progress.working():
                count, room = count + len(rows), room - rows.nbytes
                held += [rows] * (room >= 0)
        if room >= 0:
            left_out.counts.update(counted.counts)
            left_out.samples += counted.samples
        # Neighbouring parts tend to be alike, so their turns are staggered by multiples of the golden ratio.
        steps = regroup(held if room >= 0 else read(left_out), _MIXING_STEP)
        streams.append(_with_shares(steps, count, number * 0.618 % 1))
    yield from map(itemgetter(1), heapq.merge(*streams, key=itemgetter(0)))


def _with_shares(steps: Iterable[Rows], count: int, within: float) -> Iterator[tuple[float, Rows]]:
    """Pairs each step with its position in the part, from 0 to 1. `within` picks the point in the step."""
    done = 0
    for rows in steps:
        yield (done + len(rows) * within) / max(count, 1), rows
        done += len(rows)


def shuffle(
    pieces: Iterable[Rows], draws: np.random.Generator, regroup: Regroup, by_run: bool
) -> Iterator[Rows]:
    """Shuffles rows or runs within windows of a bounded size. An uncompressed split usually fits in one."""
    steps = regroup(pieces, _SHUFFLE_STEP)
    while window := _take_bytes(steps, SHUFFLE_BYTES):
        rows = Rows.concat(window)
        sizes = np.diff(rows.run_starts(), append=len(rows)) if by_run else np.ones(len(rows), int)
        order = np.argsort(draws.random(len(sizes)).repeat(sizes), kind="stable")
        for start in range(0, len(rows), _SHUFFLE_STEP):
            yield rows.take(order[start : start + _SHUFFLE_STEP])


def _take_bytes(pieces: Iterator[Rows], size: int) -> list[Rows]:
    taken = []
    while size > 0 and (rows := next(pieces, None)) is not None:
        taken.append(rows)
        size -= rows.nbytes
    return taken


def most_ids(size: int) -> int:
    """The ids that a batch of `size` rows may hold. Only long lists and their crosses reach that."""
    return max(BATCH_IDS, 256 * size)


def regroup(pieces: Iterable[Rows], size: int) -> Iterator[Rows]:
    """Regroups rows into pieces of `size`, or of as many as `most_ids` allows. None is empty."""
    held: list[Rows] = []
    room, id_room = size, most_ids(size)
    for rows in pieces:
        start = 0
        while start < len(rows):
            part = rows.slice(start, start + room)
            if len(part.ids) > id_room:
                part = part.slice(
                    0, int(np.searchsorted(part.offsets, id_room, "right") - 1) // rows.features
                )
            held.append(part)
            start, room, id_room = start + len(part), room - len(part), id_room - len(part.ids)
            if not room or start < len(rows):
                yield Rows.concat(held)
                held, room, id_room = [], size, most_ids(size)
    if held:
        yield Rows.concat(held)


def account(
    batches: Iterator[Rows], no_rows: Rows, cap: int | None, left_out: LeftOut
) -> Iterator[SplitBatch]:
    """Applies the cap on batches, and attaches to each batch the counts of the rows left out.

    It reads one batch ahead to know which is the last, so a file that fails never gives a last batch.
    """
    current, count = no_rows, 0
    for rows in batches:
        if count == cap:
            left_out.counts["capped"] += len(rows)
            continue
        if count:
            yield left_out.close(current, last=False)
        current, count = rows, count + 1
    yield left_out.close(current, last=True)


class OpenSplit:
    """A split that is being read. It keeps its latest batches, so that reading can go on from one of them."""

    def __init__(self, split: Split, batches: Iterator[SplitBatch], rewind: int) -> None:
        self._split, self._unread = split, enumerate(batches)
        self._latest: deque[tuple[int, SplitBatch]] = deque(maxlen=rewind)

    def can_reach(self, split: Split, position: int) -> bool:
        return split == self._split and bool(self._latest) and self._latest[0][0] <= position

    def read_from(self, position: int) -> Iterator[SplitBatch]:
        yield from [batch for index, batch in self._latest if index >= position]
        for index, batch in self._unread:
            self._latest.append((index, batch))
            if index >= position:
                yield batch
            elif batch.last:  # no batch would ever mark the split as done
                paths = ", ".join(dict.fromkeys(redact(part.path) for part in self._split.parts))
                raise UserError(
                    f"{paths}: has fewer rows than when it was first read; the file, and "
                    "what data.command or data.reader makes of it, must be the same each time. Run again"
                )
