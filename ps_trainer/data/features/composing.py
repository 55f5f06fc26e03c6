"""Puts cells into Unicode's composed form, NFC, so that `é` is one id however it is encoded."""

import unicodedata

import numpy as np

from ps_trainer.data.cells.block import TEXT, Block
from ps_trainer.data.cells.intrinsics import PADDING, padded

_END = 0xFF  # follows each cell in the joined text; UTF-8 never has this byte


def composed(block: Block, is_wanted: np.ndarray) -> Block | None:
    """Returns a copy of a block with the wanted columns composed, or None if they are so already."""
    own = np.flatnonzero(is_wanted[block.cells["column"]] & (block.cells["kind"] == TEXT))
    starts, stops = (block.cells[edge][own].astype(np.int64) for edge in ("start", "stop"))
    sizes = stops - starts + 1
    ends = np.cumsum(sizes)
    joined = block.text[np.repeat(starts - ends + sizes, sizes) + np.arange(ends[-1])]
    joined[joined == _END] = _END - 1  # such a cell is still not UTF-8
    joined[ends - 1] = _END
    before = joined.tobytes().decode(errors="surrogateescape")
    if (after := unicodedata.normalize("NFC", before)) == before:
        return None
    added, cells = padded(after.encode(errors="surrogateescape")), block.cells.copy()
    ends = len(block.text) + np.flatnonzero(added == _END)
    cells["start"][own], cells["stop"][own] = np.append(len(block.text) + PADDING, ends[:-1] + 1), ends
    return block._replace(text=np.concatenate([block.text, added]), cells=cells, rows=block.rows.copy())


def blame_original(block: Block, copy: Block) -> None:
    """Where a fault of the composed copy names added text, has it name that cell in the block instead."""
    if len(moved := np.flatnonzero(copy.rows["start"] >= len(block.text))):
        own = np.flatnonzero(copy.cells["start"] >= len(block.text))
        cells = own[np.searchsorted(copy.cells["start"][own], copy.rows["start"][moved], "right") - 1]
        for edge in "start", "stop":
            copy.rows[edge][moved] = block.cells[edge][cells]
