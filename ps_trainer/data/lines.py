"""Streams the lines of a split through a format's tokenizer, a block at a time."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from ps_trainer.data.cells import BLOCK_ROWS, CELL, MAX_LINE_BYTES, ROW, Block, Fault
from ps_trainer.data.intrinsics import PADDING
from ps_trainer.data.source import Source

BLOCK_BYTES = 512 << 10  # the text and its cells should stay in the CPU's cache
_NOTHING_MORE = 1 << 62

Tokenizer = Callable[[np.ndarray, int, int, int, np.ndarray, np.ndarray, Any], tuple[int, int]]
"""`(text, at, stop, known, cells, rows, layout)` to where it stopped and how many rows it filled.

`text[at:stop]` is whole lines. No line feed follows before `known`, which matters to a row of several lines.
"""


def next_line(source: Source, position: int) -> int:
    """The first start of a line at or after a position."""
    at = position - 1
    while piece := source.read_at(at, 8192):
        if b"\n" in piece:
            return at + piece.index(b"\n") + 1
        at += len(piece)
    return at


def scan(
    source: Source,
    tokenize: Tokenizer,
    layout: Any,
    first_row: int | None = None,
    next_row: Callable[[Source, int], int] = next_line,
) -> Iterator[Block]:
    """Neighbouring splits find the same boundary by `next_row`, so each row belongs to exactly one."""
    split, start = source.split, source.text_start if first_row is None else first_row
    if split.start:
        start = max(start, next_row(source, split.start))
    stop = next_row(source, split.stop) if split.stop < split.file_size else _NOTHING_MORE
    window = _Window(source, start, stop)
    lines = 0
    while window.refill():
        at, whole = 0, window.buffer.rfind(b"\n", 0, window.size) + 1
        known = _NOTHING_MORE if window.ended else window.size
        while at < whole:
            at, count = tokenize(window.text, at, whole, known, window.cells, window.rows, layout)
            if not count:
                break
            rows = window.rows[:count]
            first_line = partial(_line_number, source, start, lines)
            lines += count + int(rows["breaks"].sum())
            yield Block(window.text, window.cells[: rows[-1]["cells_stop"]], rows, first_line)
        if at:
            window.drop(at)
        elif not window.grow():
            rows = np.zeros(1, ROW)
            rows["fault"] = Fault.LONG_LINE
            yield Block(window.text, window.cells[:0], rows, partial(_line_number, source, start, lines))
            lines += 1
            window.drop_line()


def _line_number(source: Source, start: int, lines: int) -> int:
    return source.lines_before(start) + lines + 1


class _Window:
    """The part of a split that is in memory. It grows only for a line that does not fit."""

    def __init__(self, source: Source, start: int, stop: int) -> None:
        self._stream: Any = source.stream
        self._unread, self.size, self.ended = max(stop - start, 0), 0, False
        if source.stream.seekable():
            source.stream.seek(start)
            self._allocate(min(BLOCK_BYTES, source.split.file_size + 1))
        else:
            source.stream.read(start)
            self._allocate(BLOCK_BYTES)

    def refill(self) -> bool:
        """Whether there is anything left. The last line gets its line feed."""
        if not self.ended:
            room = memoryview(self.buffer)[self.size : min(self._capacity, self.size + self._unread)]
            count = self._stream.readinto(room)
            self.size, self._unread = self.size + count, self._unread - count
            self.ended = self.size < self._capacity
            if self.ended and self.size and self.buffer[self.size - 1] != ord("\n"):
                self.buffer[self.size] = ord("\n")
                self.size += 1
        return self.size > 0

    def drop(self, count: int) -> None:
        self.size -= count
        self.text[: self.size] = self.text[count : count + self.size]

    def drop_line(self) -> None:
        while self.refill():
            end = self.buffer.find(b"\n", 0, self.size) + 1
            self.drop(end or self.size)
            if end:
                return

    def grow(self) -> bool:
        if self._capacity >= MAX_LINE_BYTES:
            return False
        content = self.buffer[: self.size]
        self._allocate(min(2 * self._capacity, MAX_LINE_BYTES))
        self.buffer[: self.size] = content
        return True

    def _allocate(self, capacity: int) -> None:
        self._capacity, self.buffer = capacity, bytearray(capacity + PADDING)
        self.text = np.frombuffer(self.buffer, np.uint8)
        self.cells, self.rows = np.empty(capacity // 2 + 1, CELL), np.empty(BLOCK_ROWS, ROW)
