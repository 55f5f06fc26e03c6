"""Gives the rows of a text file the values that its folders' names hold, as `country=de/` does."""

from collections.abc import Mapping

import numpy as np

from ps_trainer.data.cells.block import CELL, TEXT, Block
from ps_trainer.data.cells.intrinsics import PADDING, padded


def with_constants(block: Block, values: Mapping[int, str]) -> Block:
    """Returns a copy of a block in which each row also has these values, which are given by column."""
    contents = [value.encode(errors="surrogateescape") for value in values.values()]
    added, rows = np.empty(len(values), CELL), block.rows.copy()
    ends = len(block.text) + PADDING + np.cumsum([0, *map(len, contents)])
    added["start"], added["stop"], added["column"], added["kind"] = ends[:-1], ends[1:], list(values), TEXT
    places = rows["cells_stop"].astype(np.intp).repeat(len(added))
    cells = np.insert(block.cells, places, np.tile(added, len(rows)))
    rows["cells_stop"] += len(added) * np.arange(1, len(rows) + 1, dtype=np.uint32)
    return block._replace(
        text=np.concatenate([block.text, padded(b"".join(contents))]), cells=cells, rows=rows
    )
