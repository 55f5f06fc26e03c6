"""A table whose every key is either in memory or on disk. A key is trained only in memory."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ps_trainer.table.index import ABSENT
from ps_trainer.table.keys import Keys
from ps_trainer.table.rowmap import as_bytes, keys_of
from ps_trainer.table.saving.capture import CapturedRows
from ps_trainer.table.saving.changes import UNSAVED, Since
from ps_trainer.table.spill.buckets import LIVE
from ps_trainer.table.spill.cold import ColdRows, OnDisk
from ps_trainer.table.stats import settle
from ps_trainer.table.system.scratch import Scratch, ScratchArray
from ps_trainer.table.table import SCANNED_AT_ONCE, Table, TablePart


class SpillingTable(Table):
    """`len`, row numbers and `records` cover only the keys that are in memory."""

    def __init__(self, scratch: Scratch, buffer_bytes: int, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._scratch, self._cold = scratch, ColdRows(scratch, self.row_type, buffer_bytes)

    @property
    def nbytes(self) -> int:
        return super().nbytes + self._cold.nbytes

    @property
    def parts(self) -> Sequence[TablePart]:
        return [self, self._cold]

    def fetch(self, keys: Keys) -> np.ndarray:
        rows = self.find(keys)
        if len(self._cold) and len(absent := np.flatnonzero(rows == ABSENT)):
            positions, records, marks = self._cold.take(keys.take(absent))
            rows[absent[positions]] = new = self.insert(keys_of(records))
            as_bytes(self._records)[new], self.changes.marks[new] = as_bytes(records), marks
        return rows

    def spill(self, rows: np.ndarray) -> None:
        """Moves these rows to the disk. Other rows are renumbered to fill the gaps."""
        parts = (rows[at : at + SCANNED_AT_ONCE] for at in range(0, len(rows), SCANNED_AT_ONCE))
        self._cold.add(len(rows), ((self._records.take(part), self.changes.marks[part]) for part in parts))
        self._remove(rows)

    def settle_stats(self, passes: float | None) -> None:
        super().settle_stats(passes)
        for rows, records in self._cold.scan(Since.PASS, changing=True):
            settle(records["stats"], np.arange(len(rows), dtype=np.int32), self.half_lives, passes)
            self._cold.changes.marks[rows] = UNSAVED | LIVE

    def capture(self, since: Since, everything: bool) -> list[CapturedRows]:
        """Copies the rows in memory to the disk at once, since they may be spilled before they are read."""
        copy, count = ScratchArray(self._scratch, self.row_type), 0
        for _, records in self.scan(None if everything else since):
            copy.write(count, records)
            count += len(records)
        return [OnDisk(copy, np.ones(count, np.bool_)), self._cold.capture(since, everything)]
