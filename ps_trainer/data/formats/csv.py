"""Delimited text, with quotes as in RFC 4180: commas, tabs, semicolons, bars or Hive's \\x01."""

import re
from collections.abc import Collection, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from ps_trainer.data.cells.block import CELL, MAX_QUOTED_BYTES, TEXT, UNUSED, Block, Fault, add_cell, end_row
from ps_trainer.data.cells.intrinsics import PADDING, byte, called, distance, inlined, int64, kernel, padded
from ps_trainer.data.cells.numbers import DOT, MINUS, ZERO, parse_number
from ps_trainer.data.features.columns import Columns, loosely
from ps_trainer.data.formats.header import Header, find_header, has_decimal_commas
from ps_trainer.data.formats.lines import next_line, scan
from ps_trainer.data.formats.tokens import NEWLINE, QUOTE, RETURN, SPACE, TAB, find, line_end
from ps_trainer.data.sources.source import Source

_COMMA = ord(",")
_PLAIN, _IN_NUMBER, _IN_ID = range(3)  # a comma is just text, or the decimal mark of a number or an id
_BETWEEN_NAMES = re.compile(r'["\s]*[,;|\t\x01]["\s]*')


class _Layout(NamedTuple):
    delimiter: int
    columns: np.ndarray  # the column of each field
    commas: np.ndarray  # for each column, what a comma means
    empty_is_blank: bool  # whether a line of nothing but delimiters is blank, rather than a row


def likeness(line: str, wanted: Collection[str]) -> float:
    """Only a header line with wanted names scores, and it outweighs what any other format scores."""
    cells = _BETWEEN_NAMES.split(line.strip('"')) if not line.startswith("{") else ()
    return 1e6 if sum(cell in wanted for cell in cells) > 1 else 0


def names(source: Source) -> list[str]:
    return list(find_header(source, ()).names)


def read(source: Source, columns: Columns) -> Iterator[Block]:
    header = find_header(source, columns.names, columns.data.columns)
    found = columns.find(header.names, source.name)
    has_label = loosely(columns.data.label[0]) in map(loosely, header.names)
    layout = _Layout(ord(header.delimiter), found, _commas(source, header, found, columns), has_label)
    return scan(source, _tokenize, layout, header.first_row, partial(_next_row, layout.delimiter))


def _commas(source: Source, header: Header, found: np.ndarray, columns: Columns) -> np.ndarray:
    table = columns.table
    is_number, is_id = table["place"] != UNUSED, table["field"] != UNUSED
    is_single = (table["separator"] != _COMMA) & (table["size"] <= 1)
    telling = is_single & (is_number if is_number.any() else is_id)  # `init` reads every column as ids
    fields = np.flatnonzero((found != UNUSED) & telling[found]).tolist()
    if not has_decimal_commas(source, header, fields):
        return np.full(len(table), _PLAIN, np.int8)
    return np.select([is_single & is_number, is_single & is_id], [_IN_NUMBER, _IN_ID], _PLAIN).astype(np.int8)


def _next_row(delimiter: int, source: Source, position: int) -> int:
    """Finds the first line from a position on that is sure to start a row.

    That is a line which no quoted row reaches into, from whichever earlier line that row might start. A
    quoted row has a limited size, so only a bounded stretch of the file has to be read.
    """
    line = next_line(source, position)
    while line < source.file.size:
        start = max(line - MAX_QUOTED_BYTES, 0)
        content = source.read_at(start, line - start)
        if b'"' not in content:
            break
        content += source.read_at(line, MAX_QUOTED_BYTES) + b"\n"
        text = padded(content)[PADDING:]
        first = content.index(b"\n") + 1 if start else source.text_start
        layout = _Layout(delimiter, np.empty(0, np.int64), np.empty(0, np.int8), False)
        reach = start + _reach(text, first, line - start, len(content), np.empty(0, CELL), layout)
        if reach <= line:
            break
        line = reach
    return min(line, source.file.size)


@kernel
def _reach(text: np.ndarray, at: int, before: int, stop: int, cells: np.ndarray, layout: _Layout) -> int:
    """Returns the furthest end of any row that starts on a line before `before`."""
    reach = before
    while at < before:
        end, _, _, _, fault = _row(text, at, stop, cells, int64(0), layout)
        if fault != Fault.OPEN_QUOTE:
            reach = max(reach, end + 1)
        at = line_end(text, at) + 1
    return reach


