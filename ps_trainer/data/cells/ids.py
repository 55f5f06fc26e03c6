"""Reads cells as 64-bit ids. Every stored model depends on these rules, so they can never change."""

import numpy as np

from ps_trainer.data.cells.block import FLOAT, ROUNDED, SIGNED, TEXT, UNSIGNED, WEIGHTED, Fault
from ps_trainer.data.cells.intrinsics import byte, int64, out_of_line, uint64, word
from ps_trainer.data.cells.numbers import (
    DOT,
    MINUS,
    ZERO,
    as_words,
    id_end,
    read_digits,
    read_number,
    which_word,
)
from ps_trainer.data.cells.spellings import PLAIN, parse_time, spelling_of
from ps_trainer.kernels import called, inlined

# A feature's `type`. No type gives the same ids as `text`, with a warning about ambiguous spellings.
TYPES = (None, "text", "number", "boolean", "time")
UNTYPED, AS_TEXT, AS_NUMBER, AS_BOOLEAN, AS_TIME = range(len(TYPES))
_LETTERS = as_words(b"f", b"t", b"n", b"y")
_EXACT_FLOATS = 2**53
_P1, _P2, _P3, _P4, _P5 = np.array(
    [0x9E3779B185EBCA87, 0xC2B2AE3D27D4EB4F, 0x165667B19E3779F9, 0x85EBCA77C2B2AE63, 0x27D4EB2F165667C5],
    np.uint64,
)


@called
def read_typed_id(text: np.ndarray, start: int, stop: int, kind: int, type_: int) -> tuple[int, float, Fault]:
    """Reads a cell as an id and its weight, by the rule of a feature's `type`."""
    value, weight, fault = read_id(text, start, stop, kind)
    if type_ == UNTYPED or kind == WEIGHTED:
        return value, weight, fault
    if fault == Fault.SPELLING:
        fault = Fault.LOST_DIGITS if kind == ROUNDED and type_ != AS_TEXT else Fault.NONE
    if type_ == AS_TIME:
        micros, is_time = parse_time(text, start, stop)
        return uint64(micros), 1.0, Fault.NONE if is_time and kind == TEXT else Fault.NOT_A_TIME
    if type_ == AS_TEXT or kind >= SIGNED or _parse_decimal(text, start, stop)[1] != Fault.NOT_AN_ID:
        return value, weight, fault
    letter = which_word(text, start, stop, _LETTERS)
    if type_ == AS_BOOLEAN and letter >= 0:
        return uint64(letter % 2), 1.0, Fault.NONE
    number, _ = read_number(text, start, stop, kind)
    if np.isnan(number):
        return value, weight, fault
    if np.floor(number) != number:
        return uint64(np.float64(number).view(np.uint64)), 1.0, Fault.NONE
    return uint64(int64(number)), 1.0, Fault.NONE if abs(number) < _EXACT_FLOATS else Fault.LOST_DIGITS


@inlined
def read_id(text: np.ndarray, start: int, stop: int, kind: int) -> tuple[int, float, Fault]:
    """Reads a cell of any kind as an id and its weight."""
    if kind < WEIGHTED:
        value, fault = parse_id(text, start, stop, kind == TEXT)
        return value, 1.0, fault
    if SIGNED <= kind <= UNSIGNED:
        return word(text, start), 1.0, Fault.NONE
    return _read_float_or_weighted_id(text, start, stop, kind)


@called
def _read_float_or_weighted_id(
    text: np.ndarray, start: int, stop: int, kind: int
) -> tuple[int, float, Fault]:
    out_of_line()
    number, fault = read_number(text, start, stop, kind)
    if kind >= FLOAT:  # a float with a fraction arrives as a TEXT cell instead
        if abs(number) <= _EXACT_FLOATS:
            return uint64(int64(number)), 1.0, Fault.SPELLING if kind == ROUNDED else Fault.NONE
        return uint64(0), 1.0, Fault.LOST_DIGITS if np.isfinite(number) else Fault.NOT_AN_ID
    value, id_fault = parse_id(text, start, id_end(text, start, stop), kind == TEXT)
    return value, number, id_fault if fault == Fault.NONE else Fault.ID_WEIGHT


@inlined
def parse_id(text: np.ndarray, start: int, stop: int, may_be_text: bool) -> tuple[int, Fault]:
    """A plain decimal is its own id. Any other text, which must be trimmed, gets its XXH64 with seed 0."""
    value, is_digits = read_digits(text, start, stop)
    if is_digits and (byte(text, start) != ZERO or stop - start == 1):
        return value, Fault.NONE
    return _parse_any_id(text, start, stop, may_be_text)


