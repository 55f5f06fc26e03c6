"""Keeps the rows of one `data.group` together, for the losses that compare them.

Adjacent rows of one group are a *run*. A row whose cell is empty is a run by itself. Where a group has
several runs, a split is a *lot*: it reads whole files, and gathers its share of their groups in memory.
"""

from collections.abc import Callable, Iterable, Iterator

import numpy as np

from ps_trainer import progress
from ps_trainer.data.batching import LeftOut, most_ids, regroup
from ps_trainer.data.rows import NO_VALUE, Rows
from ps_trainer.data.splits import Lot, Split
from ps_trainer.errors import UserError
from ps_trainer.storage import redact

MOST_RUN_ROWS = 4096
_FIRST_LOOK_BYTES = 1 << 15
LOT_BYTES = 128 << 20  # what a lot's rows are planned to take in memory
_MOST_EXCESS = 4  # the factor by which they may exceed that


def groups_of(rows: Rows) -> np.ndarray:
    assert rows.breakdown and rows.breakdown.groups is not None
    return rows.breakdown.groups


def spread(groups: np.ndarray) -> np.ndarray:
    """A one-to-one hash whose high bits are uniform."""
    return groups * np.uint64(0x9E3779B97F4A7C15)


def gathered(lot: Lot, read: Callable[[Split, LeftOut], Iterator[Rows]], left_out: LeftOut) -> Iterator[Rows]:
    """A lot's rows, with each group as one run, in the order in which the groups first occur."""
    held, size, seen = [], 0, 0
    for file in lot.files:
        # Every lot meets every bad row, and the first counts them.
        for rows in read(Split.whole(file), LeftOut() if lot.number else left_out):
            with progress.working():
                keys = spread(_keys(rows, seen)) >> np.uint64(32)
                held.append(rows.take(np.flatnonzero(keys * np.uint64(lot.lots) >> 32 == lot.number)))
                size, seen = size + held[-1].nbytes, seen + len(rows)
            if size > _MOST_EXCESS * LOT_BYTES:
                raise UserError(
                    f"data.group: in {redact(file.path)}, the rows of a group are scattered, and some groups "
                    "are too large to gather for the ranking loss. Sort the rows by that column"
                )
    if held:
        rows = Rows.concat(held)
        held.clear()
        _, firsts, inverse = np.unique(groups_of(rows), return_index=True, return_inverse=True)
        places = np.where(groups_of(rows) == NO_VALUE, np.arange(len(rows)), firsts[inverse])
        order = np.argsort(places, kind="stable")
        for start in range(0, len(rows), MOST_RUN_ROWS):
            yield rows.take(order[start : start + MOST_RUN_ROWS])


def _keys(rows: Rows, first: int) -> np.ndarray:
    """Each row's group, or its own number if it is in none."""
    numbers = np.arange(first, first + len(rows), dtype=np.uint64)
    return np.where(groups_of(rows) == NO_VALUE, numbers, groups_of(rows))


def regroup_runs(pieces: Iterable[Rows], size: int) -> Iterator[Rows]:
    """Like `regroup`, but a piece ends with a run. A run that is longer than `size` is a piece by itself."""
    held: list[Rows] = []
    for piece in regroup(pieces, size):
        rows = Rows.concat([*held, piece])
        while len(rows) > size or len(rows.ids) > most_ids(size):
            starts, longest = rows.run_starts()[1:], max(size, MOST_RUN_ROWS)
            if len(starts):
                stop = min(int(starts[starts <= size].max(initial=starts[0])), longest)
            elif len(rows) > longest or len(rows.ids) > most_ids(size):
                stop = longest
            else:
                break
            yield rows.slice(0, stop)
            rows = rows.slice(stop, len(rows))
        held = [rows] if len(rows) else []
    yield from held


def whole_runs(part: Split, own: Iterable[Rows], read: Callable[[Split], Iterator[Rows]]) -> Iterator[Rows]:
    """Extends or trims a part, which was cut by bytes, to whole runs. `own` is the rows within its bytes.

    A run belongs to the part that holds the row before it, so no part needs to look back. Each part skips
    its first run, and reads past its end to the end of the run that the next part skips.
    """
    taking, last = part.start == 0, None
    for rows in own:
        starts = _starts_after(last, rows)
        if taking or len(starts):
            yield rows if taking else rows.slice(starts[0], len(rows))
        taking, last = taking or bool(len(starts)), rows
    if last is None and not taking:
        return
    for number, rows in enumerate(_rest_of_file(part, read)):
        starts = _starts_after(last, rows)
        if number == 0 and len(starts) and starts[0] == 0:  # this run follows the part's last row
            taking, starts = True, starts[1:]
        if taking and (ours := rows.slice(0, starts[0] if len(starts) else len(rows))):
            yield ours
        if len(starts) or not taking:
            return
        last = rows


def _starts_after(last: Rows | None, rows: Rows) -> np.ndarray:
    """The runs that begin in `rows`. With nothing before them, the first row is not known to begin one."""
    if last is None:
        return rows.run_starts()[1:]
    return Rows.concat([last.slice(len(last) - 1, len(last)), rows]).run_starts()[1:] - 1


def _rest_of_file(part: Split, read: Callable[[Split], Iterator[Rows]]) -> Iterator[Rows]:
    """Reads in steps that begin small, since a run usually ends within a few rows."""
    start, size = part.stop, _FIRST_LOOK_BYTES
    while start < part.file_size:
        stop = min(start + size, part.file_size)
        yield from read(part._replace(start=start, stop=stop))
        start, size = stop, 4 * size
