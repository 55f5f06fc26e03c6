"""One cell to its values: how it is cut into pieces, and how a piece of each kind is read."""

import numpy as np

from ps_trainer.data.cells.block import FLOAT, SIGNED, TEXT, UNSIGNED, WEIGHTED, Fault
from ps_trainer.data.cells.ids import EXACT_FLOATS, is_space, parse_id, xxh64
from ps_trainer.data.cells.intrinsics import (
    PADDING,
    byte,
    called,
    distance,
    inlined,
    int64,
    out_of_line,
    uint64,
    word,
)
from ps_trainer.data.cells.numbers import first_bytes, parse_number

_COLON = ord(":")
_BETWEEN_NUMBERS = np.isin(np.arange(256), list(b" \t\r\n,;|[]"))
_FLOAT32_END = 2.0**128 - 2.0**103  # from here on, a float rounds to infinity


@inlined
def piece_end(text: np.ndarray, at: int, stop: int, column: np.record) -> tuple[int, int]:
    """Where the piece that starts at `at` stops, and where the next starts."""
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
def trim(text: np.ndarray, start: int, stop: int) -> tuple[int, int]:
    while start < stop and is_space(byte(text, start)):
        start += 1
    while start < stop and is_space(byte(text, stop - 1)):
        stop -= 1
    return start, stop


@called
def is_among(text: np.ndarray, start: int, stop: int, hashes: np.ndarray) -> bool:
    value, index = xxh64(text, start, stop), 0
    while index < len(hashes) and hashes[index] != value:
        index += 1
    return index < len(hashes)


@inlined
def read_number(text: np.ndarray, start: int, stop: int, kind: int) -> tuple[float, Fault]:
    """Of `id:weight`, the weight is the number."""
    if kind < SIGNED:
        value = parse_number(text, _colon(text, start, stop) + 1 if kind == WEIGHTED else start, stop)
    elif kind == SIGNED:
        value = float(int64(word(text, start)))
    elif kind == UNSIGNED:
        value = float(word(text, start))
    else:
        value = np.uint64(word(text, start)).view(np.float64)
    if abs(value) < _FLOAT32_END:
        return value, Fault.NONE
    return value, Fault.NOT_A_NUMBER if value != value else Fault.NOT_FINITE


@inlined
def read_id(text: np.ndarray, start: int, stop: int, kind: int) -> tuple[int, float, Fault]:
    """The id and its weight."""
    if kind < WEIGHTED:
        value, fault = parse_id(text, start, stop, kind == TEXT)
        return value, 1.0, fault
    if SIGNED <= kind <= UNSIGNED:
        return word(text, start), 1.0, Fault.NONE
    return _read_other_id(text, start, stop, kind)


@called
def _read_other_id(text: np.ndarray, start: int, stop: int, kind: int) -> tuple[int, float, Fault]:
    out_of_line()
    number, fault = read_number(text, start, stop, kind)
    if kind == FLOAT:  # one with a fraction comes as text
        if abs(number) <= EXACT_FLOATS:
            return uint64(int64(number)), 1.0, Fault.NONE
        return uint64(0), 1.0, Fault.LOST_DIGITS if np.isfinite(number) else Fault.NOT_AN_ID
    value, id_fault = parse_id(text, start, _colon(text, start, stop), kind == TEXT)
    return value, number, id_fault if fault == Fault.NONE else Fault.ID_WEIGHT


@inlined
def _colon(text: np.ndarray, start: int, stop: int) -> int:
    step = distance(text, start, (_COLON,))
    return min(start + step, stop) if step < PADDING else stop  # no id is that long
