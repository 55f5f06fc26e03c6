"""Finds versions such as `1.10` in a column whose feature has no `type`, and so reads them as numbers."""

import numpy as np

from ps_trainer.data.cells.block import TEXT, Block
from ps_trainer.errors import UserError


def refuse_versions(block: Block, column: int, name: str) -> None:
    """No program prints one number as both `1.1` and `1.10`, but a count of releases reaches both."""
    cells = block.cells[(block.cells["column"] == column) & (block.cells["kind"] == TEXT)]
    firsts = _before(block.text, cells, b".1")
    for major in np.intersect1d(firsts, _before(block.text, cells, b".10")).tolist():
        if (major := major.decode(errors="replace")).isdecimal():
            raise UserError(
                f'column "{name}" holds both {major}.1 and {major}.10. Give its feature `type: text` '
                "if they differ, as versions do, or `type: number` if they are one value"
            )


def _before(text: np.ndarray, cells: np.ndarray, ending: bytes) -> np.ndarray:
    """What comes before the ending, in the cells that have it after at most eight bytes."""
    starts, stops = cells["start"].astype(np.int64), cells["stop"].astype(np.int64) - len(ending)
    fits = (starts < stops) & (stops - starts <= 8)
    for offset, value in enumerate(ending):
        fits &= text[stops + offset] == value
    places = starts[fits, None] + np.arange(8)
    return (text[places] * (places < stops[fits, None])).view("S8").ravel()
