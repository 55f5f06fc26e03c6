"""Reads cells as 64-bit ids. Every stored model depends on these rules, so they can never change."""

import unicodedata

import numpy as np

from ps_trainer.data.cells.block import FLOAT, ROUNDED, SIGNED, TEXT, UNSIGNED, WEIGHTED, Fault
from ps_trainer.data.cells.intrinsics import PADDING, byte, distance, int64, out_of_line, padded, uint64, word
from ps_trainer.data.cells.numbers import (
    COLON,
    DOT,
    MINUS,
    PLUS,
    ZERO,
    as_words,
    first_bytes,
    id_end,
    is_nan,
    parse_number,
    read_digits,
    read_number,
    which_word,
)
from ps_trainer.data.cells.spellings import BOOLEANS, PLAIN, is_list, is_numeral, parse_time, spelling_of
from ps_trainer.data.cells.utf8 import is_ascii, is_utf8, may_compose
from ps_trainer.kernels import called, inlined, kernel

# A column's *rule* is its feature's `type`, plus BY_VALUE if the spec has `ids_by_value`. Without that, no
# type gives the same ids as `text`, with a warning about ambiguous spellings.
TYPES = (None, "text", "number", "boolean", "time")
UNTYPED, AS_TEXT, AS_NUMBER, AS_BOOLEAN, AS_TIME = range(len(TYPES))
BY_VALUE = 8
_LETTERS = as_words(b"f", b"t", b"n", b"y")
_FALSE, _TRUE, _NAN = as_words(b"false", b"true", b"nan")
_EXACT_FLOATS = 2**53
_LEAST_FRACTION = 1e-50  # `parse_number` does not round smaller ones exactly
_P1, _P2, _P3, _P4, _P5 = np.array(
    [0x9E3779B185EBCA87, 0xC2B2AE3D27D4EB4F, 0x165667B19E3779F9, 0x85EBCA77C2B2AE63, 0x27D4EB2F165667C5],
    np.uint64,
)


def rule_of(type_: str | None, by_value: bool) -> int:
    return TYPES.index(type_) + BY_VALUE * by_value


def id_of_word(text: str, rule: int) -> int | None:
    """The id of a word of the config, or None if a cell with this text would be bad."""
    content = (unicodedata.normalize("NFC", text) if rule & BY_VALUE else text).strip().encode()
    value, fault = _id_of_word(padded(content), PADDING, PADDING + len(content), rule)
    if fault == Fault.NOT_A_TIME:  # a word may stand for a missing time too
        return id_of_word(text, rule & BY_VALUE)
    return value if fault in (Fault.NONE, Fault.SPELLING) else None


@kernel
def _id_of_word(text: np.ndarray, start: int, stop: int, rule: int) -> tuple[int, Fault]:
    value, _, fault = read_typed_id(text, start, stop, int64(TEXT), rule)
    return value, fault


@inlined
def reads_values(rule: int) -> bool:
    """Whether a text may stand for something else under this rule, such as a list or a missing value."""
    return rule >= BY_VALUE and rule != BY_VALUE + AS_TEXT


@called
def read_typed_id(text: np.ndarray, start: int, stop: int, kind: int, rule: int) -> tuple[int, float, Fault]:
    """Reads a cell as an id and its weight, by the whole of a column's rule."""
    if kind == TEXT and reads_values(rule) and is_list(text, start, stop):
        # A cell `[PAD]` is a list of one word, so as an item of a list it gets that word's id too.
        first, last = trim(text, start + 1, stop - 1)
        start, stop = (first, last) if first < last else (start, stop)
    value, weight, fault = read_id(text, start, stop, kind, rule)
    type_, by_value = rule % BY_VALUE, rule >= BY_VALUE
    if by_value and fault == Fault.SPELLING:
        fault = Fault.LOST_DIGITS if kind == ROUNDED else Fault.NONE
    if type_ == UNTYPED or kind == WEIGHTED:
        return value, weight, fault
    if fault == Fault.SPELLING:
        fault = Fault.LOST_DIGITS if kind == ROUNDED and type_ != AS_TEXT else Fault.NONE
    if type_ == AS_TIME:
        micros, is_time = parse_time(text, start, stop)
        return uint64(micros), 1.0, Fault.NONE if is_time and kind == TEXT else Fault.NOT_A_TIME
    if (
        type_ == AS_TEXT
        or kind >= SIGNED
        or _parse_decimal(text, start, stop, by_value)[1] != Fault.NOT_AN_ID
    ):
        return value, weight, fault
    letter = which_word(text, start, stop, _LETTERS)
    if type_ == AS_BOOLEAN and letter >= 0:
        return uint64(letter % 2), 1.0, Fault.NONE
    number, _ = read_number(text, start, stop, kind)
    if np.isnan(number):
        return value, weight, fault
    value, fault = _id_of_number(number)
    return value, 1.0, fault


@inlined
def _id_of_number(number: float) -> tuple[int, Fault]:
    if np.floor(number) != number:
        return uint64(np.float64(number).view(np.uint64)), Fault.NONE
    return uint64(int64(number)), Fault.NONE if abs(number) < _EXACT_FLOATS else Fault.LOST_DIGITS


