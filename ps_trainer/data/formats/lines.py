"""Streams the lines of a split through a format's tokenizer, a block at a time."""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from ps_trainer.data.cells.block import CELL, MAX_LINE_BYTES, ROW, Block, Fault, bad_row, rows_per_block
from ps_trainer.data.cells.intrinsics import PADDING
from ps_trainer.data.sources.source import Source
from ps_trainer.data.waste import MOST_BYTES
from ps_trainer.errors import UserError

BLOCK_BYTES = 2 << 20  # smaller blocks lose more to Python's overhead than they gain from the CPU cache
_NOTHING_MORE = 1 << 62
# The buffers of the last split are reused, since fresh ones would cost a page fault for every few rows.
_SPARE: deque[tuple[bytearray, np.ndarray]] = deque(maxlen=1)

Tokenizer = Callable[[np.ndarray, int, int, int, np.ndarray, np.ndarray, Any], tuple[int, int]]
"""A format's kernel. It takes `(text, at, stop, known, cells, rows, layout)` and fills `cells` and `rows`.

It returns where it stopped and how many rows it filled. `text[at:stop]` is whole lines, and there is no
further line feed before `known`, which matters to a row of several lines.
"""

Parser = Callable[[Source], Iterator[Block]]
"""Reads any split of one file. It holds all that was decided from the start of the file."""


def next_line(source: Source, position: int, limit: int = _NOTHING_MORE) -> int:
    """Finds the first start of a line at or after a position. The search may give up at `limit`."""
    at, size = position - 1, 8192
    while at < limit and (piece := source.read_at(at, size)):
        if b"\n" in piece:
            return at + piece.index(b"\n") + 1
        at, size = at + len(piece), min(2 * size, 1 << 20)
        if at - position > MOST_BYTES:
            raise _endless_line(source)
    return at


def _endless_line(source: Source) -> UserError:
    return UserError(
        f"{source.name}: has a line of over {MOST_BYTES >> 20} MiB, where the limit is "
        f"{MAX_LINE_BYTES >> 20} MiB; mend or remove the file"
    )


def scan(
    tokenize: Tokenizer,
    layout: Any,
    source: Source,
    first_row: int | None = None,
    next_row: Callable[[Source, int], int] = next_line,
) -> Iterator[Block]:
    """Tokenizes a split. Adjacent splits use the same `next_row` for their boundary, so share no row."""
    start = source.text_start if first_row is None else first_row
    if source.start:
        if next_line(source, source.start, source.stop) >= source.stop:
            return  # this split lies inside one line, which is read by the split in which it starts
        start = max(start, next_row(source, source.start))
    stop = next_row(source, source.stop) if source.stop < source.file.size else _NOTHING_MORE
    window = _Window(source, start, stop)
    lines = 0
    while window.refill():
        at, whole = PADDING, window.buffer.rfind(b"\n", 0, window.end) + 1
        known = _NOTHING_MORE if window.is_last else window.end
        while at < whole:
            begin = at
            at, count = tokenize(window.text, at, whole, known, window.cells, window.rows, layout)
            if not count:
                break
            rows = window.rows[:count]
            first_line = partial(_line_number, source, start, lines)
            lines += count + int(rows["breaks"].sum())
            yield Block(
                window.text, window.cells[: rows[-1]["cells_stop"]], rows, first_line, size=at - begin
            )
        if at > PADDING:
            window.drop_until(at)
        elif not window.grow():
            size = window.drop_line()
            if size > MOST_BYTES:
                raise _endless_line(source)
            yield bad_row(Fault.LONG_LINE, partial(_line_number, source, start, lines), size)
            lines += 1
    _SPARE.append(window.memory)


def _line_number(source: Source, start: int, lines: int) -> int:
    return source.lines_before(start) + lines + 1


class _Window:
    """The part of a split that is in memory, as `text[PADDING:end]`. It grows only for a long line."""

    def __init__(self, source: Source, start: int, stop: int) -> None:
        self._stream: Any = source.stream
        self.rows = np.empty(rows_per_block(source.data.row_width), ROW)
        self._unread, self.end, self.is_last = max(stop - start, 0), PADDING, False
        if source.stream.seekable():
            source.stream.seek(start)
            self._allocate(min(BLOCK_BYTES, source.file.size + 1))
        else:
            source.stream.read(start)
            self._allocate(BLOCK_BYTES)

    def refill(self) -> bool:
        """Reads more text and returns whether any is left. A last line without a line feed is given one."""
        if not self.is_last:
            count = self._stream.readinto(self.text[self.end : -PADDING][: self._unread])
            self.end, self._unread = self.end + count, self._unread - count
            self.is_last = self.end < PADDING + self._capacity
            if self.is_last and self.end > PADDING and self.buffer[self.end - 1] != ord("\n"):
                self.buffer[self.end] = ord("\n")
                self.end += 1
        return self.end > PADDING

    def drop_until(self, at: int) -> None:
        rest = self.buffer[at : self.end]
        self.end = PADDING + len(rest)
        self.buffer[PADDING : self.end] = rest

    def drop_line(self) -> int:
        """Passes over a line that does not fit, or over MOST_BYTES of it. Returns the bytes dropped."""
        size = after = 0
        while not after and size <= MOST_BYTES and self.refill():
            after = self.buffer.find(b"\n", 0, self.end) + 1
            size += (after or self.end) - PADDING
            self.drop_until(after or self.end)
        return size

    def grow(self) -> bool:
        if self._capacity >= MAX_LINE_BYTES:
            return False
        content = self.buffer[: self.end]
        self._allocate(min(2 * self._capacity, MAX_LINE_BYTES))
        self.buffer[: self.end] = content
        return True

    def _allocate(self, capacity: int) -> None:
        self._capacity, self.memory = capacity, _memory_for(capacity)
        self.buffer, self.cells = self.memory
        self.text = np.frombuffer(self.buffer, np.uint8)


def _memory_for(capacity: int) -> tuple[bytearray, np.ndarray]:
    with suppress(IndexError):
        buffer, cells = _SPARE.pop()
        if len(buffer) == capacity + 2 * PADDING:
            return buffer, cells
    return bytearray(capacity + 2 * PADDING), np.empty(capacity // 2 + 1, CELL)
