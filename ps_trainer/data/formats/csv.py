"""Delimited text, with quotes as in RFC 4180: commas, tabs, semicolons, bars or Hive's \\x01."""

import re
from collections.abc import Collection, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from ps_trainer.data.cells.block import CELL, MAX_QUOTED_BYTES, TEXT, UNUSED, Block, Fault, add_cell, end_row
from ps_trainer.data.cells.escapes import BACKSLASH
from ps_trainer.data.cells.ids import trim
from ps_trainer.data.cells.intrinsics import PADDING, byte, distance, int64, padded, word
from ps_trainer.data.cells.numbers import DOT, MINUS, ZERO, as_words, first_bytes, parse_number
from ps_trainer.data.features.columns import Columns, loosely
from ps_trainer.data.formats.header import Header, find_header, has_decimal_commas
from ps_trainer.data.formats.lines import Parser, next_line, scan
from ps_trainer.data.formats.tokens import (
    NEWLINE,
    QUOTE,
    RETURN,
    SPACE,
    TAB,
    column_named,
    find,
    line_end,
    name_table,
    skip_bom,
)
from ps_trainer.data.formats.totals import marking_totals
from ps_trainer.data.sources.source import Source
from ps_trainer.errors import UserError
from ps_trainer.kernels import called, inlined, kernel

_COMMA = ord(",")
_PLAIN, _IN_NUMBER, _IN_ID = range(3)  # a comma is just text, or the decimal mark of a number or an id
_NOTHING, _SPACES, _ALL = range(3)  # which whitespace a cell keeps; only `data.keep` keeps any
(_COMMENT,) = as_words(b"# ")
_BETWEEN_NAMES = re.compile(r'["\s]*[,;|\t\x01]["\s]*')


class _CsvDialect(NamedTuple):
    """The kernels get this as a plain tuple, whose type Numba finds much faster."""

    delimiter: int
    escape: int  # the byte that makes a quote inside quotes plain text, besides another quote
    columns: np.ndarray  # the column of each field
    commas: np.ndarray  # for each column, what a comma means
    kept: np.ndarray  # for each column, how much of its text has to stay as it is
    empty_is_blank: bool  # whether a line of nothing but delimiters is blank, rather than a row
    name_table: np.ndarray  # from a name of the header to its first field, for a header that comes again
    first_fields: np.ndarray  # for each field of the header, the first that has the same name


def likeness(line: str, wanted: Collection[str]) -> float:
    """A header with wanted names beats every other format, and any other delimited line loses to them.

    Such lines add up, so that rows outweigh a header such as `user:token`, which looks like slot text.
    """
    cells = _BETWEEN_NAMES.split(line.strip('"')) if not line.startswith("{") else ()
    return 1e6 if sum(cell in wanted for cell in cells) > 1 else 0.4 * (len(cells) > 1)


def names(source: Source) -> list[str]:
    return list(find_header(source).names)


def parser(source: Source, columns: Columns) -> Parser:
    header = find_header(source, columns)
    found = columns.find(header.names, source.name)
    commas = _commas(source, header, found, columns)
    is_read = (columns.table["place"] != UNUSED) | (columns.table["field"] != UNUSED)
    is_kept = np.array([name in columns.data.keep for name in columns.names]) & (commas == _PLAIN)
    # A header of nothing but numbers could not be told from a row.
    names = header.names if header.is_in_file and not "".join(header.names).isdecimal() else ()
    first_fields = {name: field for field, name in reversed(list(enumerate(names)))}
    layout = _CsvDialect(
        ord(header.delimiter),
        BACKSLASH if source.data.escape else QUOTE,
        found,
        commas,
        np.where(is_kept, np.where(is_read, _SPACES, _ALL), _NOTHING).astype(np.int8),
        columns.data.labels[0].implied or loosely(columns.data.label_names[0]) in map(loosely, header.names),
        name_table(first_fields),
        np.array([first_fields[name] for name in names], np.int64),
    )
    return partial(_read, layout, header.first_row)


