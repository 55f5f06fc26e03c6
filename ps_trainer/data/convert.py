"""Cells to numbers and ids. All formats meet here, which is why they agree."""

from typing import NamedTuple

import numpy as np

from ps_trainer.data.cells import MAX_ROW_IDS, SIGNED, TEXT, UNUSED, Block, Fault
from ps_trainer.data.columns import CLASS, FEATURE, WEIGHT, Columns
from ps_trainer.data.intrinsics import called, inlined, kernel
from ps_trainer.data.values import is_among, piece_end, read_id, read_number, trim


class Values(NamedTuple):
    """The good rows of a block, column by column as `Columns` places them."""

    numbers: np.ndarray  # float32 [rows, width]; NaN where a cell is empty
    ids: np.ndarray
    id_weights: np.ndarray | None
    offsets: np.ndarray  # [rows * fields + 1]


def convert(block: Block, columns: Columns) -> Values:
    """Also sets the fault of each row of the block that turns out to be bad."""
    fields = len(columns.id_names)
    room = len(block.cells) + (len(block.text) // 2 if columns.cuts_ids else 0)
    numbers = np.empty((len(block.rows), columns.width), np.float32)
    ids, weights = np.empty(room, np.uint64), np.empty(room, np.float32)
    offsets = np.empty(len(block.rows) * fields + 1, np.int64)
    row_room = min(room, MAX_ROW_IDS)
    scratch = _Scratch(
        np.empty(len(columns.table), np.uint32),
        np.empty(row_room, np.uint32),
        np.empty(row_room, np.uint64),
        np.empty(row_room, np.float32),
    )
    output = Values(numbers, ids, weights, offsets)
    rows = _convert(*block[:3], columns.table, columns.missing_words, fields, output, scratch)
    count = offsets[rows * fields]
    weighted = count and (weights[:count] != 1).any()
    return Values(
        numbers[:rows], ids[:count], weights[:count] if weighted else None, offsets[: rows * fields + 1]
    )


class _Scratch(NamedTuple):
    """For one row at a time."""

    filled: np.ndarray  # how many numbers each column has had
    fields: np.ndarray  # the field of each id
    ids: np.ndarray
    weights: np.ndarray


@kernel
def _convert(
    text: np.ndarray,
    cells: np.ndarray,
    rows: np.ndarray,
    columns: np.ndarray,
    missing_words: np.ndarray,
    fields: int,
    output: Values,
    scratch: _Scratch,
) -> int:
    good = first = output.offsets[0] = 0
    for row in rows:
        own, first = cells[first : row.cells_stop], row.cells_stop
        if row.fault != Fault.NONE:
            continue
        numbers, offsets = output.numbers[good], output.offsets[good * fields : (good + 1) * fields + 1]
        ids, weights = output.ids[offsets[0] :], output.id_weights[offsets[0] :]  # type: ignore[index]
        count = _read_cells(text, own, row, columns, missing_words, numbers, ids, weights, scratch)
        if row.fault == Fault.NONE:
            _check_numbers(own, row, columns, numbers, scratch.filled)
        if row.fault == Fault.NONE:
            _group_ids(count, ids, weights, offsets, scratch)
            good += 1
    return good


@inlined
def _read_cells(
    text: np.ndarray,
    cells: np.ndarray,
    row: np.record,
    columns: np.ndarray,
    missing_words: np.ndarray,
    numbers: np.ndarray,
    ids: np.ndarray,
    weights: np.ndarray,
    scratch: _Scratch,
) -> int:
    """Reads a row's cells in the order of the file, and returns how many ids they hold."""
    count, filled = np.uintp(0), scratch.filled
    for index in range(len(filled)):
        filled[index] = 0
    for cell in cells:
        column, kind = columns[cell.column], np.int64(cell.kind)
        at, end = np.int64(cell.start), np.int64(cell.stop)
        while at < end:
            start, stop, at = at, end, end
            if kind < SIGNED:
                if column.in_pieces:
                    stop, at = piece_end(text, start, end, column)
                if kind == TEXT:
                    start, stop = trim(text, start, stop)
                if start == stop or (len(missing_words) and is_among(text, start, stop, missing_words)):
                    continue
            fault = Fault.NONE
            if column.place != UNUSED:
                number, fault = read_number(text, start, stop, kind)
                if filled[cell.column] < column.size:
                    numbers[np.uint32(column.place) + filled[cell.column]] = number
                filled[cell.column] += 1
            if column.field != UNUSED and fault == Fault.NONE:
                if count == MAX_ROW_IDS:
                    fault = Fault.MANY_IDS
                else:
                    ids[count], weights[count], fault = read_id(text, start, stop, kind)
                    scratch.fields[count] = column.field
                    count += np.uintp(1)
            if fault != Fault.NONE:
                row.fault, row.detail, row.start, row.stop, row.kind = fault, cell.column, start, stop, kind
                return np.int64(0)
    return np.int64(count)


@inlined
def _check_numbers(
    cells: np.ndarray, row: np.record, columns: np.ndarray, numbers: np.ndarray, filled: np.ndarray
) -> None:
    for index in range(len(columns)):
        column = columns[index]
        if column.place == UNUSED:
            return  # the columns of numbers come first
        fault, place = Fault.NONE, np.uintp(column.place)
        if not filled[index]:
            fault = Fault.NONE if column.role == FEATURE else Fault.EMPTY
            for offset in range(column.size):
                numbers[column.place + offset] = np.nan
        elif filled[index] != column.size:
            fault = Fault.NUMBER_COUNT
        elif column.role == CLASS:
            fault = Fault.NONE if (numbers[place] == 0) | (abs(numbers[place]) == 1) else Fault.LABEL
            numbers[place] = numbers[place] == 1
        elif column.role == WEIGHT and numbers[place] < 0:
            fault = Fault.NEGATIVE_WEIGHT
        if fault != Fault.NONE:
            row.fault, row.detail = fault, index
            for cell in cells:
                if cell.column == index:
                    row.start, row.stop, row.kind = cell.start, cell.stop, cell.kind
            return


@inlined
def _group_ids(
    count: int, ids: np.ndarray, weights: np.ndarray, offsets: np.ndarray, scratch: _Scratch
) -> None:
    """Puts a row's ids in the order of their fields, and sets the offsets that follow `offsets[0]`."""
    sizes, in_order, previous = offsets[1:], True, np.uint32(0)
    for field in range(len(sizes)):
        sizes[field] = 0
    for index in range(count):
        current = scratch.fields[index]
        sizes[current] += 1
        in_order &= current >= previous
        previous = current
    if not in_order:
        _sort_ids(count, ids, weights, sizes, scratch)
    end = offsets[0]
    for field in range(len(sizes)):
        end = sizes[field] + (end if in_order else offsets[0])
        sizes[field] = end


@called
def _sort_ids(count: int, ids: np.ndarray, weights: np.ndarray, sizes: np.ndarray, scratch: _Scratch) -> None:
    """A stable counting sort. It leaves in `sizes` where each field's ids end."""
    start = 0
    for field in range(len(sizes)):
        sizes[field], start = start, start + sizes[field]
    for index in range(count):
        scratch.ids[index], scratch.weights[index] = ids[index], weights[index]
    for index in range(count):
        place = np.uintp(sizes[scratch.fields[index]])
        ids[place], weights[place] = scratch.ids[index], scratch.weights[index]
        sizes[scratch.fields[index]] += 1
