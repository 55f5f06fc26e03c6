"""JSON Lines: one object on each line, whose values are scalars or lists of them.

pyarrow's reader would round ids past 2^63, and give up a whole block for one bad line.
"""

import json
import re
from collections.abc import Collection
from contextlib import suppress
from functools import partial

import numpy as np

from ps_trainer.data.cells.block import CELL, NUMERIC, ROW, TEXT, UNUSED, Block, Fault, add_cell, end_row
from ps_trainer.data.cells.escapes import BACKSLASH, put_utf8, read_escape
from ps_trainer.data.cells.intrinsics import PADDING, byte, int64, padded, word
from ps_trainer.data.cells.numbers import COLON, as_words, first_bytes, put_nan, read_digits
from ps_trainer.data.features.columns import Columns
from ps_trainer.data.formats import tokens
from ps_trainer.data.formats.json_keys import refuse_misspelt
from ps_trainer.data.formats.lines import Parser, scan
from ps_trainer.data.formats.tokens import NEWLINE, QUOTE, RETURN, SPACE, TAB, find, skip_spaces
from ps_trainer.data.sources.source import Source
from ps_trainer.errors import UserError
from ps_trainer.kernels import called, inlined, kernel

_OPEN, _CLOSE, _OPEN_LIST, _CLOSE_LIST, _COMMA = b"{}[],"
_NULL, _NAN, _TRUE, _FALSE = as_words(b"null", b"NaN", b"true", b"false")
_IN_NUMBERS = np.isin(np.arange(256), list(b"0123456789+-.eE"))
_LINE = re.compile(r'\[?\s*\{\s*("|\}|$)|\[$')


def likeness(line: str, wanted: Collection[str]) -> float:
    return 1e3 if _LINE.match(line) else 0


def names(source: Source) -> list[str]:
    return _keys(source, None)


def parser(source: Source, columns: Columns) -> Parser:
    keys = _keys(source, 5)
    if not columns.index.keys() <= set(keys):
        keys = _keys(source, 200)
    table = tokens.name_table_as_spelt(source, columns, keys)
    refuse_misspelt(source, columns, keys)
    return partial(scan, _tokenize, table)


