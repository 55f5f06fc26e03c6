"""Recognizes the texts that are one of several ways to write a value: `True`, `1e+07`, a time, a list."""

import numpy as np

from ps_trainer.data.cells.block import TEXT
from ps_trainer.data.cells.intrinsics import byte, distance
from ps_trainer.data.cells.numbers import (
    COLON,
    DOT,
    MINUS,
    PLUS,
    ZERO,
    as_words,
    is_nan,
    parse_number,
    read_digits,
    which_word,
)
from ps_trainer.kernels import called, inlined

PLAIN, BOOLEAN, EXPONENT, TIME, LIST, NAN, NARROW_FLOAT = range(7)
BOOLEANS, _UTC = as_words(b"false", b"true"), as_words(b"z", b" utc")


@inlined
def spelling_of(text: np.ndarray, start: int, stop: int) -> int:
    """Runs for every id that is hashed, so each test starts with a byte that few texts have."""
    first, last = byte(text, start), byte(text, stop - 1)
    if stop - start <= 5 and last | 32 == ord("e") and which_word(text, start, stop, BOOLEANS) >= 0:
        return BOOLEAN
    if stop - start <= 4 and last | 32 == ord("n") and is_nan(text, start, stop, TEXT):
        return NAN
    if first == ord("[") and last == ord("]"):
        return LIST
    if stop - start >= 16 and byte(text, start + 13) == COLON and parse_time(text, start, stop)[1]:
        return TIME
    at = start + (first == MINUS)
    may_be_float = byte(text, at + 1) == DOT or byte(text, at + 2) == PLUS or byte(text, at + 2) == MINUS
    if may_be_float and at + distance(text, at, (ord("e"), ord("E"))) < stop:
        number = parse_number(text, start, stop)
        return EXPONENT if np.floor(number) == number else PLAIN
    return PLAIN


@inlined
def is_numeral(text: np.ndarray, start: int, stop: int) -> bool:
    """Whether a text that `parse_number` reads is a number beyond doubt, as the hash `12e45678` is not."""
    at, has_point = start, False
    while at < stop and byte(text, at) | 32 != ord("e"):
        at, has_point = at + 1, has_point or byte(text, at) == DOT
    has_sign = byte(text, at + 1) == PLUS or byte(text, at + 1) == MINUS
    return has_point if at == stop else (has_point or has_sign) and stop - at - has_sign <= 3


@inlined
def is_list(text: np.ndarray, start: int, stop: int) -> bool:
    """Whether a text starts with a square bracket that closes at its end, and not before."""
    if start == stop or byte(text, start) != ord("[") or byte(text, stop - 1) != ord("]"):
        return False
    depth = 1
    for at in range(start + 1, stop - 1):
        depth += (byte(text, at) == ord("[")) - (byte(text, at) == ord("]"))
        if not depth:
            return False
    return True


@called
def parse_time(text: np.ndarray, start: int, stop: int) -> tuple[int, bool]:
    """Reads an ISO 8601 date or time as microseconds since 1970, and says whether it is one.

    A time without a zone is taken to be in UTC.
    """
    if stop - start < 10 or byte(text, start + 4) != MINUS or byte(text, start + 7) != MINUS:
        return 0, False
    year, is_year = read_digits(text, start, start + 4)
    month, day = _two_digits(text, start + 5, stop), _two_digits(text, start + 8, stop)
    is_time, at, seconds, micros = is_year and 1 <= month <= 12 and 1 <= day <= 31, start + 10, 0, 0
    if at < stop and (byte(text, at) == ord(" ") or byte(text, at) == ord("T")):
        seconds, at = _clock(text, at + 1, stop)
        is_time &= at > start + 11
    if at < stop and byte(text, at) == DOT:
        at, scale = at + 1, 100_000
        while at < stop and 0 <= byte(text, at) - ZERO <= 9:
            micros, scale, at = micros + scale * (byte(text, at) - ZERO), scale // 10, at + 1
    if which_word(text, at, stop, _UTC) >= 0:
        at = stop
    sign = at + (byte(text, at) == ord(" "))
    if sign + 2 < stop and (byte(text, sign) == PLUS or byte(text, sign) == MINUS):
        offset, at = _clock(text, sign + 1, stop)
        seconds += offset if byte(text, sign) == MINUS else -offset
    # With years that start in March, the leap day is a year's last.
    years = np.int64(year) - (month < 3)
    days = 365 * years + years // 4 - years // 100 + years // 400 + (153 * ((month + 9) % 12) + 2) // 5 + day
    return ((days - 719_469) * 86_400 + seconds) * 1_000_000 + micros, is_time and at == stop


@inlined
def _clock(text: np.ndarray, at: int, stop: int) -> tuple[int, int]:
    """Reads hours, and then minutes and seconds if there are any. Returns the seconds and where they end."""
    seconds = 0
    for unit in 3600, 60, 1:
        first = at + (byte(text, at) == COLON)
        value = _two_digits(text, first, stop)
        if value < 0:
            break
        seconds, at = seconds + unit * value, first + 2
    return seconds, at


@inlined
def _two_digits(text: np.ndarray, at: int, stop: int) -> int:
    tens, ones = byte(text, at) - ZERO, byte(text, at + 1) - ZERO
    return 10 * tens + ones if at + 2 <= stop and 0 <= tens <= 9 and 0 <= ones <= 9 else -1
