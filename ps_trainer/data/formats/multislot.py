"""PaddlePaddle's MultiSlot text: for each slot a count and that many values, with no names."""

import re
from collections.abc import Collection
from functools import partial

import numpy as np

from ps_trainer.data.cells.block import NUMERIC, Fault, add_cell, end_row
from ps_trainer.data.cells.intrinsics import byte, int64
from ps_trainer.data.cells.numbers import ZERO, read_digits
from ps_trainer.data.features.columns import Columns
from ps_trainer.data.formats.lines import Parser, scan
from ps_trainer.data.formats.tokens import NEWLINE, SPACE, line_end, skip_bom, skip_spaces, token_end
from ps_trainer.data.sources.source import Source
from ps_trainer.data.sources.streams import HEAD_BYTES
from ps_trainer.errors import UserError
from ps_trainer.kernels import inlined, kernel

_LINE = re.compile(r"\d+(?: +[-+.\deE]+)+")


def likeness(line: str, wanted: Collection[str]) -> float:
    return bool(_LINE.fullmatch(line))


def names(source: Source) -> list[str]:
    values = b"".join(line for _, line in source.head_lines(1)).split()
    at = slots = 0
    while at < len(values) and values[at].isdigit() and len(values[at]) < 10:
        at, slots = at + 1 + int(values[at]), slots + 1
    return [f"slot{number}" for number in range(slots)]


def parser(source: Source, columns: Columns) -> Parser:
    if not columns.data.columns:
        raise UserError(
            f"{source.name}: MultiSlot text has no names; list its slots in order in data.columns"
        )
    is_whole = source.head.find(b"\n") >= 0 or len(source.head) < HEAD_BYTES  # the head has a whole line
    slots = columns.header_of(columns.data.columns, len(names(source)) if is_whole else 0)
    return partial(scan, _tokenize, columns.find(slots, "data.columns"))


@kernel
def _tokenize(
    text: np.ndarray, at: int, stop: int, known: int, cells: np.ndarray, rows: np.ndarray, slots: np.ndarray
) -> tuple[int, int]:
    filled = count = int64(0)
    while at < stop and filled < len(rows):
        at, count, fault, slot = _line(text, at, cells, count, slots)
        end = line_end(text, at)
        shown_until = token_end(text, at) if fault == Fault.SLOT_SIZE else end
        end_row(rows[filled], count, fault, slot, at, shown_until)
        at, filled = end + 1, filled + 1
    return at, filled


@inlined
def _line(
    text: np.ndarray, at: int, cells: np.ndarray, count: int, slots: np.ndarray
) -> tuple[int, int, Fault, int]:
    at = skip_spaces(text, skip_bom(text, at))
    if byte(text, at) == NEWLINE:
        return at, count, Fault.BLANK, 0
    for slot in range(len(slots)):
        size = byte(text, at) - ZERO
        if 0 <= size <= 9 and byte(text, at + 1) == SPACE:
            at = skip_spaces(text, at + 2)
        else:
            end = token_end(text, at)
            digits, is_count = read_digits(text, at, end)
            if not is_count or end - at > 9:
                return at, count, Fault.SLOT_SIZE if end > at else Fault.SLOT_CUT, slot
            size, at = int64(digits), skip_spaces(text, end)
        for _ in range(size):
            end = token_end(text, at)
            if end == at:
                return at, count, Fault.SLOT_CUT, slot
            count = add_cell(cells, count, slots[slot], at, end, NUMERIC)
            at = skip_spaces(text, end)
    return at, count, Fault.NONE if byte(text, at) == NEWLINE else Fault.LEFT_OVER, 0
