"""Parses a split a piece at a time before its turn.

A worker that waits for the servers has time for that. Without it, the worker would stop to parse each split
whole, and under `sync` all the others would wait for it.
"""

from collections import deque
from collections.abc import Callable, Iterator

from ps_trainer.data.batching import LeftOut
from ps_trainer.data.rows import Rows
from ps_trainer.data.shuffling import WINDOW_BYTES, bytes_of


class ReadAhead:
    def __init__(self, read: Callable[[LeftOut], Iterator[Rows]]) -> None:
        self.left_out = LeftOut()
        self._unread, self._read, self._room = read(self.left_out), deque[Rows](), WINDOW_BYTES

    def advance(self) -> None:
        if self._room > 0 and (rows := next(self._unread, None)) is not None:
            self._read.append(rows)
            self._room -= bytes_of(rows)

    def pieces(self) -> Iterator[Rows]:
        while self._read:
            yield self._read.popleft()
        yield from self._unread
