"""A table's keys on disk: rows in a file that is appended to, an index in another, and a mark for each row.

Removing a key only clears its mark. When the file is full, the live rows move to a new one of twice their
size. So no stored row changes within a pass, and a save can read the file while training goes on.
"""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from ps_trainer.errors import Failure
from ps_trainer.table.keys import Keys
from ps_trainer.table.rowmap import MOST_ROWS, TOO_MANY_KEYS, as_bytes, joined, keys_of
from ps_trainer.table.saving.changes import CHANGED, Changes, Since
from ps_trainer.table.spill.buckets import LIVE, Buckets
from ps_trainer.table.system.scratch import Scratch, ScratchArray

_READ_BYTES = 1 << 20
_LEAST_ROWS = 1024

Marked = tuple[np.ndarray, np.ndarray]  # records, and their marks


class OnDisk(NamedTuple):
    """A capture of rows in a file."""

    file: ScratchArray
    chosen: np.ndarray  # bool by row

    def chunks(self, limit: int) -> Iterator[np.ndarray]:
        parts: list[np.ndarray] = []
        for _, records, which in _read(self.file, self.chosen, 1, max(limit // 4, 1)):
            parts.append(records.take(which))
            if sum(map(len, parts)) > limit * 3 // 4:
                yield joined(parts)
                parts = []
        if parts:
            yield joined(parts)


class ColdRows:
    def __init__(self, scratch: Scratch, row_type: np.dtype, buffer_bytes: int) -> None:
        """`buffer_bytes` is the memory that work on the index may take."""
        self._scratch, self._row_type, self._buffer_bytes = scratch, row_type, buffer_bytes
        self._read_rows = max(_READ_BYTES // row_type.itemsize, 1)
        self.changes = Changes()
        self._start_file(_LEAST_ROWS)

    def __len__(self) -> int:
        return self._live

    @property
    def nbytes(self) -> int:
        """The memory in use, which is one mark for each row."""
        return self._end

    def add(self, count: int, chunks: Iterable[Marked]) -> None:
        """Stores `count` keys that are not here yet."""
        if self._end + count > len(self.changes.marks):
            if (needed := self._live + count) > MOST_ROWS * 0.9:
                raise Failure(TOO_MANY_KEYS)
            marks, live = self.changes.marks, _read(self._file, self._marks, LIVE, self._read_rows)
            self._start_file(min(max(2 * needed, _LEAST_ROWS), MOST_ROWS))
            self._append((records.take(which), marks[start + which]) for start, records, which in live)
        self._append(chunks)

    def take(self, keys: Keys) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Of these distinct keys, removes those on disk. Returns their positions, records and marks."""
        positions, rows = self._index.candidates(keys)
        records = self._file.take(rows)
        same = (records["id"] == keys.ids[positions]) & (records["table"] == keys.tables[positions])
        if not same.all():
            positions, rows, records = positions[same], rows[same], records[same]
        marks = self._marks[rows] & CHANGED
        self._drop(rows)
        return positions, records, marks

    def scan(self, since: Since | None = None, *, changing: bool = False) -> Iterator[tuple[Any, np.ndarray]]:
        for start, stored, which in _read(self._file, self._marks, int(since or LIVE), self._read_rows):
            yield (start + which).astype(np.int32), (records := stored.take(which))
            if changing:
                as_bytes(stored)[which] = as_bytes(records)
                self._file.write(start, stored)

    def delete(self, rows: np.ndarray) -> None:
        for start in range(0, len(rows), self._read_rows):
            records = self._file.take(rows[start : start + self._read_rows])
            self.changes.note_deleted(keys_of(records))
        self._drop(rows)

    def capture(self, since: Since, everything: bool) -> OnDisk:
        return OnDisk(self._file, self._marks & (LIVE if everything else since.value) != 0)

    @property
    def _marks(self) -> np.ndarray:
        return self.changes.marks[: self._end]

    def _drop(self, rows: np.ndarray) -> None:
        self._marks[rows] = 0
        self._live -= len(rows)

    def _start_file(self, capacity: int) -> None:
        self._live = self._end = 0
        self.changes.start_over(capacity)
        self._file = ScratchArray(self._scratch, self._row_type)
        self._index = Buckets(self._scratch, self.changes.marks, self._buffer_bytes)

    def _append(self, chunks: Iterable[Marked]) -> None:
        waiting, indexed = [], self._end
        for records, marks in chunks:
            self._file.write(self._end, records)
            self.changes.marks[self._end : self._end + len(records)] = marks | LIVE
            waiting.append(self._index.slots(keys_of(records), self._end))
            self._live, self._end = self._live + len(records), self._end + len(records)
            if 16 * (self._end - indexed) >= self._buffer_bytes:
                self._index.add(np.concatenate(waiting))
                waiting, indexed = [], self._end
        if waiting:
            self._index.add(np.concatenate(waiting))


def _read(
    file: ScratchArray, marks: np.ndarray, bits: int, limit: int
) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
    """Reads the ranges that hold marked rows. Yields each one's first row, records and marked indices."""
    for start in range(0, len(marks), limit):
        if len(which := np.flatnonzero(marks[start : start + limit] & bits)):
            first = start + int(which[0])
            yield first, file.read(first, start + int(which[-1]) + 1), which - which[0]
