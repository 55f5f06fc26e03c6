"""Keeps rows as they were at one moment, so that they can be saved while training goes on."""

import threading
from collections import deque
from collections.abc import Iterator
from typing import Protocol

import numpy as np

from ps_trainer.kernels import kernel
from ps_trainer.table.rowmap import RowMap, joined

_SCANNED_AT_ONCE = 1 << 22


class CapturedRows(Protocol):
    def chunks(self, limit: int) -> Iterator[np.ndarray]:
        """The records of each row once, in no fixed order, and about `limit` at a time."""


class CopyOnWrite:
    """Copies nothing at first. A row is copied when it is read, or just before it changes, if that is sooner.

    The table must call `preserve` before it changes rows, and hold `lock` while its memory moves.
    """

    def __init__(self, table: RowMap, chosen: np.ndarray, lock: threading.Lock) -> None:
        """`chosen` has a bool for each row."""
        self._table, self._unread, self._lock = table, chosen, lock
        self._copies: deque[np.ndarray] = deque()

    def preserve(self, rows: np.ndarray) -> None:
        with self._lock:
            unread = np.empty_like(rows)
            if count := _claim(self._unread, rows, unread):
                self._copies.append(self._table.records.take(unread[:count]))

    def chunks(self, limit: int) -> Iterator[np.ndarray]:
        for start in range(0, len(self._unread), _SCANNED_AT_ONCE):
            with self._lock:
                rows = np.flatnonzero(self._unread[start : start + _SCANNED_AT_ONCE]).astype(np.int32) + start
            for at in range(0, len(rows), limit):
                self.preserve(rows[at : at + limit])
                yield from self._drain(limit, leave=limit // 2)
        with self._lock:  # a push may have claimed the last rows, and still be copying them
            self._unread = self._unread[:0]
        yield from self._drain(limit, leave=0)

    def _drain(self, limit: int, leave: int) -> Iterator[np.ndarray]:
        while sum(map(len, self._copies.copy())) > leave:
            parts = [self._copies.popleft()]
            while self._copies and sum(map(len, parts)) + len(self._copies[0]) <= limit:
                parts.append(self._copies.popleft())
            yield joined(parts)


@kernel
def _claim(unread: np.ndarray, rows: np.ndarray, claimed: np.ndarray) -> int:
    count = 0
    for row in rows:
        if 0 <= row < len(unread) and unread[row]:
            unread[row], claimed[count] = False, row
            count += 1
    return count
