"""What the tokenizers share: finding the end of a token, and the column that a name stands for.

Every line ends in a line feed, and every search stops at one, so none can leave its line.
"""

import codecs
from collections.abc import Mapping

import numpy as np
import xxhash

from ps_trainer.data.cells.block import UNUSED
from ps_trainer.data.cells.ids import xxh64
from ps_trainer.data.cells.intrinsics import PADDING, byte, distance, distance_to_blank, uint64, word
from ps_trainer.data.cells.numbers import as_words, first_bytes
from ps_trainer.data.features.columns import Columns, loosely, suggest
from ps_trainer.data.sources.source import Source
from ps_trainer.errors import UserError
from ps_trainer.kernels import inlined

NEWLINE, RETURN, SPACE, TAB, QUOTE = b'\n\r \t"'
_NAME = np.dtype([("key", "u8"), ("column", "i8")])
(_BOM,) = as_words(codecs.BOM_UTF8)
_SPREAD = 0x9E3779B97F4A7C15


@inlined
def find(text: np.ndarray, at: int, wanted: tuple[int, ...]) -> int:
    while True:
        step = distance(text, at, wanted)
        at += step
        if step < PADDING:
            return at


@inlined
def skip_bom(text: np.ndarray, at: int) -> int:
    """Where files were joined, a byte order mark may start any line."""
    return at + 3 if first_bytes(word(text, at), 3) == _BOM else at


@inlined
def skip_spaces(text: np.ndarray, at: int) -> int:
    if byte(text, at) > SPACE:
        return at
    if byte(text, at) == SPACE and byte(text, at + 1) > SPACE:
        return at + 1
    while byte(text, at) == SPACE or byte(text, at) == TAB or byte(text, at) == RETURN:
        at += 1
    return at


@inlined
def token_end(text: np.ndarray, at: int) -> int:
    """Finds the next space or control character. After a stray control character, the next token is empty."""
    while True:
        step = distance_to_blank(text, at)
        at += step
        if step < PADDING:
            return at


@inlined
def line_end(text: np.ndarray, at: int) -> int:
    return find(text, at, (NEWLINE,))


def name_table(columns: Mapping[str, int]) -> np.ndarray:
    """Builds the hash table for `column_named`. It uses open addressing, and is at most an eighth full."""
    table = np.zeros(8 << len(columns).bit_length(), _NAME)
    keys, found = table["key"], table["column"]
    found[:] = UNUSED
    for name, column in columns.items():
        content = name.encode()
        key = int.from_bytes(content, "little") if len(content) < 8 else xxhash.xxh64_intdigest(content)
        place = (key * _SPREAD % 2**64 >> 40) % len(table)
        while found[place] != UNUSED:
            place = (place + 1) % len(table)
        keys[place], found[place] = key, column
    return table


@inlined
def column_named(text: np.ndarray, start: int, stop: int, table: np.ndarray) -> int:
    key = first_bytes(word(text, start), stop - start) if stop - start < 8 else xxh64(text, start, stop)
    place, mask = key * uint64(_SPREAD) >> uint64(40), uint64(len(table) - 1)
    while table[place & mask].key != key and table[place & mask].column != UNUSED:
        place += uint64(1)
    return table[place & mask].column


def name_table_as_spelt(source: Source, columns: Columns, present: list[str]) -> np.ndarray:
    """Builds a name table that also has the spellings of the names that are `present` in the first rows."""
    columns.refuse_forgotten_label(present, source.name)
    by_spelling = {loosely(name): columns.index[name] for name in sorted(columns.index.keys() - present)}
    others = {name: by_spelling[loosely(name)] for name in present if loosely(name) in by_spelling}
    if present and not others and not columns.index.keys() & present:
        name = columns.names[0]
        raise UserError(
            f'{source.name}: its first rows have no "{name}" nor any feature; {suggest(name, present)}'
        )
    return name_table(others | columns.index)
