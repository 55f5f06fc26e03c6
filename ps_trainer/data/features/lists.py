"""Cuts a cell that holds a printed list into its items.

That is `[3, 7]` and `['a', 'b']` from pandas, `[3 7]` from NumPy, `[a, b]` from DuckDB and Spark, JSON, and
the same in round or curly brackets. Lists inside lists are flattened.
"""

import numpy as np

from ps_trainer.data.cells.block import CELL, NUMERIC, TEXT, Block, Fault, add_cell
from ps_trainer.data.cells.escapes import BACKSLASH, put_utf8, read_escape, read_hex
from ps_trainer.data.cells.ids import is_space, trim
from ps_trainer.data.cells.intrinsics import byte, distance, int64
from ps_trainer.data.cells.numbers import COLON, DOT, as_words, is_nan, parse_number, put_nan, which_word
from ps_trainer.data.cells.spellings import is_list
from ps_trainer.kernels import called, inlined, kernel

NO_LISTS, SQUARE_LISTS, ALL_LISTS = range(3)  # which brackets make a list in a column
_COMMA, _ROUND = b",("
_DEPTH = np.isin(np.arange(256), list(b"[({")).astype(np.int64) - np.isin(np.arange(256), list(b"])}"))
_IS_QUOTE = np.isin(np.arange(256), list(b"'\""))
_NO_ITEMS = as_words(b"...", b"none", b"null", b"nan", b"<na>")  # the first stands for items not printed
_NUMPY = as_words(b"np.")


def split_lists(block: Block, has_lists: np.ndarray) -> Block:
    """Returns a copy of a block with a cell for each item. `has_lists` is uint8, by column."""
    own = block.cells[has_lists[block.cells["column"]] != NO_LISTS]
    items = np.empty(len(block.cells) + int((own["stop"] - own["start"]).sum()) // 2, CELL)
    text, rows = block.text.copy(), block.rows.copy()
    return block._replace(
        text=text, cells=items[: _split(text, block.cells, rows, has_lists, items)], rows=rows
    )


@kernel
def _split(
    text: np.ndarray, cells: np.ndarray, rows: np.ndarray, has_lists: np.ndarray, items: np.ndarray
) -> int:
    first = count = int64(0)
    for row in rows:
        for cell in cells[first : row.cells_stop]:
            start, stop = int64(cell.start), int64(cell.stop)
            if has_lists[cell.column] and cell.kind == TEXT:
                start, stop = trim(text, start, stop)
                is_enclosed = start < stop and _DEPTH[byte(text, start)] > 0 > _DEPTH[byte(text, stop - 1)]
                if is_enclosed and (has_lists[cell.column] == ALL_LISTS or is_list(text, start, stop)):
                    count, fault = _add_items(text, start + 1, stop - 1, int64(cell.column), items, count)
                    if fault != Fault.NONE and row.fault == Fault.NONE:
                        row.fault, row.detail, row.start, row.stop = fault, cell.column, start, stop
                    continue
                if is_nan(text, start, stop, TEXT):  # pandas' word for a missing list
                    count = add_cell(items, count, cell.column, start, stop, NUMERIC)
                    continue
            item, count = items[count], count + 1  # even an empty cell, which may be a gap in a typed list
            item.start, item.stop, item.column, item.kind = start, stop, cell.column, cell.kind
        first, row.cells_stop = int64(row.cells_stop), count
    return count


@called
def _add_items(
    text: np.ndarray, at: int, stop: int, column: int, items: np.ndarray, count: int
) -> tuple[int, Fault]:
    by_spaces = byte(text, at - 1) != ord("{") and _is_cut_by_spaces(text, at, stop)
    while at < stop:
        value, start, end = byte(text, at), at, at
        if is_space(value) or value == _COMMA or _DEPTH[value]:
            at += 1
            continue
        if which_word(text, at, at + 3, _NUMPY) >= 0 and distance(text, at, (_ROUND,)) < min(stop - at, 12):
            at += distance(text, at, (_ROUND,))  # the name in `np.int64(7)` is no part of the value
            continue
        if _IS_QUOTE[value]:
            at, end = _unquote(text, at, stop)
            if at > stop:
                return count, Fault.OPEN_LIST
            if end == start:  # a blank cell keeps the place of an empty text
                text[start], end = ord(" "), start + 1
        if not _IS_QUOTE[value] or byte(text, at) == COLON:  # after a quoted name, a colon brings its weight
            at, end = _move_bare(text, at, stop, end, by_spaces)
        special = -1 if _IS_QUOTE[value] else which_word(text, start, end, _NO_ITEMS)
        if special == 0:
            return count, Fault.CUT_LIST
        if special > 0:
            count = add_cell(items, count, column, start, put_nan(text, start), NUMERIC)
        else:
            is_whole = by_spaces and not _IS_QUOTE[value] and byte(text, end - 1) == DOT  # NumPy's `7.`
            count = add_cell(items, count, column, start, end - is_whole, TEXT)
    return count, Fault.NONE


@inlined
def _is_cut_by_spaces(text: np.ndarray, at: int, stop: int) -> bool:
    """NumPy writes no commas, and quotes all text. So `[3 7]` is two items, but `[New York]` is one."""
    start, all_numbers, has_quotes = at, True, False
    for end in range(at, stop + 1):
        value = byte(text, end)
        if value == _COMMA:
            return False
        if is_space(value) or _DEPTH[value]:
            if start < end and which_word(text, start, end, _NO_ITEMS) < 0:
                all_numbers &= not np.isnan(parse_number(text, start, end))
                has_quotes |= _IS_QUOTE[byte(text, start)]
            start = end + 1
    return all_numbers or has_quotes


@inlined
def _move_bare(text: np.ndarray, at: int, stop: int, end: int, by_spaces: bool) -> tuple[int, int]:
    """Moves an item without quotes to `end`. Returns the position after it, and where its text now stops."""
    depth, start = 0, end
    while at < stop:
        value = byte(text, at)
        depth += _DEPTH[value]
        if depth < 0 or (value == _COMMA and not depth) or (by_spaces and is_space(value)):
            break
        text[end] = value
        at, end = at + 1, end + 1
    return at, trim(text, start, end)[1]


@inlined
def _unquote(text: np.ndarray, at: int, stop: int) -> tuple[int, int]:
    """Undoes quotes and escapes in place. Returns the position after the item, and where its text stops."""
    quote, end, at = byte(text, at), at, at + 1
    while at < stop and byte(text, at) != quote:
        point, after = -1, at
        if byte(text, at) == BACKSLASH:
            point, after = read_escape(text, at)
            if byte(text, at + 1) == ord("x"):
                point, after = read_hex(text, at + 2, 2), at + 4
            elif byte(text, at + 1) == ord("U"):
                high, low = read_hex(text, at + 2, 4), read_hex(text, at + 6, 4)
                point, after = high << 16 | low if high <= 0x10 else -1, at + 10
            elif byte(text, at + 1) == quote:
                point = quote
        if point >= 0:
            at, end = after, put_utf8(text, end, point)
        else:
            text[end] = byte(text, at)
            at, end = at + 1, end + 1
    return at + 1, end
