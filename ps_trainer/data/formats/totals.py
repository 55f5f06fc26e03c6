"""Finds the row of totals that a spreadsheet or a report puts below its data."""

import re
from collections.abc import Iterator

import numpy as np

from ps_trainer.data.cells.block import Block, Fault

_WORD = rb"(grand |sub)?totals?|sum|summe|gesamt"
_NUMBERS = rb"""[-+\d.,;|'"%$\s\x01]|(?<=\d)e(?=[-+])"""
_TOTALS = re.compile(rb'[,;|"\s\x01]*(%b):?(?="*[,;|\t\x01])(?:%b)*+' % (_WORD, _NUMBERS), re.IGNORECASE)


def marking_totals(blocks: Iterator[Block]) -> Iterator[Block]:
    """Makes the last row of a file bad if it has only numbers after a word such as `Total`."""
    held: tuple[Block, int] | None = None  # a block that ends in such a row, until the next shows more rows
    for block in blocks:
        is_row = block.rows["fault"] != Fault.BLANK
        if held and not is_row.any():
            continue
        if held:
            yield held[0]
        filled = np.flatnonzero(is_row & (np.diff(block.rows["cells_stop"], prepend=0) > 0))
        held = (_copy(block), filled[-1]) if len(filled) and _is_totals(block, filled[-1]) else None
        if not held:
            yield block
    if held:
        held[0].rows["fault"][held[1]] = Fault.TOTALS
        yield held[0]


def _is_totals(block: Block, row: int) -> bool:
    """Where an earlier row has the same word, it is a value like any other."""
    first, (start, stop) = block.rows["start"][0], block.rows[["start", "stop"]][row].tolist()
    if not (match := _TOTALS.fullmatch(block.text[start:stop].tobytes())):
        return False
    return block.line_of(row) > 2 and match[1] not in block.text[first:start].tobytes()


def _copy(block: Block) -> Block:
    return block._replace(text=block.text.copy(), cells=block.cells.copy(), rows=block.rows.copy())
