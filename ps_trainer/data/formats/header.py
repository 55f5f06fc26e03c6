"""Finds a delimited file's header and delimiter, by looking for the names that the config reads."""

import csv
import re
from collections import Counter
from collections.abc import Collection, Sequence
from functools import lru_cache
from typing import NamedTuple

from ps_trainer.data.columns import loosely
from ps_trainer.data.source import Source
from ps_trainer.errors import UserError

_DELIMITERS = ",\t;|\x01"
_TITLE_LINES = 50
_CRITEO = ("label", *(f"I{n}" for n in range(1, 14)), *(f"C{n}" for n in range(1, 27)))
_NUMBER = re.compile(r"[-+]?[\d.,]+(e[-+]?\d+)?", re.IGNORECASE)


class Header(NamedTuple):
    names: tuple[str, ...]
    delimiter: str
    first_row: int  # its position in the file
    is_in_file: bool = True


def find_header(source: Source, wanted: Collection[str], given: Sequence[str] | None = None) -> Header:
    """`given` are the names of `data.columns`. Without wanted names, the header is told by its shape."""
    keys = frozenset(map(loosely, wanted))
    for limit in (1, _TITLE_LINES) if keys else ():  # most files need no look beyond their first line
        for start, line in source.head_lines(limit):
            if found := _as_header(line, keys):
                return Header(*found, start + len(line))
    lines = source.head_lines(_TITLE_LINES)
    if not lines:
        raise UserError(f"{source.name}: starts with a long run of blank lines; remove them")
    delimiter, width = _usual_shape([line for _, line in lines], len(given) if given else None)
    if given:
        if width != len(given):
            raise UserError(
                f"{source.name}: its rows have {width} fields, but data.columns names {len(given)}"
            )
        return Header(tuple(given), delimiter, source.text_start, False)
    rows = [_cells(line, delimiter) for _, line in lines]
    named = [len(keys.intersection(map(loosely, row))) for row in rows]
    best = max(range(len(rows)), key=lambda at: (named[at], _is_full(rows[at], width)))
    if named[best] or _is_header(rows[best], rows[best + 1 :]):
        return Header(rows[best], delimiter, lines[best][0] + len(lines[best][1]))
    if (delimiter, width) == ("\t", len(_CRITEO)):
        return Header(_CRITEO, delimiter, source.text_start, False)
    if not keys:
        return Header(tuple(f"column{n}" for n in range(width)), delimiter, source.text_start, False)
    raise UserError(f"{source.name}: has no header; list the names of its {width} columns in data.columns")


@lru_cache(maxsize=64)
def _as_header(line: bytes, keys: frozenset[str]) -> tuple[tuple[str, ...], str] | None:
    for delimiter in _DELIMITERS:
        names = _cells(line, delimiter)
        if keys.issubset(map(loosely, names)):
            return names, delimiter
    return None


def _cells(line: bytes, delimiter: str) -> tuple[str, ...]:
    text = line.decode(errors="replace").strip("\r\n").replace("\r", " ")
    cells = next(csv.reader([text], delimiter=delimiter, skipinitialspace=True), [])
    return tuple(cell.strip() for cell in cells)


def _usual_shape(lines: list[bytes], width: int | None) -> tuple[str, int]:
    """The delimiter that gives most lines the same number of fields, and that number."""
    shapes = Counter((delimiter, len(_cells(line, delimiter))) for delimiter in _DELIMITERS for line in lines)
    return max(shapes, key=lambda shape: (shape[1] == width, shape[1] > 1, shapes[shape], shape[0] in "\t;"))


def _is_full(cells: tuple[str, ...], width: int) -> bool:
    """A spreadsheet pads a title with empty cells."""
    return len(cells) == width and sum(map(bool, cells)) > min(width // 2, 3)


def _is_header(cells: tuple[str, ...], below: list[tuple[str, ...]]) -> bool:
    """It has no numbers, or else a word above a column of them."""
    words = [at for at, cell in enumerate(cells) if not _NUMBER.fullmatch(cell)]
    rows = [row for row in below if len(row) == len(cells)]
    return len(words) == len(cells) or (
        len(rows) > 1 and any(cells[at] and all(_NUMBER.fullmatch(row[at]) for row in rows) for at in words)
    )
