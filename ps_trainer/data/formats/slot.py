"""PaddleRec's slot text: `name:value` for each value, in any order."""

import re
from collections.abc import Collection, Iterator

import numpy as np

from ps_trainer.data.cells import TEXT, Block, Fault, add_cell, end_row
from ps_trainer.data.columns import Columns
from ps_trainer.data.formats import tokens
from ps_trainer.data.formats.tokens import (
    NEWLINE,
    colon_or_end,
    column_named,
    line_end,
    skip_spaces,
    token_end,
)
from ps_trainer.data.intrinsics import byte, kernel
from ps_trainer.data.lines import scan
from ps_trainer.data.source import Source

_LINE = re.compile(r"[^\s:,;]+:\S*(?:\s+[^\s:]+:\S*)+")
_NAME = re.compile(r"(?<!\S)([^\s:]+):")


def likeness(line: str, names: Collection[str]) -> float:
    return tokens.likeness_by_names(_NAME.findall(line), names) if _LINE.fullmatch(line) else 0


def read(source: Source, columns: Columns) -> Iterator[Block]:
    seen = (name for _, line in source.head_lines(5) for name in _NAME.findall(line.decode(errors="replace")))
    return scan(source, _tokenize, tokens.names_as_spelt(source, columns, seen))


@kernel
def _tokenize(
    text: np.ndarray, at: int, stop: int, known: int, cells: np.ndarray, rows: np.ndarray, names: np.ndarray
) -> tuple[int, int]:
    filled = count = np.int64(0)
    while at < stop and filled < len(rows):
        fault, end = Fault.BLANK, at
        at = skip_spaces(text, at)
        while byte(text, at) != NEWLINE:
            end = token_end(text, at)
            colon = colon_or_end(text, at, end)
            if colon == end or colon == at:
                fault = Fault.NOT_A_PAIR
                break
            count = add_cell(cells, count, column_named(text, at, colon, names), colon + 1, end, TEXT)
            fault, at = Fault.NONE, skip_spaces(text, end)
        end_row(rows[filled], count, fault, 0, at, end)
        at, filled = line_end(text, at) + 1, filled + 1
    return at, filled