def _read(layout: _CsvDialect, first_row: int, source: Source) -> Iterator[Block]:
    blocks = scan(_tokenize, tuple(layout), source, first_row, partial(_next_row, layout))
    for block in marking_totals(blocks) if source.stop >= source.file.size else blocks:
        for row in np.flatnonzero(block.rows["fault"] == Fault.OTHER_HEADER)[:1]:
            raise UserError(f"{source.name} line {block.line_of(row)}: {Fault.OTHER_HEADER.words}")
        yield block


def _commas(source: Source, header: Header, found: np.ndarray, columns: Columns) -> np.ndarray:
    table = columns.table
    is_number, is_id = table["place"] != UNUSED, table["field"] != UNUSED
    is_single = (table["separator"] != _COMMA) & (table["size"] <= 1)
    telling = is_single & (is_number if is_number.any() else is_id)  # `init` reads every column as ids
    fields = np.flatnonzero((found != UNUSED) & telling[found]).tolist()
    if not has_decimal_commas(source, header, fields):
        return np.full(len(table), _PLAIN, np.int8)
    return np.select([is_single & is_number, is_single & is_id], [_IN_NUMBER, _IN_ID], _PLAIN).astype(np.int8)


def _next_row(layout: _CsvDialect, source: Source, position: int) -> int:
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
        no_columns = tuple(layout._replace(columns=layout.columns[:0]))
        reach = start + _reach(text, first, line - start, len(content), np.empty(0, CELL), no_columns)
        if reach <= line:
            break
        line = reach
    return min(line, source.file.size)


@kernel
def _reach(text: np.ndarray, at: int, before: int, stop: int, cells: np.ndarray, plain: tuple) -> int:
    """Returns the furthest end of any row that starts on a line before `before`."""
    reach, layout = before, _CsvDialect(*plain)
    while at < before:
        end, _, _, _, fault = _row(text, at, stop, cells, int64(0), layout)
        if fault != Fault.OPEN_QUOTE:
            reach = max(reach, end + 1)
        at = line_end(text, at) + 1
    return reach


@kernel
def _tokenize(
    text: np.ndarray, at: int, stop: int, known: int, cells: np.ndarray, rows: np.ndarray, plain: tuple
) -> tuple[int, int]:
    filled = first = int64(0)
    layout = _CsvDialect(*plain)
    while at < stop and filled < len(rows):
        end, count, fields, breaks, fault = _row(text, at, stop, cells, first, layout)
        if fault == Fault.OPEN_QUOTE:
            if end == stop and known - at < MAX_QUOTED_BYTES:
                break  # the quote may close in what has not been read yet
            end, count, breaks = line_end(text, at), first, 0  # one bad line, which swallows no others
            if layout.escape != BACKSLASH and _has_escaped_quote(text, at, end):
                fault = Fault.BACKSLASH
        elif fault == Fault.NONE:
            fault = _as_header(text, at, end, layout)
        end_row(rows[filled], count, fault, fields, at, end)
        rows[filled].breaks = breaks
        if fault == Fault.NONE:
            _tidy(text, rows[filled], cells[first:count], layout)
        at, first, filled = end + 1, count, filled + 1
    return at, filled


@called
def _row(
    text: np.ndarray, at: int, stop: int, cells: np.ndarray, count: int, layout: _CsvDialect
) -> tuple[int, int, int, int, Fault]:
    """Reads one row. Returns its end, the new count of cells, its fields, its line breaks and its fault."""
    delimiter, limit = layout.delimiter, min(at + MAX_QUOTED_BYTES, stop)
    fields = breaks = content = 0
    at = skip_bom(text, at)
    while True:
        column = layout.columns[fields] if fields < len(layout.columns) else UNUSED
        padded_start, start = at, _skip_padding(text, at, delimiter)
        at = start
        if byte(text, at) == QUOTE:
            start, (end, more) = at + 1, _closing_quote(text, at + 1, limit, layout.escape)
            if byte(text, end) != QUOTE:
                return end + 1, count, fields, breaks, Fault.OPEN_QUOTE
            at, breaks = _skip_padding(text, end + 1, delimiter), breaks + more
            if byte(text, at) != delimiter and byte(text, at) != NEWLINE:
                return at, count, fields, breaks, Fault.OPEN_QUOTE
            content += end - start
        else:
            end = at = find(text, at, (delimiter, NEWLINE))
            while end > start and (byte(text, end - 1) == RETURN or byte(text, end - 1) == SPACE):
                end -= 1
            content += end - start
            if at - padded_start > end - start and column != UNUSED and layout.kept[column]:
                start, end = padded_start, at
                while end > start and byte(text, end - 1) == RETURN and byte(text, at) == NEWLINE:
                    end -= 1
        count, fields = add_cell(cells, count, column, start, end, TEXT), fields + 1
        if byte(text, at) == NEWLINE:
            break
        at += 1
    if breaks and at >= limit:
        return at, count, fields, breaks, Fault.OPEN_QUOTE
    if not content and (layout.empty_is_blank or fields != len(layout.columns)):
        return at, count, fields, breaks, Fault.BLANK
    return at, count, fields, breaks, Fault.NONE if fields == len(layout.columns) else Fault.FIELD_COUNT


