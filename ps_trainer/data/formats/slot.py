"""PaddleRec's slot text: `name:value` for each value, in any order."""

import re
from collections.abc import Collection, Iterator

import numpy as np

from ps_trainer.data.cells.block import TEXT, Block, Fault, add_cell, end_row
from ps_trainer.data.cells.intrinsics import byte, int64, kernel
from ps_trainer.data.features.columns import Columns
from ps_trainer.data.formats import tokens
from ps_trainer.data.formats.lines import scan
from ps_trainer.data.formats.tokens import (
    NEWLINE,
    colon_or_end,
    column_named,
    line_end,
    skip_spaces,
    token_end,
)
from ps_trainer.data.sources.source import Source

_LINE = re.compile(r"[^\s:,;]+:\S*(?:\s+[^\s:]+:\S*)+")
_NAME = re.compile(r"(?<!\S)([^\s:]+):")


def likeness(line: str, wanted: Collection[str]) -> float:
    return tokens.likeness_by_names(_NAME.findall(line), wanted) if _LINE.fullmatch(line) else 0


def names(source: Source) -> list[str]:
    return tokens.names_in_head(source, _NAME)


def read(source: Source, columns: Columns) -> Iterator[Block]:
    return scan(
        source, _tokenize, tokens.names_as_spelt(source, columns, tokens.names_in_head(source, _NAME, 5))
    )


@kernel
def _tokenize(
    text: np.ndarray, at: int, stop: int, known: int, cells: np.ndarray, rows: np.ndarray, table: np.ndarray
) -> tuple[int, int]:
    filled = count = int64(0)
    while at < stop and filled < len(rows):
        fault, end = Fault.BLANK, at
        at = skip_spaces(text, at)
        while byte(text, at) != NEWLINE:
            end = token_end(text, at)
            colon = colon_or_end(text, at, end)
            if not at < colon < end:
                fault = Fault.NOT_A_PAIR
                break
            count = add_cell(cells, count, column_named(text, at, colon, table), colon + 1, end, TEXT)
            fault, at = Fault.NONE, skip_spaces(text, end)
        end_row(rows[filled], count, fault, 0, at, end)
        at, filled = line_end(text, at) + 1, filled + 1
    return at, filled
