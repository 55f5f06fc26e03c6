"""Converts cells to numbers and ids. Every format goes through this code, which is why they all agree."""

from typing import NamedTuple

import numpy as np

from ps_trainer.data.cells.block import MAX_ROW_IDS, ROUNDED, SIGNED, TEXT, UNUSED, WEIGHTED, Block, Fault
from ps_trainer.data.cells.ids import (
    AS_NUMBER,
    AS_TEXT,
    BY_VALUE,
    is_plain_number,
    is_tenth,
    read_id,
    read_typed_id,
    reads_values,
    trim,
    xxh64,
)
from ps_trainer.data.cells.intrinsics import byte, int64, out_of_line, word
from ps_trainer.data.cells.numbers import first_bytes, is_nan, read_number
from ps_trainer.data.cells.spellings import NARROW_FLOAT, is_list, spelling_of
from ps_trainer.data.cells.utf8 import may_compose
from ps_trainer.data.features.columns import CLASS, FEATURE, GRADE, ONE_ID, ONE_NUMBER, WEIGHT, Columns
from ps_trainer.data.features.composing import blame_original, composed
from ps_trainer.data.features.lists import split_lists
from ps_trainer.data.rows import NO_VALUE
from ps_trainer.kernels import called, inlined, kernel

_BETWEEN_NUMBERS = np.isin(np.arange(256), list(b" \t\r\n,;|[]"))
_GAP, _SPACE = np.uint64(NO_VALUE), np.uint64(ord(" "))
# What a column of ids by value may turn out to hold, as bits.
HAS_LIST, MAY_COMPOSE, HAS_TENTH = 1, 2, 4


class Values(NamedTuple):
    """The good rows of a block, column by column as `Columns` places them."""

    numbers: np.ndarray  # float32 [rows, width]; NaN where a cell is empty
    ids: np.ndarray
    id_weights: np.ndarray | None
    offsets: np.ndarray  # [rows * fields + 1]
    spellings: np.ndarray  # for each column, a doubtful spelling that one of its ids had, or PLAIN
    findings: np.ndarray  # for each column, the bits of what it holds


class _CellSource(NamedTuple):
    text: np.ndarray
    cells: np.ndarray
    columns: np.ndarray
    missing_words: np.ndarray  # their hashes
    missing_numbers: np.ndarray
    missing_ids: np.ndarray  # for each type, the ids of those words, if ids go by value


class _RowBuffers(NamedTuple):
    numbers: np.ndarray  # flat
    ids: np.ndarray
    weights: np.ndarray
    fields: np.ndarray  # the field of each id
    filled: np.ndarray  # how many numbers each column has had in this row
    spellings: np.ndarray
    findings: np.ndarray


def convert(block: Block, columns: Columns) -> Values:
    """Converts a block's good rows, and sets the fault of each row that turns out to be bad.

    Lists that the config does not announce, and text that is not composed, are rare. So a block is first
    converted as it is, and only converted again if it has those.
    """
    faults, items = block.rows["fault"].copy(), block
    if not columns.expects_lists:
        values = _convert_block(block, columns)
        if not values.findings.any():
            return values
    if columns.expects_lists or (values.findings & HAS_LIST).any():
        block.rows["fault"] = faults
        items = split_lists(block, columns.has_lists)
        faults, values = items.rows["fault"].copy(), _convert_block(items, columns)
    is_doubtful = values.findings & MAY_COMPOSE > 0
    if is_doubtful.any() and (copy := composed(items, is_doubtful)):
        copy.rows["fault"] = faults
        values = _convert_block(copy, columns)
        blame_original(items, copy)
        items = copy
    for name in "fault", "detail", "start", "stop", "kind":
        block.rows[name] = items.rows[name]
    return values