@kernel
def _tokenize(
    text: np.ndarray, at: int, stop: int, known: int, cells: np.ndarray, rows: np.ndarray, layout: _Layout
) -> tuple[int, int]:
    filled = first = int64(0)
    while at < stop and filled < len(rows):
        end, count, fields, breaks, fault = _row(text, at, stop, cells, first, layout)
        if fault == Fault.OPEN_QUOTE:
            if end == stop and known - at < MAX_QUOTED_BYTES:
                break  # the quote may close in what has not been read yet
            end, count, breaks = line_end(text, at), first, 0  # one bad line, which swallows no others
        end_row(rows[filled], count, fault, fields, at, end)
        rows[filled].breaks = breaks
        if fault == Fault.NONE:
            _tidy(text, rows[filled], cells[first:count], layout.commas)
        at, first, filled = end + 1, count, filled + 1
    return at, filled


@called
def _row(
    text: np.ndarray, at: int, stop: int, cells: np.ndarray, count: int, layout: _Layout
) -> tuple[int, int, int, int, Fault]:
    """Reads one row. Returns its end, the new count of cells, its fields, its line breaks and its fault."""
    delimiter, limit = layout.delimiter, min(at + MAX_QUOTED_BYTES, stop)
    fields = breaks = content = 0
    while True:
        start = at = _skip_padding(text, at, delimiter)
        if byte(text, at) == QUOTE:
            start, (end, more) = at + 1, _closing_quote(text, at + 1, limit)
            if byte(text, end) != QUOTE:
                return end + 1, count, fields, breaks, Fault.OPEN_QUOTE
            at, breaks = _skip_padding(text, end + 1, delimiter), breaks + more
            if byte(text, at) != delimiter and byte(text, at) != NEWLINE:
                return at, count, fields, breaks, Fault.OPEN_QUOTE
        else:
            end = at = find(text, at, (delimiter, NEWLINE))
            while end > start and (byte(text, end - 1) == RETURN or byte(text, end - 1) == SPACE):
                end -= 1
        if fields < len(layout.columns):
            count = add_cell(cells, count, layout.columns[fields], start, end, TEXT)
        fields, content = fields + 1, content + end - start
        if byte(text, at) == NEWLINE:
            break
        at += 1
    if breaks and at >= limit:
        return at, count, fields, breaks, Fault.OPEN_QUOTE
    if not content and (layout.empty_is_blank or fields != len(layout.columns)):
        return at, count, fields, breaks, Fault.BLANK
    return at, count, fields, breaks, Fault.NONE if fields == len(layout.columns) else Fault.FIELD_COUNT


@inlined
def _skip_padding(text: np.ndarray, at: int, delimiter: int) -> int:
    while True:
        value = byte(text, at)
        if value > SPACE or value == delimiter or (value != SPACE and value != RETURN and value != TAB):
            return at
        at += 1


@inlined
def _closing_quote(text: np.ndarray, at: int, limit: int) -> tuple[int, int]:
    """Returns the closing quote, or the line feed where the search gave up, and the line breaks passed."""
    breaks = 0
    while True:
        at = find(text, at, (QUOTE, NEWLINE))
        if byte(text, at) == NEWLINE and at + 1 < limit:
            at, breaks = at + 1, breaks + 1
        elif byte(text, at) == QUOTE and byte(text, at + 1) == QUOTE:
            at += 2
        else:
            return at, breaks


@inlined
def _tidy(text: np.ndarray, row: np.record, cells: np.ndarray, commas: np.ndarray) -> None:
    """Rewrites a row's cells in place, undoing quotes and turning decimal commas into points."""
    for cell in cells:
        start, stop = int64(cell.start), int64(cell.stop)
        if byte(text, start - 1) == QUOTE:
            cell.stop = stop = _unquote(text, start, stop)
        if commas[cell.column] == _PLAIN:
            continue
        mark = start + distance(text, start, (_COMMA, DOT))
        if mark < stop and byte(text, mark) == _COMMA:
            text[mark] = DOT
            if np.isnan(parse_number(text, start, stop)):
                text[mark] = _COMMA
        elif commas[cell.column] == _IN_NUMBER and _may_be_thousands(text, start, mark, stop):
            row.fault, row.detail, row.start, row.stop = Fault.THOUSANDS, cell.column, start, stop


@inlined
def _may_be_thousands(text: np.ndarray, start: int, point: int, stop: int) -> bool:
    start += byte(text, start) == MINUS
    return stop - point == 4 and 1 <= point - start <= 3 and byte(text, start) != ZERO


@inlined
def _unquote(text: np.ndarray, at: int, stop: int) -> int:
    """Turns each doubled quote into one, and CRLF into a line feed. Returns the cell's new stop."""
    end = at = min(find(text, at, (QUOTE, RETURN)), stop)
    while at < stop:
        at += byte(text, at) == QUOTE or (byte(text, at) == RETURN and byte(text, at + 1) == NEWLINE)
        text[end] = byte(text, at)
        at, end = at + 1, end + 1
    return end
