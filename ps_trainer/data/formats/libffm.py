"""libffm text: a label, then `field:id:weight` for each id. A field's number is its name."""

import re
from collections.abc import Collection, Iterator

import numpy as np

from ps_trainer.data.cells.block import WEIGHTED, Block, Fault, add_cell, end_row
from ps_trainer.data.cells.intrinsics import int64, kernel
from ps_trainer.data.features.columns import Columns
from ps_trainer.data.formats import tokens
from ps_trainer.data.formats.libsvm import is_over, label_column, read_label
from ps_trainer.data.formats.lines import scan
from ps_trainer.data.formats.tokens import colon_or_end, column_named, line_end, skip_spaces, token_end
from ps_trainer.data.sources.source import Source

_LINE = re.compile(r"(?:[-+.\w]+|\w+:-?\d+:[-+.\deE]+)(?: +\w+:-?\d+:[-+.\deE]+)+(?:\s+#.*)?")
_NAME = re.compile(r"(?<!\S)([^\s:]+):")


def likeness(line: str, wanted: Collection[str]) -> float:
    return 1 + tokens.likeness_by_names(_NAME.findall(line), wanted) if _LINE.fullmatch(line) else 0


def names(source: Source) -> list[str]:
    return ["label", *tokens.without_gaps(tokens.names_in_head(source, _NAME))]


def read(source: Source, columns: Columns) -> Iterator[Block]:
    layout = (
        tokens.names_as_spelt(source, columns, tokens.names_in_head(source, _NAME, 20)),
        label_column(source, columns),
    )
    return (block._replace(has_weights=True) for block in scan(source, _tokenize, layout))


@kernel
def _tokenize(
    text: np.ndarray, at: int, stop: int, known: int, cells: np.ndarray, rows: np.ndarray, layout: tuple
) -> tuple[int, int]:
    table, label = layout
    filled = count = end = int64(0)
    while at < stop and filled < len(rows):
        at, count, fault = read_label(text, at, cells, count, label)
        while not is_over(text, at):
            end = token_end(text, at)
            colon = colon_or_end(text, at, end)
            if not at < colon < end or not colon + 1 < colon_or_end(text, colon + 1, end) < end - 1:
                fault = Fault.NOT_A_PAIR
                break
            count = add_cell(cells, count, column_named(text, at, colon, table), colon + 1, end, WEIGHTED)
            at = skip_spaces(text, end)
        end_row(rows[filled], count, fault, 0, at, end)
        at, filled = line_end(text, at) + 1, filled + 1
    return at, filled
