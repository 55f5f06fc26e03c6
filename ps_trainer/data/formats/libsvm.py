"""libsvm text: a label, then `id:weight` for each id. All ids belong to one feature, whatever its name."""

import re
from collections.abc import Collection, Iterator

import numpy as np

from ps_trainer.data.cells.block import NUMERIC, UNUSED, WEIGHTED, Block, Fault, add_cell, end_row
from ps_trainer.data.cells.intrinsics import byte, inlined, int64, kernel, word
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
from ps_trainer.errors import UserError

COMMENT = ord("#")
_QUERY = np.uint32(int.from_bytes(b"qid:", "little"))
_LINE = re.compile(r"[-+.\w]+(?:\s+(?:\d+|qid):[-+.\deE]+)+(?:\s+#.*)?")


def likeness(line: str, wanted: Collection[str]) -> float:
    return bool(_LINE.fullmatch(line))


def names(source: Source) -> list[str]:
    return ["label", "features"]


def read(source: Source, columns: Columns) -> Iterator[Block]:
    """An id that the config names, as in `dense: [1..13]`, is a column of numbers instead."""
    features = [name for name in columns.id_names if name not in ("qid", *columns.data.label)]
    if len(features) > 1:
        raise UserError(
            f"{source.name}: libsvm text has one sparse feature, but data.sparse reads {len(features)}"
        )
    named = {name: column for name, column in columns.index.items() if name not in features}
    others = columns.index[features[0]] if features else UNUSED
    layout = tokens.name_table(named), label_column(source, columns), others
    return (block._replace(has_weights=True) for block in scan(source, _tokenize, layout))


def label_column(source: Source, columns: Columns) -> int:
    if len(columns.labels) > 1:
        raise UserError(f"{source.name}: this format has one label, but data.label names several")
    return columns.index.get(columns.data.label[0], UNUSED)


@inlined
def is_over(text: np.ndarray, at: int) -> bool:
    return byte(text, at) == NEWLINE or byte(text, at) == COMMENT


@inlined
def read_label(
    text: np.ndarray, at: int, cells: np.ndarray, count: int, label: int
) -> tuple[int, int, Fault]:
    """Returns where the pairs start. A line to be scored may have no label."""
    at = skip_spaces(text, at)
    if is_over(text, at):
        return at, count, Fault.BLANK
    end = token_end(text, at)
    if colon_or_end(text, at, end) < end:
        return at, count, Fault.NONE
    return skip_spaces(text, end), add_cell(cells, count, label, at, end, NUMERIC), Fault.NONE


@kernel
def _tokenize(
    text: np.ndarray, at: int, stop: int, known: int, cells: np.ndarray, rows: np.ndarray, layout: tuple
) -> tuple[int, int]:
    table, label, others = layout
    filled = count = end = int64(0)
    while at < stop and filled < len(rows):
        at, count, fault = read_label(text, at, cells, count, label)
        while not is_over(text, at):
            end = token_end(text, at)
            colon = colon_or_end(text, at, end)
            if not at < colon < end - 1:
                fault = Fault.NOT_A_PAIR
                break
            column = column_named(text, at, colon, table)
            if column != UNUSED or np.uint32(word(text, at)) == _QUERY:
                count = add_cell(cells, count, column, colon + 1, end, NUMERIC)
            else:
                count = add_cell(cells, count, others, at, end, WEIGHTED)
            at = skip_spaces(text, end)
        end_row(rows[filled], count, fault, 0, at, end)
        at, filled = line_end(text, at) + 1, filled + 1
    return at, filled
