"""Finds the header, the delimiter and the decimal mark of a delimited file from its first lines."""

import csv
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

from ps_trainer.data.features.columns import Columns, loosely
from ps_trainer.data.sources.source import Source
from ps_trainer.errors import UserError

_DELIMITERS = ",\t;|\x01"
_TITLE_LINES = 50
_CRITEO = ("label", *(f"I{n}" for n in range(1, 14)), *(f"C{n}" for n in range(1, 27)))
_NUMBER = re.compile(r"[-+]?[\d.,]+(e[-+]?\d+)?", re.IGNORECASE)
_VALUE = re.compile(_NUMBER.pattern + r"|true|false|nan|null|\\N", re.IGNORECASE)  # no column has such a name
_VOWPAL_WABBIT = re.compile(rb"([-\d.]+ +){1,3}('\S+ +|[^\s|]*)(\|\w\S* .*|\| [^|]*)|\|\w+ .*", re.DOTALL)
_DECIMAL_COMMA = re.compile(r"[-+]?(?![1-9]\d{0,2},\d{3}$)\d+,\d+([eE][-+]?\d+)?")
_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}(\.\d{3})+(,\d+)?")
_CELL = rb'(?: *"(?:[^"]|"")*+"[ \r]*|[^\n,;|\t\x01]*+)'
_ROW = re.compile(_CELL + rb"(?:[,;|\t\x01]" + _CELL + rb")*+\n")


class Header(NamedTuple):
    names: tuple[str, ...]
    delimiter: str
    first_row: int  # the position of the first row of data in the file
    is_in_file: bool = True


def find_header(source: Source, columns: Columns | None = None) -> Header:
    """Finds the line that names the wanted columns, or else guesses the header from the rows' shape."""
    wanted = [name for name in columns.names if name not in columns.folders] if columns else []
    keys = frozenset(map(loosely, wanted))
    may_be_data = not keys or (columns and columns.data.columns and all(map(_NUMBER.fullmatch, keys)))
    for limit in () if may_be_data else (1, _TITLE_LINES):  # most files need only their first line
        for start, row in _head_rows(source, limit):
            if found := _as_header(row, keys, _delimiters(source)):
                return _fit_to_rows(source, Header(*found, start + len(row)))
    return _by_shape(source, keys, columns)


def has_decimal_commas(source: Source, header: Header, fields: Sequence[int]) -> bool:
    """Looks for decimal commas in these fields. `1,234` and `1.234` prove nothing; semicolons hint."""
    if (b'"' if header.delimiter == "," else b",") not in source.head and header.delimiter != ";":
        return False
    cells = [row[at] for row in _rows_below(source, header, 100) for at in fields if at < len(row)]
    if any(map(_DECIMAL_COMMA.fullmatch, cells)):
        return True
    return header.delimiter == ";" and all(_THOUSANDS.fullmatch(cell) for cell in cells if "." in cell)


def _by_shape(source: Source, keys: frozenset[str], columns: Columns | None) -> Header:
    lines = _head_rows(source, _TITLE_LINES)
    if not lines:
        raise UserError(f"{source.name}: starts with a long run of blank lines; remove them")
    given, texts = columns and columns.data.columns, [line for _, line in lines]
    delimiter, width = _usual_shape(texts, _delimiters(source), len(given) if given else None)
    if columns and given and len(names := columns.header_of(given, width)) == width:
        return Header(names, delimiter, source.text_start, False)
    if all(map(_VOWPAL_WABBIT.fullmatch, texts)):
        raise UserError(
            f"{source.name}: is Vowpal Wabbit text; convert it with a program in data.command, "
            "or read it with a function in data.reader"
        )
    if source.data.delimiter and width == 1 and len(given or keys) > 1:
        raise UserError(
            f"{source.name}: is not delimited by {delimiter!r}; correct data.delimiter, or remove it"
        )
    if given:
        raise UserError(f"{source.name}: its rows have {width} fields, but data.columns names {len(given)}")
    rows = [_cells(line, delimiter) for _, line in lines]
    named = [len(keys.intersection(map(loosely, row))) for row in rows]
    best = max(range(len(rows)), key=lambda at: (named[at], _is_full(rows[at], width)))
    if named[best] or _is_header(rows[best], rows[best + 1 :]):
        return Header(rows[best], delimiter, lines[best][0] + len(lines[best][1]))
    criteo = columns.header_of(_CRITEO, width) if columns else _CRITEO
    if (delimiter, width) == ("\t", len(criteo)):
        return Header(criteo, delimiter, source.text_start, False)
    if not keys:
        return Header(tuple(f"column{n}" for n in range(width)), delimiter, source.text_start, False)
    raise UserError(f"{source.name}: has no header; list the names of its {width} columns in data.columns")