@inlined
def _as_header(text: np.ndarray, at: int, end: int, layout: _CsvDialect) -> Fault:
    """Recognizes a header repeated in joined files. Nearly every row fails this at its first field."""
    at, difference, in_order = skip_bom(text, at), 0, True
    for field in layout.first_fields:
        at = _skip_padding(text, min(at, end), layout.delimiter)
        if layout.delimiter == SPACE and first_bytes(word(text, at), 2) == _COMMENT:
            at += 2
        if byte(text, at) == QUOTE:
            start, stop = trim(text, at + 1, _closing_quote(text, at + 1, end, layout.escape)[0])
        else:
            start, stop = trim(text, at, find(text, at, (layout.delimiter, NEWLINE)))
        found = column_named(text, start, stop, layout.name_table)
        if found == UNUSED:
            return Fault.NONE
        difference, in_order = difference + found**2 - field**2, in_order and found == field
        at = find(text, stop, (layout.delimiter, NEWLINE)) + 1
    if difference or not len(layout.first_fields):
        return Fault.NONE
    return Fault.BLANK if in_order else Fault.OTHER_HEADER


@inlined
def _has_escaped_quote(text: np.ndarray, start: int, stop: int) -> bool:
    while start < stop and (byte(text, start) != BACKSLASH or byte(text, start + 1) != QUOTE):
        start += 1
    return start < stop


@inlined
def _skip_padding(text: np.ndarray, at: int, delimiter: int) -> int:
    while True:
        value = byte(text, at)
        if value > SPACE or value == delimiter or (value != SPACE and value != RETURN and value != TAB):
            return at
        at += 1


@inlined
def _closing_quote(text: np.ndarray, at: int, limit: int, escape: int) -> tuple[int, int]:
    """Returns the closing quote, or the line feed where the search gave up, and the line breaks passed."""
    breaks = 0
    while True:
        at = find(text, at, (QUOTE, NEWLINE, escape))
        if byte(text, at) == NEWLINE and at + 1 < limit:
            at, breaks = at + 1, breaks + 1
        elif _is_escape(text, at, escape):
            at += 2
        elif byte(text, at) == BACKSLASH:
            at += 1
        else:
            return at, breaks


@inlined
def _is_escape(text: np.ndarray, at: int, escape: int) -> bool:
    value, following = byte(text, at), byte(text, at + 1)
    return value in (QUOTE, escape) and following in (QUOTE, value)


@inlined
def _tidy(text: np.ndarray, row: np.record, cells: np.ndarray, layout: _CsvDialect) -> None:
    """Rewrites a row's cells in place, undoing quotes and turning decimal commas into points."""
    commas = layout.commas
    for cell in cells:
        start, stop = int64(cell.start), int64(cell.stop)
        if byte(text, start - 1) == QUOTE:
            cell.stop = stop = _unquote(text, start, stop, layout.escape, layout.kept[cell.column] == _ALL)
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
def _unquote(text: np.ndarray, at: int, stop: int, escape: int, is_exact: bool) -> int:
    """Undoes escapes, and unless `is_exact` turns CRLF into a line feed. Returns the cell's new stop."""
    end = at = min(find(text, at, (QUOTE, RETURN, escape)), stop)
    while at < stop:
        is_crlf = byte(text, at) == RETURN and byte(text, at + 1) == NEWLINE
        at += _is_escape(text, at, escape) or (is_crlf and not is_exact)
        text[end] = byte(text, at)
        at, end = at + 1, end + 1
    return end
