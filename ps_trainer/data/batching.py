"""Samples and groups the rows of a split into batches.

Rows arrive in pieces whose size depends on the format. What happens to a row depends only on the rows before
it, never on the pieces, so all formats give the same batches.
"""

from collections import Counter, deque
from collections.abc import Iterable, Iterator
from itertools import chain

import numpy as np
import xxhash

from ps_trainer.data.rows import BATCH_IDS, NO_VALUE, BadRow, Rows, SplitBatch
from ps_trainer.data.splits import Split
from ps_trainer.errors import UserError
from ps_trainer.storage import redact

SAMPLES_PER_SPLIT = 20
_MOST_KEPT_IDS = 8 * BATCH_IDS  # in the latest batches of an open split


class LeftOut:
    """The rows that were left out since the last batch, and the classes of all that were read."""

    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()
        self.classes: Counter[str] = Counter()
        self.samples: list[BadRow] = []
        self.room = SAMPLES_PER_SPLIT  # for samples in the rest of the split

    def close(self, rows: Rows, last: bool) -> SplitBatch:
        counts = dict(+self.counts)  # + drops counts of zero
        batch = SplitBatch(rows, counts, tuple(self.samples), last, dict(self.classes))
        self.counts.clear()
        self.classes.clear()
        self.samples.clear()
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
    """Keeps a share of the rows in which no label of `classes` is positive, and weights them by 1 / rate."""
    for rows in pieces:
        negative = ~(rows.labels[:, classes] > 0).any(axis=1)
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
        self._latest: deque[tuple[int, SplitBatch]] = deque()
        self._rewind, self._ids = rewind, 0

    def can_reach(self, split: Split, position: int) -> bool:
        return split == self._split and bool(self._latest) and self._latest[0][0] <= position

    def read_from(self, position: int) -> Iterator[SplitBatch]:
        yield from [batch for index, batch in self._latest if index >= position]
        for index, batch in self._unread:
            self._latest.append((index, batch))
            self._ids += len(batch.rows.ids)
            while len(self._latest) > self._rewind or self._ids > _MOST_KEPT_IDS:
                self._ids -= len(self._latest.popleft()[1].rows.ids)
            if index >= position:
                yield batch
            elif batch.last:  # no batch would ever mark the split as done
                paths = ", ".join(dict.fromkeys(redact(part.path) for part in self._split.parts))
                raise UserError(
                    f"{paths}: has fewer rows than when it was first read; the file, and "
                    "what data.command or data.reader makes of it, must be the same each time. Run again"
                )