def _convert_block(block: Block, columns: Columns) -> Values:
    fields, width = len(columns.id_names), columns.width
    room = len(block.cells)
    if columns.cuts_ids:
        size = int((block.cells["stop"] - block.cells["start"]).sum())
        room += size if columns.table["keeps_gaps"].any() else size // 2  # a gap takes only its separator
    # Numba finds the type of a plain tuple much faster than that of a named one.
    missing = columns.missing_words, columns.missing_numbers, columns.missing_ids
    inputs = block.text, block.cells, columns.table, *missing
    outputs = numbers, ids, weights, *_ = (
        np.empty(len(block.rows) * width, np.float32),
        np.empty(2 * room, np.uint64),  # twice the room, because sorting a row's ids copies them
        np.empty(2 * room, np.float32),
        np.empty(room, np.uint32),
        np.zeros(len(columns.table), np.uint32),
        np.zeros(len(columns.table), np.uint8),
        np.zeros(len(columns.table), np.uint8),
    )
    offsets = np.zeros(len(block.rows) * fields + 1, np.int64)
    rows = _convert(block.rows, width, fields, offsets, inputs, outputs)
    count = offsets[rows * fields]
    return Values(
        numbers[: rows * width].reshape(rows, width),
        ids[:count],
        weights[:count] if (weights[:count] != 1).any() else None,
        offsets[: rows * fields + 1],
        *outputs[-2:],
    )


@kernel
def _convert(
    rows: np.ndarray, width: int, fields: int, offsets: np.ndarray, inputs: tuple, outputs: tuple
) -> int:
    given, output = _CellSource(*inputs), _RowBuffers(*outputs)
    good = first = int64(0)
    for row in rows:
        at, stop = first, int64(row.cells_stop)
        base, count = good * width, offsets[good * fields]
        while at < stop and row.fault == Fault.NONE:
            at, count = _read_simple_cells(inputs[:3], at, stop, base, count, output)
            if at < stop:
                count = _read_cell(given, given.cells[at], row, base, count, output)
                at += 1
        if count - offsets[good * fields] > MAX_ROW_IDS:
            row.fault = Fault.MANY_IDS
        fault, column = _close_numbers(given.columns, base, output)
        if row.fault == Fault.NONE and fault != Fault.NONE:
            _blame(row, fault, column, given.cells, first)
        if row.fault == Fault.NONE:
            _group_ids(offsets, good * fields, fields, count, output)
            good += 1
        first = stop
    return good


@called
def _read_simple_cells(
    source: tuple, first: int, stop: int, base: int, count: int, output: _RowBuffers
) -> tuple[int, int]:
    """Reads cells for as long as each is exactly one good value. Reading spends nearly all its time here."""
    out_of_line()
    text, cells, columns = source  # only these, since each array adds to the cost of the call
    for at in range(first, stop):
        cell = cells[np.uintp(at)]
        column, start, end, kind = columns[cell.column], int64(cell.start), int64(cell.stop), cell.kind
        if column.shortcut == ONE_ID:
            value, weight, fault = read_id(text, start, end, kind, int64(column.rule))
            if fault != Fault.NONE:
                return at, count
            count = _add_id(value, weight, column, count, output)
        elif column.shortcut == ONE_NUMBER:
            number, fault = read_number(text, start, end, kind)
            if fault != Fault.NONE:
                return at, count
            _add_number(number, column, cell.column, base, output)
        else:
            return at, count
    return stop, count


@called
def _read_cell(
    given: _CellSource, cell: np.record, row: np.record, base: int, count: int, output: _RowBuffers
) -> int:
    """Reads any cell: one with several values, padded, missing, both a number and an id, or bad."""
    out_of_line()
    text, column = given.text, given.columns[cell.column]
    at, end, kind, is_last = int64(cell.start), int64(cell.stop), cell.kind, False
    rule = int64(column.rule)
    if rule >= BY_VALUE and kind == TEXT:
        output.findings[cell.column] |= _findings(text, at, end, rule)
    while not is_last:
        start, stop, at = at, end, end
        if kind < SIGNED and column.in_pieces:
            stop, at = _piece_end(text, start, end, column)
        is_last, is_piece = stop == end, start > cell.start or stop < end
        if kind == TEXT:
            start, stop = trim(text, start, stop)
        if start == stop:
            # Spaces may come in runs, but between two other separators an item is missing.
            if not is_piece or (column.separator_size and column.separator != _SPACE):
                count = _add_gap(column, cell.column, base, count, output)
            continue
        if len(given.missing_words) and _is_missing_word(given, start, stop, int64(kind), column):
            count = _add_gap(column, cell.column, base, count, output)
            continue
        fault, is_missing = Fault.NONE, is_nan(text, start, stop, kind)
        if column.place != UNUSED:
            number, fault = read_number(text, start, stop, kind)
            _add_number(number, column, cell.column, base, output)
            if is_missing:
                count = _add_id(_GAP, 1.0, column, count, output) if column.keeps_gaps else count
                continue
        # As the text of an id, `nan` is a word like any other, unless the column's rule says otherwise.
        is_missing &= (column.type > AS_TEXT or reads_values(rule)) if kind == TEXT else kind != WEIGHTED
        if is_missing and column.keeps_gaps:
            count = _add_id(_GAP, 1.0, column, count, output)
        if column.field != UNUSED and fault == Fault.NONE and not is_missing:
            id_stop, factor = stop, 1.0
            if column.weight_separator and kind == TEXT:
                id_stop, factor, fault = _cut_weight(text, start, stop, column.weight_separator)
            value, weight, id_fault = read_id(text, start, id_stop, int64(kind), rule)
            if id_fault != Fault.NONE or column.type > AS_TEXT:
                value, weight, id_fault = read_typed_id(text, start, id_stop, int64(kind), rule)
            is_bare = id_fault == Fault.NONE and id_stop == stop and kind != WEIGHTED
            if (
                is_bare
                and rule >= BY_VALUE
                and column.place == UNUSED
                and _is_missing_id(given, value, column)
            ):
                count = _add_gap(column, cell.column, base, count, output)
                continue
            count = _add_id(value, weight * factor, column, count, output)
            if id_fault == Fault.SPELLING:
                spelling = NARROW_FLOAT if kind == ROUNDED else spelling_of(text, start, id_stop)
                output.spellings[cell.column] = spelling
            elif fault == Fault.NONE:
                fault = id_fault
        if fault != Fault.NONE:
            row.fault, row.detail, row.start, row.stop, row.kind = fault, cell.column, start, stop, kind
            break
    return count


