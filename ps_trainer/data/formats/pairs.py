"""The four formats whose rows are pairs such as `name:value`, set apart by spaces. They share one kernel."""

import re
from collections.abc import Collection
from functools import partial
from typing import NamedTuple

import numpy as np

from ps_trainer.data.cells.block import NUMERIC, TEXT, UNUSED, WEIGHTED, Fault, add_cell, end_row
from ps_trainer.data.cells.intrinsics import byte, int64, word
from ps_trainer.data.cells.numbers import COLON
from ps_trainer.data.features.columns import Columns
from ps_trainer.data.formats import tokens
from ps_trainer.data.formats.lines import Parser, scan
from ps_trainer.data.formats.tokens import NEWLINE, SPACE, TAB, column_named, skip_spaces, token_end
from ps_trainer.data.sources.source import Source
from ps_trainer.errors import UserError
from ps_trainer.kernels import inlined, kernel

_SLOT, _FEASIGN, _LIBSVM, _LIBFFM = range(4)  # the last two have a label first, and may have comments
_QUERY = np.uint32(int.from_bytes(b"qid:", "little"))


class _NamedPairs(NamedTuple):
    """A format in which each pair names its column."""

    dialect: int
    row: str  # a pattern that matches a whole row
    name: str = r"(?<!\S)([^\s:]+):"  # a pattern that finds the name in each pair

    def likeness(self, line: str, wanted: Collection[str]) -> float:
        """Names from the config add to the score, since `7:3` could be a slot and an id in either order."""
        if not re.fullmatch(self.row, line):
            return 0
        base = 1.5 if self.dialect == _LIBFFM else 0.5  # libffm without a label is valid slot text too
        return base + sum(name in wanted for name in set(re.findall(self.name, line)))

    def names(self, source: Source) -> list[str]:
        names, label = self._names_in_head(source, None), ["label"] if self.dialect == _LIBFFM else []
        return names if self.dialect == _SLOT else label + _without_gaps(names)

    def parser(self, source: Source, columns: Columns) -> Parser:
        is_libffm = self.dialect == _LIBFFM
        present = self._names_in_head(source, 20 if is_libffm else 5)
        table = tokens.name_table_as_spelt(source, columns, present)
        leading = _label_column(source, columns) if is_libffm else columns.index.get("row_id", UNUSED)
        return partial(scan, _tokenize, (self.dialect, table, leading, UNUSED))

    def _names_in_head(self, source: Source, lines: int | None) -> list[str]:
        text = b"".join(line for _, line in source.head_lines(lines)).decode(errors="replace")
        return list(dict.fromkeys(re.findall(self.name, text)))


# PaddleRec's slot text: `name:value` for each value, in any order.
SLOT = _NamedPairs(_SLOT, r"[^\s:,;]+:\S*(?:\s+[^\s:]+:\S*)+")
# PaddleRec's feasign text: `id:slot` for each value, perhaps after a row id and a tab.
FEASIGN = _NamedPairs(_FEASIGN, r"(?:\S*\t)?[-+.\deE]+:[^\s:]+(?:\s+[-+.\deE]+:[^\s:]+)+", r":([^\s:]+)")
# libffm text: a label, then `field:id:weight` for each id. A field's number is its name.
LIBFFM = _NamedPairs(_LIBFFM, r"(?:[-+.\w]+|\w+:-?\d+:[-+.\deE]+)(?: +\w+:-?\d+:[-+.\deE]+)+(?:\s+#.*)?")


class Libsvm:
    """libsvm text: a label, then `id:weight` for each id. All ids are one feature, whatever its name."""

    LINE = re.compile(r"[-+.\w]+(?:\s+(?:\d+|qid):[-+.\deE]+)+(?:\s+#.*)?")

    def likeness(self, line: str, wanted: Collection[str]) -> float:
        return bool(self.LINE.fullmatch(line))

    def names(self, source: Source) -> list[str]:
        return ["label", "features"]

    def parser(self, source: Source, columns: Columns) -> Parser:
        """An id that the config names, as in `dense: [1..13]`, is read as a column of numbers instead."""
        features = [name for name in columns.id_names if name not in ("qid", *columns.data.label_names)]
        if len(features) > 1:
            raise UserError(
                f"{source.name}: libsvm text has one sparse feature, but data.sparse reads {len(features)}"
            )
        table = tokens.name_table({name: at for name, at in columns.index.items() if name not in features})
        ids = columns.index[features[0]] if features else UNUSED
        return partial(scan, _tokenize, (_LIBSVM, table, _label_column(source, columns), ids))


