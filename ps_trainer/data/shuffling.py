"""Shuffles all the rows of a split, in bounded memory.

Rows are collected in *windows* of a fixed size. A split that fits in one is shuffled there. Otherwise each
window is shuffled and written to a temporary file in slices, and new windows are made of slices of them all.
"""

import pickle
import tempfile
from collections.abc import Iterable, Iterator
from itertools import pairwise
from typing import IO

import numpy as np

from ps_trainer import progress
from ps_trainer.data.rows import Rows
from ps_trainer.errors import Failure
from ps_trainer.storage import describe

WINDOW_BYTES = 64 << 20
_SLICES = 64  # of each window in the temporary file
_LEAST_STEP_ROWS = 512


def shuffle(
    pieces: Iterable[Rows], draws: np.random.Generator, batch_size: int, *, by_run: bool
) -> Iterator[Rows]:
    """With `by_run`, the adjacent rows of a group stay together and in their order."""
    step = batch_size * -(-_LEAST_STEP_ROWS // batch_size)  # whole batches need no further copy
    for rows in _even_windows(pieces, draws, by_run):
        order, _ = _permutation(rows, draws, by_run)
        for start in range(0, len(rows), step):
            yield rows.take(order[start : start + step])
        del rows  # frees this window before the next is made


def _even_windows(pieces: Iterable[Rows], draws: np.random.Generator, by_run: bool) -> Iterator[Rows]:
    """Yields windows that each hold a random share of all the rows."""
    unread, rest = iter(pieces), list[Rows]()
    window = _next_window(unread, rest, by_run)
    if not rest:
        yield from [window] if window else []
        return
    try:
        with tempfile.TemporaryFile() as file:
            positions = []
            while window:
                positions.append(_write_slices(window, draws, by_run, file))
                del window
                window = _next_window(unread, rest, by_run)
            # With more windows than slices, one slice of each would not fit, so the windows take turns.
            turns = -(-len(positions) // _SLICES)
            for slices in np.array_split(np.array(positions), min(len(positions), _SLICES), axis=1):
                for turn in range(turns):
                    yield _read_slices(slices[turn::turns].ravel().tolist(), file)
    except OSError as error:
        raise Failure(
            f"data.shuffle: cannot keep a large split in {tempfile.gettempdir()}: {describe(error)}. "
            "Set TMPDIR to a folder with room, or set data.shuffle to false"
        ) from None


def _next_window(unread: Iterator[Rows], rest: list[Rows], by_run: bool) -> Rows | None:
    """Takes the rows in `rest` and then unread ones. Those that do not fit are left in `rest`."""
    parts, size = rest.copy(), sum(map(bytes_of, rest))
    rest.clear()
    while size <= WINDOW_BYTES and (rows := next(unread, None)) is not None:
        with progress.working():
            parts.append(rows)
            size += bytes_of(rows)
    if not size:
        return None
    rows = _joined(parts)
    if size <= WINDOW_BYTES:
        return rows
    # The window ends at a row that does not depend on the pieces, whose size differs between formats.
    ends = _row_bytes(rows) * np.arange(1, len(rows) + 1)
    ends += rows.offsets[rows.features :: rows.features] * rows.ids.itemsize if rows.features else 0
    stop = max(int(np.searchsorted(ends, WINDOW_BYTES, "right")), 1)
    if by_run:
        starts = rows.run_starts()
        stop = int(starts[starts <= stop][-1]) or stop
    rest.append(rows.take(np.arange(stop, len(rows))))
    return rows.slice(0, stop)


def _row_bytes(rows: Rows) -> int:
    """About what a row takes without its ids, including its place in the permutation."""
    kept = 0 if rows.keep is None else rows.keep.num_columns
    return 16 + 4 * rows.labels.shape[1] + 5 * rows.dense.shape[1] + 8 * rows.features + 32 * kept


def bytes_of(rows: Rows) -> int:
    return len(rows) * _row_bytes(rows) + rows.ids.nbytes


def _joined(parts: list[Rows]) -> Rows:
    rows = Rows.concat(parts)
    if rows.keep is not None:
        rows.keep = rows.keep.combine_chunks()  # or Arrow would join the chunks anew for every batch
    return rows


def _permutation(rows: Rows, draws: np.random.Generator, by_run: bool) -> tuple[np.ndarray, np.ndarray]:
    """Returns a random order of the rows, and the places at which that order may be cut."""
    if not by_run:
        return draws.permutation(len(rows)), np.arange(len(rows) + 1)
    starts = rows.run_starts()
    chosen = draws.permutation(len(starts))
    sizes = np.diff(starts, append=len(rows))[chosen]
    edges = np.append(0, sizes.cumsum())
    return (starts[chosen] - edges[:-1]).repeat(sizes) + np.arange(len(rows)), edges


def _write_slices(rows: Rows, draws: np.random.Generator, by_run: bool, file: IO[bytes]) -> list[int]:
    """Appends the rows to the file in a random order, and returns the position of each slice."""
    (order, edges), positions = _permutation(rows, draws, by_run), []
    for start, stop in pairwise(edges[np.arange(_SLICES + 1) * (len(edges) - 1) // _SLICES]):
        part = rows.take(order[start:stop])
        part.breakdown = part.breakdown and part.breakdown.with_own_names()
        positions.append(file.tell())
        pickle.dump(part, file, pickle.HIGHEST_PROTOCOL)
    return positions


def _read_slices(positions: list[int], file: IO[bytes]) -> Rows:
    """The file has no name, so what is unpickled here is what this process wrote."""
    parts = []
    for position in positions:
        file.seek(position)
        parts.append(pickle.load(file))
    return _joined(parts)