@inlined
def _findings(text: np.ndarray, start: int, stop: int, rule: int) -> int:
    start, stop = trim(text, start, stop)
    has_list = reads_values(rule) and is_list(text, start, stop)
    has_tenth = rule == BY_VALUE and is_tenth(text, stop)
    return HAS_LIST * has_list | MAY_COMPOSE * may_compose(text, start, stop) | HAS_TENTH * has_tenth


@inlined
def _is_missing_id(given: _CellSource, value: int, column: np.record) -> bool:
    is_missing = False
    for at in range(given.missing_ids.shape[1]):
        is_missing |= value == given.missing_ids[column.type, at]
    return is_missing


@called
def _is_missing_word(given: _CellSource, start: int, stop: int, kind: int, column: np.record) -> bool:
    """A number matches by its value, so that `-1`, `-1.0` and a stored -1 are all missing, or none is."""
    text = given.text
    if kind < SIGNED and xxh64(text, start, stop) in given.missing_words:
        return True
    if not len(given.missing_numbers):
        return False
    is_id = column.place == UNUSED
    # As ids, `007` and `1e3` are texts, and not the numbers that they look like.
    is_text = kind == WEIGHTED or (kind < SIGNED and not is_plain_number(text, start, stop))
    if is_id and is_text and (column.type != AS_NUMBER or kind == WEIGHTED):
        return False
    number = read_number(text, start, stop, kind)[0]
    is_exact = is_id and kind != ROUNDED
    for missing in given.missing_numbers:
        if number == missing or (not is_exact and np.float32(number) == np.float32(missing)):
            return True
    return False


@inlined
def _add_gap(column: np.record, index: int, base: int, count: int, output: _RowBuffers) -> int:
    """Keeps the place of a missing item, among several numbers or in a sequence."""
    if column.size > 1 and output.filled[index] < column.size:
        _add_number(np.nan, column, index, base, output)
    return _add_id(_GAP, 1.0, column, count, output) if column.keeps_gaps else count


@inlined
def _piece_end(text: np.ndarray, at: int, stop: int, column: np.record) -> tuple[int, int]:
    """In a cell of several values, finds where the value at `at` stops and where the next starts."""
    size = int64(column.separator_size)
    while at < stop:
        if not size:
            if _BETWEEN_NUMBERS[byte(text, at)]:
                return at, at + 1
        elif first_bytes(word(text, at), size) == column.separator and at + size <= stop:
            return at, at + size
        at += 1
    return stop, stop


@inlined
def _cut_weight(text: np.ndarray, start: int, stop: int, separator: int) -> tuple[int, float, Fault]:
    """Finds where the id of `id:weight` stops, and reads the weight. Without a separator it is 1."""
    at = stop - 1
    while at >= start and byte(text, at) != separator:
        at -= 1
    if at < start:
        return stop, 1.0, Fault.NONE
    weight, fault = read_number(text, trim(text, at + 1, stop)[0], stop, TEXT)
    end = trim(text, start, at)[1]
    return end, weight, Fault.NONE if fault == Fault.NONE and at > start else Fault.ID_WEIGHT


