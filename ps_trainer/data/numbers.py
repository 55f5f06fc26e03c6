"""Decimal text to numbers, rounded as Python's `float` rounds, so that every format gives the same value."""

from fractions import Fraction

import numpy as np
from numba import uint64

from ps_trainer.data.intrinsics import byte, called, distance, fused_multiply_add, inlined, out_of_line, word

ZERO, DOT, MINUS, PLUS = b"0.-+"
_SPAN = 70  # of powers of ten: further out, float32 has only zero and infinity
_POWERS = [Fraction(10) ** exponent for exponent in range(-_SPAN, _SPAN + 1)]
_HIGH = np.array([float(power) for power in _POWERS])
_LOW = np.array([float(power - Fraction(float(power))) for power in _POWERS])
_TRUTHS = np.array([int.from_bytes(name, "little") for name in (b"false", b"true", b"no", b"yes")], np.uint64)


@inlined
def _eight_digits(text: np.ndarray, at: int, size: int) -> tuple[int, int]:
    """The value of 1 to 8 digits, all at once, and a mask that is zero if they are digits."""
    digits = (word(text, at) ^ uint64(0x3030303030303030)) << uint64(64 - 8 * size)
    wrong = ((digits + uint64(0x7676767676767676)) | digits) & uint64(0x8080808080808080)
    pairs = (digits * uint64(2561) >> uint64(8)) & uint64(0x00FF00FF00FF00FF)
    fours = (pairs * uint64(6553601) >> uint64(16)) & uint64(0x0000FFFF0000FFFF)
    return fours * uint64(42949672960001) >> uint64(32), wrong


@inlined
def read_digits(text: np.ndarray, start: int, stop: int) -> tuple[int, bool]:
    """The value, and whether the text is 1 to 20 digits that fit 64 bits."""
    size = stop - start
    if size <= 0 or size > 20:
        return uint64(0), False
    if size <= 8:
        value, wrong = _eight_digits(text, start, size)
        return value, not wrong
    low, wrong = _eight_digits(text, stop - 8, np.int64(8))
    if size <= 16:
        high, high_wrong = _eight_digits(text, start, size - 8)
        return high * uint64(10**8) + low, not wrong | high_wrong
    middle, middle_wrong = _eight_digits(text, stop - 16, np.int64(8))
    high, high_wrong = _eight_digits(text, start, size - 16)
    rest = middle * uint64(10**8) + low
    fits = (high < uint64(1844)) | ((high == uint64(1844)) & (rest <= uint64(6744073709551615)))
    return high * uint64(10**16) + rest, fits & (not wrong | middle_wrong | high_wrong)


@inlined
def parse_number(text: np.ndarray, start: int, stop: int) -> float:
    """NaN if the text is no number. `true` and `yes` are 1, `false` and `no` are 0."""
    negative = byte(text, start) == MINUS
    at = start + negative
    size = stop - at
    if 0 < size <= 15:  # digits and divisor are exact as floats, so one division rounds correctly
        point = min(distance(text, at, (DOT,)), size)
        whole, is_whole = read_digits(text, at, at + point)
        if is_whole and point == size:
            return -float(np.int64(whole)) if negative else float(np.int64(whole))
        fraction, is_fraction = read_digits(text, at + point + 1, stop)
        if is_whole and is_fraction:
            power = _HIGH[np.uintp(_SPAN + size - point - 1)]
            value = (np.int64(whole) * power + np.int64(fraction)) / power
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
        return _parse_truth(text, start, stop)
    if at < stop:
        exponent_sign = byte(text, at + 1)
        power, is_power = read_digits(text, at + 1 + (exponent_sign == MINUS or exponent_sign == PLUS), stop)
        if byte(text, at) | 32 != ord("e") or not is_power:
            return np.nan
        exponent += np.int64(min(power, uint64(10**9))) * (-1 if exponent_sign == MINUS else 1)
    return sign * _scale(mantissa, exponent)


@inlined
def _scale(mantissa: int, exponent: int) -> float:
    """`mantissa * 10**exponent`, with each factor as the sum of two floats, to keep about 100 bits."""
    index = max(-_SPAN, min(exponent, _SPAN)) + _SPAN
    high = float(mantissa)
    low = float(np.int64(mantissa - uint64(high)))
    product = high * _HIGH[index]
    error = fused_multiply_add(high, _HIGH[index], -product)
    return product + (error + high * _LOW[index] + low * _HIGH[index])


@inlined
def _parse_truth(text: np.ndarray, start: int, stop: int) -> float:
    if 2 <= stop - start <= 5:
        lower_case = first_bytes(word(text, start) | uint64(0x2020202020202020), stop - start)
        for index in range(len(_TRUTHS)):
            if lower_case == _TRUTHS[index]:
                return float(index % 2)
    return np.nan


@inlined
def first_bytes(eight: int, size: int) -> int:
    """The first 0 to 7 bytes of a word."""
    return eight & ((uint64(1) << uint64(8 * size)) - uint64(1))
