"""Which keys changed or were deleted since the last checkpoint, and since the last dump."""

from collections.abc import Iterator
from enum import IntEnum

import numpy as np

from ps_trainer.table.intrinsics import inlined, kernel
from ps_trainer.table.keys import Keys


class Since(IntEnum):
    CHECKPOINT = 0
    DUMP = 1


class Changes:
    """Keeps a changed bit for each row and kind of snapshot, so that listing the changes reads no row."""

    def __init__(self) -> None:
        # The checkpoint's and the dump's bits of a row lie side by side, so marking costs one cache miss.
        self.marks = np.zeros((0, len(Since)), np.uint64)
        self.deleted: dict[Since, list[Keys]] = {since: [] for since in Since}

    def grow(self, rows: int) -> None:
        self.marks = np.pad(self.marks, ((0, -(-rows // 64) - len(self.marks)), (0, 0)))

    def mark_all(self, since: Since, rows: int) -> None:
        whole, rest = divmod(rows, 64)
        self.marks[:whole, since] = 2**64 - 1
        if rest:
            self.marks[whole, since] = 2**rest - 1

    def delete(self, keys: Keys, rows: np.ndarray, sources: np.ndarray, targets: np.ndarray) -> None:
        """Notes that `keys` have left `rows`, and that the rows `sources` then moved to `targets`."""
        for deleted in self.deleted.values():
            deleted.append(keys)
        _move_marks(self.marks, rows, sources, targets)

    def rows(self, since: Since, limit: int) -> Iterator[np.ndarray]:
        """The changed rows in order, at most `limit` at a time. `limit` must be 64 or more."""
        word = 0
        while word < len(self.marks):
            rows = np.empty(limit, np.int32)
            word, count = _list_marks(self.marks, int(since), word, rows)
            if count:
                yield rows[:count]

    def forget(self, since: Since) -> None:
        self.marks[:, since] = 0
        self.deleted[since] = []


@inlined
def _bit(row: int) -> np.uint64:
    return np.uint64(1) << np.uint64(row & 63)


@inlined
def mark(marks: np.ndarray, row: int) -> None:
    word = np.uint64(row >> 6)
    marks[word, 0] |= _bit(row)
    marks[word, 1] |= _bit(row)


@kernel
def _move_marks(marks: np.ndarray, freed: np.ndarray, sources: np.ndarray, targets: np.ndarray) -> None:
    for since in range(marks.shape[1]):
        for i in range(len(freed)):
            marks[freed[i] >> 6, since] &= ~_bit(freed[i])
        for i in range(len(sources)):
            if marks[sources[i] >> 6, since] & _bit(sources[i]):
                marks[sources[i] >> 6, since] &= ~_bit(sources[i])
                marks[targets[i] >> 6, since] |= _bit(targets[i])


@kernel
def _list_marks(marks: np.ndarray, since: int, word: int, rows: np.ndarray) -> tuple[int, int]:
    """Fills `rows` from `word` on. Returns the word to go on from, and the number of rows."""
    count = 0
    while word < len(marks) and count + 64 <= len(rows):
        bits = marks[word, since]
        if bits:
            for row in range(word * 64, word * 64 + 64):
                rows[count] = row
                count += (bits & _bit(row)) != 0
        word += 1
    return word, count