@inlined
def _add_id(value: int, weight: float, column: np.record, count: int, output: _RowBuffers) -> int:
    place = np.uintp(count)
    output.ids[place], output.weights[place], output.fields[place] = value, weight, column.field
    return count + 1


@inlined
def _add_number(number: float, column: np.record, index: int, base: int, output: _RowBuffers) -> None:
    filled = output.filled[index]
    if filled < column.size:
        output.numbers[np.uintp(base + column.place + filled)] = number
    output.filled[index] = filled + 1


@inlined
def _close_numbers(columns: np.ndarray, base: int, output: _RowBuffers) -> tuple[Fault, int]:
    """Checks the labels, makes unknowns NaN, and clears `filled`. Returns the first column at fault."""
    first_fault, at_fault, numbers = Fault.NONE, 0, output.numbers
    is_repeat = _is_repeat(columns, base, output)
    for index in range(len(columns)):
        column = columns[index]
        if column.place == UNUSED:
            break  # the columns of numbers come first
        fault, place, filled = Fault.NONE, base + column.place, output.filled[index]
        output.filled[index] = 0
        # A row that comes again for a late label may lack the others, even the one that it is given.
        is_awaited = column.is_late and filled == 1 and numbers[place] == 1
        if column.given != UNUSED and not numbers[base + column.given] > 0 and not is_awaited:
            numbers[place] = np.nan
        elif not filled or (filled == 1 and np.isnan(numbers[place])):
            may_be_empty = column.role == FEATURE or column.optional or (is_repeat and column.role != WEIGHT)
            fault = Fault.NONE if may_be_empty else Fault.EMPTY
            for offset in range(column.size):
                numbers[place + offset] = np.nan
        elif filled != column.size:
            fault = Fault.NUMBER_COUNT
        elif column.role == CLASS:
            fault = Fault.NONE if (numbers[place] == 0) | (abs(numbers[place]) == 1) else Fault.LABEL
        elif column.role == GRADE:
            fault = Fault.NONE if numbers[place] >= 0 or numbers[place] == -1 else Fault.GRADE
        elif column.role == WEIGHT and numbers[place] < 0:
            fault = Fault.NEGATIVE_WEIGHT
        if fault != Fault.NONE and first_fault == Fault.NONE:
            first_fault, at_fault = fault, index
    return first_fault, at_fault


@inlined
def _is_repeat(columns: np.ndarray, base: int, output: _RowBuffers) -> bool:
    """Whether a late label is 1. The labels are the first columns."""
    for index in range(len(columns)):
        column = columns[index]
        if column.role == FEATURE:
            break
        if column.is_late and output.filled[index] == 1 and output.numbers[base + column.place] == 1:
            return True
    return False


@inlined
def _blame(row: np.record, fault: Fault, column: int, cells: np.ndarray, first: int) -> None:
    row.fault, row.detail = fault, column
    for at in range(first, row.cells_stop):
        if cells[at].column == column:
            row.start, row.stop, row.kind = cells[at].start, cells[at].stop, cells[at].kind


@called
def _group_ids(offsets: np.ndarray, cell: int, fields: int, stop: int, output: _RowBuffers) -> None:
    """Sorts a row's ids by field, stably, and fills in the row's offsets, which must be zero until then."""
    out_of_line()
    ids, weights, start, ends = output.ids, output.weights, offsets[cell], offsets[cell + 1 :]
    in_order, previous = True, np.uint32(0)
    for at in range(start, stop):
        field = output.fields[np.uintp(at)]
        ends[field] += 1
        in_order, previous = in_order & (field >= previous), field
    end = start
    for index in range(fields):
        ends[index] = end = end + ends[index]
    if in_order:
        return
    size = stop - start
    for at in range(start, stop):
        ids[np.uintp(at + size)], weights[np.uintp(at + size)] = ids[np.uintp(at)], weights[np.uintp(at)]
    starts = offsets[cell:]
    for at in range(start, stop):
        field, copy = output.fields[np.uintp(at)], np.uintp(at + size)
        place = np.uintp(starts[field])
        ids[place], weights[place], starts[field] = ids[copy], weights[copy], starts[field] + 1
    for index in range(fields):  # the loop above moved each start on to the next field's
        starts[index], start = start, starts[index]