def _label_column(source: Source, columns: Columns) -> int:
    if len(columns.labels) > 1:
        raise UserError(f"{source.name}: this format has one label, but data.label names several")
    return columns.index.get(columns.data.label_names[0], UNUSED)


def _without_gaps(names: list[str]) -> list[str]:
    """Sorts numbered slots, and adds the numbers in between that the first rows happen to lack."""
    numbers = [int(name) for name in names if re.fullmatch("0|[1-9][0-9]{0,8}", name)]
    if not names or len(numbers) < len(names):
        return names
    every = range(min(numbers), max(numbers) + 1)
    return [str(number) for number in (every if len(every) <= 3 * len(names) else sorted(numbers))]


@kernel
def _tokenize(
    text: np.ndarray, at: int, stop: int, known: int, cells: np.ndarray, rows: np.ndarray, layout: tuple
) -> tuple[int, int]:
    """`layout` has the dialect, the name table, the column of a label or row id, and that of libsvm ids."""
    dialect, table, leading, ids = layout
    comment = ord("#") if dialect >= _LIBSVM else NEWLINE
    filled = count = int64(0)
    while at < stop and filled < len(rows):
        at = skip_spaces(text, tokens.skip_bom(text, at))
        end = token_end(text, at)
        fault = Fault.BLANK if byte(text, at) == NEWLINE or byte(text, at) == comment else Fault.NONE
        if fault == Fault.NONE and _is_label_or_row_id(text, at, end, dialect, table):
            count = add_cell(cells, count, leading, at, end, TEXT if dialect == _FEASIGN else NUMERIC)
            at = skip_spaces(text, end)
        while byte(text, at) != NEWLINE and byte(text, at) != comment:
            end = token_end(text, at)
            colon = _colon_or_end(text, at, end)
            if not _is_pair(text, at, colon, end, dialect):
                fault = Fault.NOT_A_PAIR
                break
            if dialect == _FEASIGN:
                count = add_cell(cells, count, column_named(text, colon + 1, end, table), at, colon, NUMERIC)
            elif dialect != _LIBSVM:
                kind = TEXT if dialect == _SLOT else WEIGHTED
                count = add_cell(cells, count, column_named(text, at, colon, table), colon + 1, end, kind)
            else:
                column = column_named(text, at, colon, table)
                if column != UNUSED or np.uint32(word(text, at)) == _QUERY:
                    count = add_cell(cells, count, column, colon + 1, end, NUMERIC)
                else:
                    count = add_cell(cells, count, ids, at, end, WEIGHTED)
            at = skip_spaces(text, end)
        end_row(rows[filled], count, fault, 0, at, end)
        at, filled = tokens.line_end(text, at) + 1, filled + 1
    return at, filled


@inlined
def _is_label_or_row_id(text: np.ndarray, start: int, end: int, dialect: int, table: np.ndarray) -> bool:
    """A label has no colon. A row id is what stands before a tab, unless it is a value that is read."""
    colon = _colon_or_end(text, start, end)
    if dialect == _FEASIGN and byte(text, end) == TAB:
        return colon == end or column_named(text, colon + 1, end, table) == UNUSED
    return dialect >= _LIBSVM and colon == end


@inlined
def _is_pair(text: np.ndarray, start: int, colon: int, end: int, dialect: int) -> bool:
    """Each colon needs text on both sides, except that a value in slot text may be empty."""
    if dialect == _LIBFFM:
        return start < colon < end and colon + 1 < _colon_or_end(text, colon + 1, end) < end - 1
    return start < colon < end - (dialect != _SLOT)


@inlined
def _colon_or_end(text: np.ndarray, at: int, end: int) -> int:
    return min(tokens.find(text, at, (COLON, SPACE, NEWLINE)), end)
