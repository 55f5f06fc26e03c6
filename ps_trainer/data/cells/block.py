"""What a format makes of a block of a file: where each row's cells are, or why the row is bad."""

from collections.abc import Callable
from enum import IntEnum
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from ps_trainer.data.cells.intrinsics import inlined

if TYPE_CHECKING:
    import pyarrow as pa

MAX_LINE_BYTES = 16 << 20
MAX_QUOTED_BYTES = 256 << 10  # of a CSV row with line breaks inside its cells
MAX_ROW_IDS = 100_000
BLOCK_ROWS = 4096
UNUSED = -1  # in place of the number of a column that the config does not name

# The kinds of cell. The last three are eight bytes of binary.
TEXT, NUMERIC, WEIGHTED, SIGNED, UNSIGNED, FLOAT = range(6)


class Fault(IntEnum):
    """Why a row is not trained on. `faults.py` has the words."""

    NONE = 0
    BLANK = 1  # no row at all, so it is not counted
    LONG_LINE = 2
    FIELD_COUNT = 3
    OPEN_QUOTE = 4
    SLOT_SIZE = 5
    SLOT_CUT = 6
    LEFT_OVER = 7
    NOT_A_PAIR = 8
    NOT_JSON = 9
    MANY_IDS = 10
    # From here on, a row's `detail` is a column.
    NESTED = 11
    NOT_A_NUMBER = 12
    NOT_FINITE = 13
    NOT_AN_ID = 14
    ID_RANGE = 15
    LOST_DIGITS = 16
    NOT_UTF8 = 17
    ID_WEIGHT = 18
    NUMBER_COUNT = 19
    EMPTY = 20
    LABEL = 21
    NEGATIVE_WEIGHT = 22
    THOUSANDS = 23


CELL = np.dtype([("start", "u4"), ("stop", "u4"), ("column", "u2"), ("kind", "u2")])
ROW = np.dtype(
    [
        ("cells_stop", "u4"),  # its cells start where those of the row before stop
        ("breaks", "u4"),  # line breaks inside it
        ("fault", "u4"),
        ("detail", "u4"),
        ("start", "u4"),  # the text that is at fault
        ("stop", "u4"),
        ("kind", "u4"),
    ]
)


class Block(NamedTuple):
    """Valid only until the next block is asked for, since the arrays are used again."""

    text: np.ndarray  # uint8
    cells: np.ndarray  # CELL; several values of one column are several cells
    rows: np.ndarray  # ROW
    first_line: Callable[[], int]  # a function, since it may have to count the lines of earlier splits
    has_weights: bool = False  # whether any cell may be WEIGHTED
    keep: "pa.Table | None" = None  # from a format that has types; otherwise kept columns are cells

    def line_of(self, row: int) -> int:
        return self.first_line() + int(row) + int(self.rows["breaks"][:row].sum())


@inlined
def add_cell(cells: np.ndarray, count: int, column: int, start: int, stop: int, kind: int) -> int:
    """Returns the new count. There is room for one cell for every two bytes of text."""
    if column == UNUSED or start == stop:
        return count
    cell = cells[np.uintp(count)]
    cell.start, cell.stop, cell.column, cell.kind = start, stop, column, kind
    return count + 1


@inlined
def end_row(row: np.record, count: int, fault: int, detail: int, start: int, stop: int) -> None:
    row.cells_stop, row.breaks, row.kind = count, 0, TEXT
    row.fault, row.detail, row.start, row.stop = fault, detail, start, stop