@called
def _parse_any_id(text: np.ndarray, start: int, stop: int, may_be_text: bool) -> tuple[int, Fault]:
    out_of_line()
    if start == stop or is_space(byte(text, start)) or is_space(byte(text, stop - 1)):
        return uint64(0), Fault.NOT_AN_ID
    value, fault = _parse_decimal(text, start, stop)
    if fault == Fault.NONE or fault == Fault.LOST_DIGITS or not may_be_text:
        return value, fault
    fault = Fault.NONE if spelling_of(text, start, stop) == PLAIN else Fault.SPELLING
    return xxh64(text, start, stop), fault if is_utf8(text, start, stop) else Fault.NOT_UTF8


@inlined
def _parse_decimal(text: np.ndarray, start: int, stop: int) -> tuple[int, Fault]:
    """Reads `-?(0|[1-9][0-9]*)(\\.0+)?`."""
    first = point = start + (byte(text, start) == MINUS)
    while point < stop and 0 <= byte(text, point) - ZERO <= 9:
        point += 1
    end = point
    if point + 1 < stop and byte(text, point) == DOT:
        end += 1
        while end < stop and byte(text, end) == ZERO:
            end += 1
    if end != stop or point == first or (byte(text, first) == ZERO and point > first + 1):
        return uint64(0), Fault.NOT_AN_ID
    value, fits = read_digits(text, first, point)
    if point < stop and (not fits or value > uint64(_EXACT_FLOATS)):
        return value, Fault.LOST_DIGITS
    if not fits or (first > start and value > uint64(2**63)):
        return value, Fault.ID_RANGE
    return uint64(0) - value if first > start else value, Fault.NONE


@inlined
def is_plain_number(text: np.ndarray, start: int, stop: int) -> bool:
    """Whether a text is a decimal that is its own id."""
    return _parse_decimal(text, start, stop)[1] != Fault.NOT_AN_ID


@inlined
def is_space(value: int) -> bool:
    return value <= 32 and (value == 32 or 9 <= value <= 13)


@inlined
def trim(text: np.ndarray, start: int, stop: int) -> tuple[int, int]:
    while start < stop and is_space(byte(text, start)):
        start += 1
    while start < stop and is_space(byte(text, stop - 1)):
        stop -= 1
    return start, stop


@inlined
def is_utf8(text: np.ndarray, start: int, stop: int) -> bool:
    """Checks that each lead byte is followed by as many continuation bytes as it announces."""
    owed = 0
    for at in range(start, stop):
        value = byte(text, at)
        if (value & 0xC0 == 0x80) != (owed > 0) or value > 0xF4:
            return False
        owed = owed - 1 if owed else (value >= 0xC0) + (value >= 0xE0) + (value >= 0xF0)
    return owed == 0


@inlined
def _rotate(value: int, bits: int) -> int:
    return value << bits | value >> (uint64(64) - bits)


@inlined
def _round(state: int, lane: int) -> int:
    return _rotate(state + lane * _P2, uint64(31)) * _P1


@called
def xxh64(text: np.ndarray, start: int, stop: int) -> int:
    """Computes the same hash as the `xxhash` package, which a kernel cannot call."""
    out_of_line()
    at, zero, state = start, uint64(0), _P5
    if stop - start >= 32:
        a, b, c, d = _P1 + _P2, _P2, zero, zero - _P1
        while at + 32 <= stop:
            a, b = _round(a, word(text, at)), _round(b, word(text, at + 8))
            c, d = _round(c, word(text, at + 16)), _round(d, word(text, at + 24))
            at += 32
        state = (
            _rotate(a, uint64(1)) + _rotate(b, uint64(7)) + _rotate(c, uint64(12)) + _rotate(d, uint64(18))
        )
        for lane in a, b, c, d:
            state = (state ^ _round(zero, lane)) * _P1 + _P4
    state += uint64(stop - start)
    while at + 8 <= stop:
        state = _rotate(state ^ _round(zero, word(text, at)), uint64(27)) * _P1 + _P4
        at += 8
    if at + 4 <= stop:
        state = _rotate(state ^ (word(text, at) & uint64(0xFFFFFFFF)) * _P1, uint64(23)) * _P2 + _P3
        at += 4
    while at < stop:
        state = _rotate(state ^ uint64(byte(text, at)) * _P5, uint64(11)) * _P1
        at += 1
    state = (state ^ state >> uint64(33)) * _P2
    state = (state ^ state >> uint64(29)) * _P3
    return state ^ state >> uint64(32)
