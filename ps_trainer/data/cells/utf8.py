"""Checks the bytes of a text: whether they are UTF-8, and whether Unicode has another form of them."""

import numpy as np

from ps_trainer.data.cells.intrinsics import byte, uint64, word
from ps_trainer.data.cells.numbers import first_bytes
from ps_trainer.kernels import inlined

# By a character's first byte, whether NFC may change it. It leaves alone everything below U+0300, and the
# common Cyrillic letters, Chinese characters and most Korean syllables.
_MAY_COMPOSE = ~np.isin(np.arange(256), [*range(0xCC), 0xD0, 0xD1, *range(0xE4, 0xEA), 0xEB, 0xEC, 0xED])


@inlined
def is_ascii(text: np.ndarray, start: int, stop: int) -> bool:
    bits = uint64(0)
    while start + 8 <= stop:
        bits, start = bits | word(text, start), start + 8
    return not (bits | first_bytes(word(text, start), stop - start)) & uint64(0x8080808080808080)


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
def may_compose(text: np.ndarray, start: int, stop: int) -> bool:
    """False if the text is sure to be in the composed form, NFC."""
    if is_ascii(text, start, stop):
        return False
    while start < stop and not _MAY_COMPOSE[byte(text, start)]:
        start += 1
    return start < stop
