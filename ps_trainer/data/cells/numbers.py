"""Reads cells as numbers. Text is rounded as by Python's `float`, so all formats give the same value."""

from fractions import Fraction

import numpy as np

from ps_trainer.data.cells.block import SIGNED, UNSIGNED, WEIGHTED, Fault
from ps_trainer.data.cells.intrinsics import (
    PADDING,
    byte,
    digit_groups,
    distance,
    fma,
    int64,
    out_of_line,
    uint64,
    word,
)
from ps_trainer.kernels import called, inlined

ZERO, DOT, MINUS, PLUS, COLON = b"0.-+:"
_FLOAT32_END = 2.0**128 - 2.0**103  # from here on, a float32 rounds to infinity
_SPAN = 70  # the largest power of ten in the tables; beyond it, a float32 is zero or infinite
_POWERS = [Fraction(10) ** exponent for exponent in range(-_SPAN, _SPAN + 1)]
_HIGH = np.array([float(power) for power in _POWERS])
_LOW = np.array([float(power - Fraction(float(power))) for power in _POWERS])


def as_words(*texts: bytes) -> np.ndarray:
    return np.array([int.from_bytes(text, "little") for text in texts], np.uint64)


_TRUTHS, _NANS = as_words(b"false", b"true", b"no", b"yes"), as_words(b"nan", b"-nan", b"+nan")


@inlined
def read_number(text: np.ndarray, start: int, stop: int, kind: int) -> tuple[float, Fault]:
    """Reads a cell of any kind as a number. In a cell of `id:weight`, the number is the weight."""
    if kind < SIGNED:
        value = parse_number(text, id_end(text, start, stop) + 1 if kind == WEIGHTED else start, stop)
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
def id_end(text: np.ndarray, start: int, stop: int) -> int:
    """Finds the colon of `id:weight`. No valid id is longer than the PADDING bytes that are searched."""
    step = distance(text, start, (COLON,))
    return min(start + step, stop) if step < PADDING else stop


@inlined
def read_digits(text: np.ndarray, start: int, stop: int) -> tuple[int, bool]:
    """Returns the value of a text of digits, and whether it is 1 to 20 digits that fit 64 bits."""
    if not 0 < stop - start <= 20:
        return uint64(0), False
    high, middle, low, wrong = digit_groups(text, stop, stop - start, PADDING)
    rest = middle * uint64(10**8) + low
    fits = high < uint64(1844) or (high == uint64(1844) and rest <= uint64(6744073709551615))
    return high * uint64(10**16) + rest, fits and not wrong


@inlined
def parse_number(text: np.ndarray, start: int, stop: int) -> float:
    """Parses a decimal, or returns NaN. The words `true` and `yes` are 1, and `false` and `no` are 0."""
    negative = byte(text, start) == MINUS
    size = stop - start - negative
    after_point = size - 1 - distance(text, start + negative, (DOT,))
    digits = size - (after_point >= 0)
    if 0 < digits <= 15:  # digits and divisor are exact as floats, so one division rounds correctly
        _, high, low, wrong = digit_groups(text, stop, digits, after_point if after_point >= 0 else PADDING)
        if not wrong:
            value = int64(high * uint64(10**8) + low) / _HIGH[np.uintp(_SPAN + max(after_point, 0))]
            return -value if negative else value
    return _parse_any_number(text, start, stop)


@called
def _parse_any_number(text: np.ndarray, start: int, stop: int) -> float:
    out_of_line()
    sign = -1.0 if byte(text, start) == MINUS else 1.0
    at = start + (byte(text, start) == MINUS or byte(text, start) == PLUS)
    mantissa, exponent, has_digits, after_point = uint64(0), 0, False, False
    while at < stop:
        digit = byte(text, at) - ZERO
        if 0 <= digit <= 9:
            has_digits = True
            if mantissa < uint64(10**18):
                mantissa = mantissa * uint64(10) + uint64(digit)
                exponent -= after_point
            else:
                exponent += not after_point
        elif byte(text, at) == DOT and not after_point:
            after_point = True
        else:
            break
        at += 1
    if not has_digits:
        truth = which_word(text, start, stop, _TRUTHS)
        return float(truth % 2) if truth >= 0 else np.nan
    if at < stop:
        is_minus, is_plus = byte(text, at + 1) == MINUS, byte(text, at + 1) == PLUS
        power, is_power = read_digits(text, at + 1 + (is_minus or is_plus), stop)
        if byte(text, at) | 32 != ord("e") or not is_power:
            return np.nan
        exponent += int64(min(power, uint64(10**9))) * (-1 if is_minus else 1)
    return sign * _scale(mantissa, exponent)


@inlined
def _scale(mantissa: int, exponent: int) -> float:
    """Computes `mantissa * 10**exponent`. Each factor is a sum of two floats, to keep about 100 bits."""
    index = max(-_SPAN, min(exponent, _SPAN)) + _SPAN
    high = float(mantissa)
    low = float(int64(mantissa - uint64(high)))
    product = high * _HIGH[index]
    error = fma(high, _HIGH[index], -product)
    return product + (error + high * _LOW[index] + low * _HIGH[index])


@inlined
def which_word(text: np.ndarray, start: int, stop: int, words: np.ndarray) -> int:
    """Finds a text, in any letter case, among words of up to 7 bytes. Returns -1 if it is none of them."""
    if 0 < stop - start <= 7:
        lower_case = first_bytes(word(text, start) | uint64(0x2020202020202020), stop - start)
        for index in range(len(words)):
            if lower_case == words[index]:
                return index
    return -1


@inlined
def is_nan(text: np.ndarray, start: int, stop: int, kind: int) -> bool:
    """Tells whether a cell is NaN, which is how pandas and NumPy write a missing number."""
    if kind >= SIGNED:
        return kind > UNSIGNED and np.isnan(np.uint64(word(text, start)).view(np.float64))
    return which_word(text, id_end(text, start, stop) + 1 if kind == WEIGHTED else start, stop, _NANS) >= 0


@inlined
def put_nan(text: np.ndarray, at: int) -> int:
    """Writes `nan` over a word such as `null`, and returns where it ends."""
    text[at], text[at + 1], text[at + 2] = ord("n"), ord("a"), ord("n")
    return at + 3


@inlined
def first_bytes(eight: int, size: int) -> int:
    """Keeps the first `size` bytes of a word, for a size from 0 to 7."""
    return eight & ((uint64(1) << uint64(8 * size)) - uint64(1))
