"""PaddleRec's feasign text: `id:slot` for each value, perhaps after a row id and a tab."""

import re
from collections.abc import Collection, Iterator

import numpy as np

from ps_trainer.data.cells.block import NUMERIC, TEXT, UNUSED, Block, Fault, add_cell, end_row
from ps_trainer.data.cells.intrinsics import byte, inlined, int64, kernel
from ps_trainer.data.features.columns import Columns
from ps_trainer.data.formats import tokens
from ps_trainer.data.formats.lines import scan
from ps_trainer.data.formats.tokens import (
    NEWLINE,
    TAB,
    colon_or_end,
    column_named,
    line_end,
    skip_spaces,
    token_end,
)
from ps_trainer.data.sources.source import Source

ROW_ID = "row_id"  # the name by which a config reads it
_LINE = re.compile(r"(?:\S*\t)?[-+.\deE]+:[^\s:]+(?:\s+[-+.\deE]+:[^\s:]+)+")
_NAME = re.compile(r":([^\s:]+)")


def likeness(line: str, wanted: Collection[str]) -> float:
    return tokens.likeness_by_names(_NAME.findall(line), wanted) if _LINE.fullmatch(line) else 0


def names(source: Source) -> list[str]:
    return tokens.without_gaps(tokens.names_in_head(source, _NAME))


def read(source: Source, columns: Columns) -> Iterator[Block]:
    layout = (
        tokens.names_as_spelt(source, columns, tokens.names_in_head(source, _NAME, 5)),
        columns.index.get(ROW_ID, UNUSED),
    )
    return scan(source, _tokenize, layout)


@kernel
def _tokenize(
    text: np.ndarray, at: int, stop: int, known: int, cells: np.ndarray, rows: np.ndarray, layout: tuple
) -> tuple[int, int]:
    table, row_id = layout
    filled = count = int64(0)
    while at < stop and filled < len(rows):
        fault, at = Fault.BLANK, skip_spaces(text, at)
        end = token_end(text, at)
        if _is_row_id(text, at, end, table):
            count = add_cell(cells, count, row_id, at, end, TEXT)
            fault, at = Fault.NONE, skip_spaces(text, end)
        while byte(text, at) != NEWLINE:
            end = token_end(text, at)
            colon = colon_or_end(text, at, end)
            if not at < colon < end - 1:
                fault = Fault.NOT_A_PAIR
                break
            count = add_cell(cells, count, column_named(text, colon + 1, end, table), at, colon, NUMERIC)
            fault, at = Fault.NONE, skip_spaces(text, end)
        end_row(rows[filled], count, fault, 0, at, end)
        at, filled = line_end(text, at) + 1, filled + 1
    return at, filled


@inlined
def _is_row_id(text: np.ndarray, start: int, end: int, table: np.ndarray) -> bool:
    """Anything before a tab is, unless it is a value of a slot that is read."""
    colon = colon_or_end(text, start, end)
    return byte(text, end) == TAB and (colon == end or column_named(text, colon + 1, end, table) == UNUSED)
