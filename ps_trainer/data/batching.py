"""From the rows of a split, in whatever pieces they come, to its batches.

What happens to a row depends only on the rows before it, never on the pieces, so all formats agree.
"""

from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import chain

import numpy as np
import xxhash

from ps_trainer.data.rows import BadRow, Rows, SplitBatch

SHUFFLE_BYTES = 32 << 20
_SHUFFLE_STEP = 1024


class LeftOut:
    """The rows that were left out since the last batch."""

    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()
        self.samples: list[BadRow] = []

    def close(self, rows: Rows, last: bool) -> SplitBatch:
        batch = SplitBatch(
            rows, {reason: n for reason, n in self.counts.items() if n}, tuple(self.samples), last
        )
        self.counts, self.samples = Counter(), []
        return batch


def seeded(pieces: Iterator[Rows], *seeds: int) -> tuple[Iterator[Rows], list[np.random.Generator]]:
    """The same pieces, and two generators. The first row goes into the seed, so each split has its own."""
    first = next(pieces, None)
    if first is None:
        return pieces, np.random.default_rng(0).spawn(2)
    row = first.slice(0, 1)
    digest = xxhash.xxh64_intdigest(row.dense.tobytes() + row.ids.tobytes())
    return chain([first], pieces), np.random.default_rng([*seeds, digest]).spawn(2)


def sample(
    pieces: Iterable[Rows], rate: float, draws: np.random.Generator, left_out: LeftOut
) -> Iterator[Rows]:
    """A row is negative if none of its labels is 1. Those that are kept stand for the others too."""
    for rows in pieces:
        negative = ~rows.labels.any(axis=1)
        kept = np.flatnonzero(~negative | (draws.random(len(rows)) < rate))
        left_out.counts["sampled"] += len(rows) - len(kept)
        factors = np.where(negative, np.float32(1 / rate), np.float32(1))
        rows.weights = factors if rows.weights is None else rows.weights * factors
        yield rows.take(kept)


def shuffle(pieces: Iterable[Rows], draws: np.random.Generator) -> Iterator[Rows]:
    """Within windows of a bounded size. An uncompressed split usually fits one."""
    steps = regroup(pieces, _SHUFFLE_STEP)
    while window := _take_bytes(steps, SHUFFLE_BYTES):
        rows = Rows.concat(window)
        order = np.argsort(draws.random(len(rows)), kind="stable")
        for start in range(0, len(rows), _SHUFFLE_STEP):
            yield rows.take(order[start : start + _SHUFFLE_STEP])


def _take_bytes(pieces: Iterator[Rows], size: int) -> list[Rows]:
    taken = []
    while size > 0 and (rows := next(pieces, None)) is not None:
        taken.append(rows)
        size -= rows.labels.nbytes + rows.dense.nbytes + rows.ids.nbytes + rows.offsets.nbytes
    return taken


def regroup(pieces: Iterable[Rows], size: int) -> Iterator[Rows]:
    """Exactly `size` rows each, but for the last. None is empty."""
    held: list[Rows] = []
    room = size
    for rows in pieces:
        start = 0
        while len(rows) - start >= room:
            yield Rows.concat([*held, rows.slice(start, start + room)])
            held, start, room = [], start + room, size
        if start < len(rows):
            held.append(rows.slice(start, len(rows)) if start else rows)
            room -= len(rows) - start
    if held:
        yield Rows.concat(held)


def account(
    batches: Iterator[Rows], no_rows: Rows, cap: int | None, left_out: LeftOut
) -> Iterator[SplitBatch]:
    """Reads one batch ahead, to know which is the last. So a file that fails does so before that one."""
    current, count = no_rows, 0
    for rows in batches:
        if count == cap:
            left_out.counts["capped"] += len(rows)
            continue
        if count:
            yield left_out.close(current, last=False)
        current, count = rows, count + 1
    yield left_out.close(current, last=True)