def block_of(lines: bytes, count: int, table: np.ndarray) -> Block:
    """Tokenizes `count` whole lines that are in memory. `table` is the columns' name table."""
    text, cells, rows = padded(lines), np.empty(len(lines) // 2 + 1, CELL), np.empty(count, ROW)
    _tokenize(text, PADDING, PADDING + len(lines), 0, cells, rows, table)
    return Block(text, cells[: rows["cells_stop"][-1] if count else 0], rows, lambda: 1)


def _keys(source: Source, limit: int | None) -> list[str]:
    """Lists the keys of the first lines, except keys that hold objects."""
    lines = [line.strip() for _, line in source.head_lines(limit)]
    if lines and (lines[0].startswith(b"[") or lines[0] == b"{"):
        raise UserError(f"{source.name}: is one JSON document; put one object on each line: jq -c '.[]' FILE")
    is_plain: dict[str, bool] = {}
    for line in lines:
        with suppress(ValueError, AttributeError, RecursionError):
            for key, value in json.loads(line).items():
                is_nested = dict in map(type, value if isinstance(value, list) else [value])
                is_plain[key] = is_plain.get(key, key.isprintable()) and not is_nested
    return [key for key in is_plain if is_plain[key]]


@kernel
def _tokenize(
    text: np.ndarray, at: int, stop: int, known: int, cells: np.ndarray, rows: np.ndarray, table: np.ndarray
) -> tuple[int, int]:
    filled = count = int64(0)
    while at < stop and filled < len(rows):
        start, end = at, tokens.line_end(text, at)  # first, since undoing an escape may write a line feed
        at = skip_spaces(text, tokens.skip_bom(text, at))
        at, count, fault, column = _object(text, at, cells, count, table)
        end_row(rows[filled], count, fault, column, at if at < end else max(at - 20, start), end)
        at, filled = end + 1, filled + 1
    return at, filled


@inlined
def _object(
    text: np.ndarray, at: int, cells: np.ndarray, count: int, table: np.ndarray
) -> tuple[int, int, Fault, int]:
    if byte(text, at) != _OPEN:
        return at, count, Fault.BLANK if byte(text, at) == NEWLINE else Fault.NOT_JSON, 0
    at = skip_spaces(text, at + 1)
    more = byte(text, at) != _CLOSE
    while more:
        stop, after = _string(text, at)
        colon = skip_spaces(text, max(after, at))
        if after < 0 or byte(text, colon) != COLON:
            return at, count, Fault.NOT_JSON, 0
        column = tokens.column_named(text, at + 1, stop, table)
        at, count, fault = _value(text, skip_spaces(text, colon + 1), cells, count, column)
        if fault != Fault.NONE:
            return at, count, fault, max(column, 0)
        more = byte(text, at) == _COMMA
        at = skip_spaces(text, at + more)
    is_whole = byte(text, at) == _CLOSE and byte(text, skip_spaces(text, at + 1)) == NEWLINE
    return at, count, Fault.NONE if is_whole else Fault.NOT_JSON, 0


@inlined
def _value(text: np.ndarray, at: int, cells: np.ndarray, count: int, column: int) -> tuple[int, int, Fault]:
    """Adds a cell for each scalar, however deep in lists. Returns the position after the value."""
    depth = 0
    while True:
        while byte(text, at) == _OPEN_LIST:
            at, depth = skip_spaces(text, at + 1), depth + 1
        start = stop = after = at
        if byte(text, at) == QUOTE:
            start, (stop, after) = at + 1, _string(text, at)
            if depth and start == stop and after >= 0:  # a blank cell keeps the place of an empty text
                text[at], start = SPACE, at
        elif byte(text, at) == _OPEN:
            if column != UNUSED:
                return at, count, Fault.NESTED
            after = _skip_object(text, at)
        elif not depth or byte(text, at) != _CLOSE_LIST:
            stop, after = _literal(text, at, column != UNUSED)
            if depth and stop < after:  # a null keeps its place in a list
                count = add_cell(cells, count, column, start, put_nan(text, start), NUMERIC)
        if after < 0:
            return at, count, Fault.NOT_JSON
        count = add_cell(cells, count, column, start, stop, TEXT)
        at = skip_spaces(text, after)
        while depth and byte(text, at) == _CLOSE_LIST:
            at, depth = skip_spaces(text, at + 1), depth - 1
        if not depth:
            return at, count, Fault.NONE
        if byte(text, at) != _COMMA:
            return at, count, Fault.NOT_JSON
        at = skip_spaces(text, at + 1)


@inlined
def _literal(text: np.ndarray, at: int, is_read: bool) -> tuple[int, int]:
    """Reads a number, true, false or null. Returns where its text stops, and the position after it or -1.

    The text of null is empty, as is that of the NaN which Python writes.
    """
    end = find(text, at, (_COMMA, _CLOSE, _CLOSE_LIST, SPACE, NEWLINE, TAB, RETURN))
    if end > at and (not is_read or read_digits(text, at, end)[1] or _is_numeral(text, at, end)):
        return end, end
    spelling = first_bytes(word(text, at), min(end - at, 7))
    if spelling in (_NULL, _NAN):
        return at, end
    return end, end if spelling in (_TRUE, _FALSE) else -1


@inlined
def _is_numeral(text: np.ndarray, at: int, stop: int) -> bool:
    while at < stop and _IN_NUMBERS[byte(text, at)]:
        at += 1
    return at == stop


@inlined
def _string(text: np.ndarray, at: int) -> tuple[int, int]:
    """Undoes a string's escapes in place. Returns where its text stops, and the position after it or -1."""
    if byte(text, at) != QUOTE:
        return at, -1
    end = find(text, at + 1, (QUOTE, BACKSLASH, NEWLINE))
    return (end, end + 1) if byte(text, end) == QUOTE else _unescape(text, end)


@called
def _unescape(text: np.ndarray, at: int) -> tuple[int, int]:
    end = at
    while byte(text, at) != QUOTE:
        if byte(text, at) == NEWLINE:
            return end, -1
        if byte(text, at) != BACKSLASH:
            text[end] = byte(text, at)
            at, end = at + 1, end + 1
            continue
        point, at = read_escape(text, at)
        if point < 0:
            return end, -1
        end = put_utf8(text, end, point)
    return end, at + 1


@called
def _skip_object(text: np.ndarray, at: int) -> int:
    """Returns the position after a nested object, or -1 if it does not end on this line."""
    depth = 0
    while at >= 0:
        at = find(text, at, (_OPEN, _CLOSE, QUOTE, NEWLINE))
        if byte(text, at) == _OPEN or byte(text, at) == _CLOSE:
            at, depth = at + 1, depth + (1 if byte(text, at) == _OPEN else -1)
            if not depth:
                break
        else:
            at = _string(text, at)[1]
    return at
