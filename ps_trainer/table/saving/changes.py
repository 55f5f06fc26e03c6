"""Which keys changed or were deleted since the last checkpoint, the last dump and the last pass."""

from collections.abc import Iterator
from enum import IntEnum

import numpy as np

from ps_trainer.table.keys import Keys
from ps_trainer.table.system.memory import Pages

_ROWS_SCANNED_AT_ONCE = 1 << 18


class Since(IntEnum):
    CHECKPOINT = 1
    DUMP = 2
    PASS = 4


_SAVES = (Since.CHECKPOINT, Since.DUMP)
UNSAVED = np.uint8(sum(_SAVES))
CHANGED = np.uint8(sum(Since))


class Changes:
    """Keeps a byte for each row, with a bit for each `Since`, so that listing the changes reads no row."""

    def __init__(self) -> None:
        self.marks = np.zeros(0, np.uint8)
        self.deleted: dict[Since, list[Keys]] = {since: [] for since in _SAVES}

    def grow(self, rows: int) -> None:
        old = self.marks
        self.start_over(rows)
        self.marks[: len(old)] = old

    def start_over(self, rows: int) -> None:
        """Drops the marks, but not the deleted keys."""
        self.marks = Pages(rows).view(np.uint8, rows)

    def note_deleted(self, keys: Keys) -> None:
        for deleted in self.deleted.values():
            deleted.append(keys)

    def move(self, rows: np.ndarray, sources: np.ndarray, targets: np.ndarray) -> None:
        """Notes that `rows` have left, and that the rows `sources` then moved to `targets`."""
        self.marks[rows] = 0
        self.marks[targets], self.marks[sources] = self.marks[sources], 0

    def rows(self, since: Since, limit: int) -> Iterator[np.ndarray]:
        """The changed rows in order, at most `limit` at a time."""
        for start in range(0, len(self.marks), _ROWS_SCANNED_AT_ONCE):
            changed = self.marks[start : start + _ROWS_SCANNED_AT_ONCE] & since.value != 0
            rows = np.flatnonzero(changed).astype(np.int32) + start
            yield from (rows[at : at + limit] for at in range(0, len(rows), limit))

    def forget(self, since: Since) -> list[Keys]:
        """Returns the keys that were deleted."""
        self.marks &= ~np.uint8(since.value)
        deleted, self.deleted[since] = self.deleted[since], []
        return deleted