@inlined
def read_id(text: np.ndarray, start: int, stop: int, kind: int, rule: int) -> tuple[int, float, Fault]:
    """Reads a cell of any kind as an id and its weight. After Fault.SPELLING it needs a closer look."""
    if kind < WEIGHTED:
        value, fault = parse_id(text, start, stop, kind == TEXT, rule)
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
    if kind >= FLOAT:
        if np.floor(number) < number:  # unless it is to be refused, a fraction arrives as a TEXT cell
            return uint64(0), 1.0, Fault.FLOAT_AS_TEXT
        if abs(number) <= _EXACT_FLOATS:
            return uint64(int64(number)), 1.0, Fault.SPELLING if kind == ROUNDED else Fault.NONE
        return uint64(0), 1.0, Fault.LOST_DIGITS if np.isfinite(number) else Fault.NOT_AN_ID
    value, id_fault = parse_id(text, start, id_end(text, start, stop), kind == TEXT, int64(UNTYPED))
    return value, number, id_fault if fault == Fault.NONE else Fault.ID_WEIGHT


@inlined
def parse_id(text: np.ndarray, start: int, stop: int, may_be_text: bool, rule: int) -> tuple[int, Fault]:
    """A plain decimal is its own id. Any other text, which must be trimmed, gets its XXH64 with seed 0."""
    value, is_digits = read_digits(text, start, stop)
    if is_digits and (byte(text, start) != ZERO or stop - start == 1):
        return value, Fault.NONE
    return _parse_any_id(text, start, stop, may_be_text, rule)


@called
def _parse_any_id(text: np.ndarray, start: int, stop: int, may_be_text: bool, rule: int) -> tuple[int, Fault]:
    out_of_line()
    if start == stop or is_space(byte(text, start)) or is_space(byte(text, stop - 1)):
        return uint64(0), Fault.NOT_AN_ID
    by_value = may_be_text and rule >= BY_VALUE
    value, fault = _parse_decimal(text, start, stop, by_value)
    if fault == Fault.NONE or fault == Fault.LOST_DIGITS or not may_be_text:
        return value, fault
    fault = Fault.NONE
    if not is_ascii(text, start, stop):
        if not is_utf8(text, start, stop):
            fault = Fault.NOT_UTF8
        elif by_value and may_compose(text, start, stop):
            fault = Fault.SPELLING
    if fault == Fault.NONE and not by_value and spelling_of(text, start, stop) != PLAIN:
        fault = Fault.SPELLING
    if fault == Fault.NONE and rule == BY_VALUE + UNTYPED and _may_be_value(text, start, stop):
        return _parse_value(text, start, stop)
    return xxh64(text, start, stop), fault


@inlined
def _may_be_value(text: np.ndarray, start: int, stop: int) -> bool:
    """A quick test that nearly all names and hashes fail."""
    first = byte(text, start)
    is_marked = start + distance(text, start, (DOT, MINUS, PLUS)) < min(stop, start + PADDING)
    letters = first_bytes(word(text, start) | uint64(0x2020202020202020), min(stop - start, 7))
    is_word = (letters == _FALSE) | (letters == _TRUE) | (letters == _NAN)
    return (is_marked & (first <= ord("9"))) | is_word | (first == ord("["))


@called
def _parse_value(text: np.ndarray, start: int, stop: int) -> tuple[int, Fault]:
    """Reads a boolean, a time or a number as that `type` would, and hashes any other text."""
    out_of_line()
    truth = which_word(text, start, stop, BOOLEANS)
    if truth >= 0:
        return uint64(truth), Fault.NONE
    has_clock = stop - start >= 16 and byte(text, start + 13) == COLON
    if stop - start == 10 or (has_clock and byte(text, start + 10) in (ord(" "), ord("T"))):
        micros, is_time = parse_time(text, start, stop)
        if is_time:
            return uint64(micros), Fault.NONE
    number = parse_number(text, start, stop)
    if (number == 0 or abs(number) >= _LEAST_FRACTION) and is_numeral(text, start, stop):
        value, fault = _id_of_number(number)
        return value, Fault.SPELLING if fault == Fault.NONE and is_tenth(text, stop) else fault
    is_plain = byte(text, start) != ord("[") and not is_nan(text, start, stop, TEXT)
    return xxh64(text, start, stop), Fault.NONE if is_plain else Fault.SPELLING


@inlined
def is_tenth(text: np.ndarray, stop: int) -> bool:
    """Whether a text ends in `.10`, as the tenth release of a version does."""
    return byte(text, stop - 1) == ZERO and byte(text, stop - 2) == ZERO + 1 and byte(text, stop - 3) == DOT


@inlined
def _parse_decimal(text: np.ndarray, start: int, stop: int, by_value: bool) -> tuple[int, Fault]:
    """Reads `-?(0|[1-9][0-9]*)(\\.0+)?`, or with `by_value`, `[-+]?[0-9]+(\\.0+)?`."""
    is_negative = byte(text, start) == MINUS
    first = point = start + (is_negative or (by_value and byte(text, start) == PLUS))
    while point < stop and 0 <= byte(text, point) - ZERO <= 9:
        point += 1
    end = point
    if point + 1 < stop and byte(text, point) == DOT:
        end += 1
        while end < stop and byte(text, end) == ZERO:
            end += 1
    if end != stop or point == first:
        return uint64(0), Fault.NOT_AN_ID
    while byte(text, first) == ZERO and point > first + 1:
        if not by_value:
            return uint64(0), Fault.NOT_AN_ID
        first += 1
    value, fits = read_digits(text, first, point)
    if point < stop and (not fits or value > uint64(_EXACT_FLOATS)):
        return value, Fault.LOST_DIGITS
    if not fits or (is_negative and value > uint64(2**63)):
        return value, Fault.ID_RANGE
    return uint64(0) - value if is_negative else value, Fault.NONE


@inlined
def is_plain_number(text: np.ndarray, start: int, stop: int) -> bool:
    """Whether a text is a decimal that is its own id."""
    return _parse_decimal(text, start, stop, False)[1] != Fault.NOT_AN_ID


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
