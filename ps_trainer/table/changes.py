"""Which keys changed or were deleted since the last checkpoint, the last dump and the last pass."""

from collections.abc import Iterator
from enum import IntEnum

import numpy as np

from ps_trainer.table.keys import Keys

_ROWS_SCANNED_AT_ONCE = 1 << 22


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
        self.marks = np.pad(self.marks, (0, rows - len(self.marks)))

    def delete(self, keys: Keys, rows: np.ndarray, sources: np.ndarray, targets: np.ndarray) -> None:
        """Notes that `keys` have left `rows`, and that the rows `sources` then moved to `targets`."""
        for deleted in self.deleted.values():
            deleted.append(keys)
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
        self.marks &= CHANGED ^ since.value
        deleted, self.deleted[since] = self.deleted[since], []
        return deleted