def _fit_to_rows(source: Source, header: Header) -> Header:
    """Some writers end each row with a delimiter but not the header, or the other way round."""
    names = header.names
    for limit in 1, 20:
        rows = _rows_below(source, header, limit)
        if not any(len(row) != len(names) for row in rows):
            return header
    if len(rows) > 1 and all(row[len(names) :] == ("",) for row in rows):
        return header._replace(names=(*names, ""))
    if not names[-1] and all(len(row) == len(names) - 1 for row in rows):
        return header._replace(names=names[:-1])
    return header


def _head_rows(source: Source, limit: int, start: int = 0) -> list[tuple[int, bytes]]:
    """Lists the first rows with their positions. A row with a quoted line break takes several lines."""
    rows: list[tuple[int, bytes]] = []
    if source.data.escape:  # an escaped quote becomes a doubled one, which keeps all positions
        source = replace(source, head=re.sub(rb'(\\\\)|\\"', lambda found: found[1] or b'""', source.head))
    for at, line in source.head_lines(limit, start):
        if not rows or at >= rows[-1][0] + len(rows[-1][1]):
            longer = line.count(b'"') % 2 and _ROW.match(source.head, at)
            rows.append((at, longer[0] if longer else line))
    return rows


def _rows_below(source: Source, header: Header, limit: int) -> list[tuple[str, ...]]:
    return [_cells(row, header.delimiter) for _, row in _head_rows(source, limit, header.first_row)]


def _delimiters(source: Source) -> str:
    return source.data.delimiter or _DELIMITERS


@lru_cache(maxsize=64)
def _as_header(row: bytes, keys: frozenset[str], delimiters: str) -> tuple[tuple[str, ...], str] | None:
    for delimiter in delimiters:
        names = _cells(row, delimiter)
        if keys.issubset(map(loosely, names)):
            return names, delimiter
    return None


def _cells(row: bytes, delimiter: str) -> tuple[str, ...]:
    text = row.decode(errors="replace").replace("\r", " ").replace("\n", " ")
    text = text.rstrip(" ").removeprefix("# ") if delimiter == " " else text  # NumPy's mark of a header
    cells = next(csv.reader([text], delimiter=delimiter, skipinitialspace=True), [])
    return tuple(cell.strip() for cell in cells)


def _usual_shape(lines: list[bytes], delimiters: str, width: int | None) -> tuple[str, int]:
    """Returns the delimiter that gives most lines the same number of fields, and that number."""
    shapes = Counter((delimiter, len(_cells(line, delimiter))) for delimiter in delimiters for line in lines)
    return max(shapes, key=lambda shape: (shape[1] == width, shape[1] > 1, shapes[shape], shape[0] in "\t;"))


def _is_full(cells: tuple[str, ...], width: int) -> bool:
    """Tells a real row from a title, which a spreadsheet pads with empty cells."""
    return len(cells) == width and sum(map(bool, cells)) > min(width // 2, 3)


def _is_header(cells: tuple[str, ...], below: list[tuple[str, ...]]) -> bool:
    """A row is a header if it holds no numbers, or if it has a word above a column of numbers."""
    words = [at for at, cell in enumerate(cells) if not _VALUE.fullmatch(cell)]
    rows = [row for row in below if len(row) == len(cells)]
    return len(words) == len(cells) or (
        bool(rows) and any(cells[at] and all(_VALUE.fullmatch(row[at]) for row in rows) for at in words)
    )
