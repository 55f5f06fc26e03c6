"""Undoes the escapes of JSON strings, which Python's strings have too."""

import numpy as np

from ps_trainer.data.cells.intrinsics import byte
from ps_trainer.kernels import inlined

BACKSLASH = ord("\\")
_ESCAPES = np.zeros(256, np.int64)
_ESCAPES[list(b'"\\/bfnrt')] = list(b'"\\/\b\f\n\r\t')
_HEX = np.array([int(chr(n), 16) if chr(n) in "0123456789abcdefABCDEF" else -(1 << 20) for n in range(256)])


@inlined
def read_escape(text: np.ndarray, at: int) -> tuple[int, int]:
    """Reads the escape at a backslash. Returns its code point, negative if it is none, and where it ends."""
    if byte(text, at + 1) != ord("u"):
        return _ESCAPES[byte(text, at + 1)] or -1, at + 2
    point, at = read_hex(text, at + 2, 4), at + 6
    if 0xD800 <= point < 0xDC00 and byte(text, at) == BACKSLASH and byte(text, at + 1) == ord("u"):
        low, at = read_hex(text, at + 2, 4) - 0xDC00, at + 6
        point = 0x10000 + ((point - 0xD800) << 10) + low if 0 <= low < 0x400 else -1
    return point, at


@inlined
def read_hex(text: np.ndarray, at: int, size: int) -> int:
    """Reads up to four hexadecimal digits. The result is negative if any of them is something else."""
    value = 0
    for place in range(at, at + size):
        value = 16 * value + _HEX[byte(text, place)]
    return value


@inlined
def put_utf8(text: np.ndarray, at: int, point: int) -> int:
    more = (point >= 0x80) + (point >= 0x800) + (point >= 0x10000)
    text[at] = (0xFF80 >> more | point >> 6 * more) & 0xFF if more else point
    for index in range(1, more + 1):
        text[at + index] = 0x80 | point >> 6 * (more - index) & 0x3F
    return at + more + 1
