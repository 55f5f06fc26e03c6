"""A tokenized block of a file: where each row's cells are, or why the row is bad."""

from collections.abc import Callable
from enum import IntEnum
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from ps_trainer.data.cells.intrinsics import padded
from ps_trainer.kernels import inlined

if TYPE_CHECKING:
    import pyarrow as pa

MAX_LINE_BYTES = 16 << 20
MAX_QUOTED_BYTES = 256 << 10  # of a CSV row with line breaks inside its cells
MAX_ROW_IDS = 100_000
BLOCK_ROWS, _BLOCK_PLACES = 4096, 4 << 20
_SHOWN_BYTES = 60
UNUSED = -1  # in place of the number of a column that the config does not name

# The kinds of cell. TEXT may be any text, NUMERIC must be a number, and WEIGHTED is `id:weight`.
# The others are eight bytes of binary. ROUNDED is a FLOAT that was stored too narrowly to be an exact id.
TEXT, NUMERIC, WEIGHTED, SIGNED, UNSIGNED, FLOAT, ROUNDED = range(7)


class Fault(IntEnum):
    """Why a row is not trained on. Members are numbered in order, and each has its message as `words`."""

    words: str

    def __new__(cls, words: str) -> "Fault":
        member = int.__new__(cls, len(cls.__members__))
        member._value_, member.words = int(member), words
        return member

    NONE = "is good"
    BLANK = "is blank"  # also a repeated header; such a line is skipped and not counted
    LONG_LINE = f"is longer than the limit of {MAX_LINE_BYTES >> 20} MiB"
    FIELD_COUNT = "has the wrong number of fields, {detail}: {text}"
    OPEN_QUOTE = f"opens a quote that does not end its cell within {MAX_QUOTED_BYTES >> 10} KiB: {{text}}"
    BACKSLASH = "has a quote after a backslash, as Spark writes it; set data.escape to backslash: {text}"
    OTHER_HEADER = "is a second header with the columns in another order; keep such files apart"
    TOTALS = "is a row of totals; remove it: {text}"
    SLOT_SIZE = 'has {text} where the count of slot "{slot}" should be'
    SLOT_CUT = 'ends before slot "{slot}" does'
    LEFT_OVER = "goes on with {text} after the last slot of data.columns"
    NOT_A_PAIR = "has {text}, which lacks a colon or what stands on one side of it"
    NOT_JSON = "is not one JSON object, from {text} on"
    MANY_IDS = f"has more than the limit of {MAX_ROW_IDS:,} ids"
    # The faults from here on are about one column, whose number is the row's `detail`.
    NESTED = "holds {text}, which is neither a value nor a list of values"
    NOT_A_NUMBER = "holds {text}, which is not a number"
    NOT_FINITE = "holds {text}, which is too large for float32"
    NOT_AN_ID = "holds {text}, which is not a plain decimal id"
    ID_RANGE = "holds {text}, which does not fit 64 bits"
    LOST_DIGITS = "holds {text}, a float that has lost digits; store ids as integers or text"
    FLOAT_AS_TEXT = "holds the float {text}, but has `type: text`, where 1.10 is not 1.1; give it as text"
    NOT_UTF8 = "holds {text}, which is not UTF-8; if the file has another encoding, set data.encoding"
    ID_WEIGHT = "holds {text}, which is not an id with a finite weight after it"
    NUMBER_COUNT = "does not hold exactly {size}, as its `size` says"
    EMPTY = "is empty or absent"
    LABEL = "holds {text}, which is not a label (0 or 1, -1 or 1, false or true)"
    GRADE = "holds {text}, which is not a grade (0 or more)"
    NEGATIVE_WEIGHT = "holds {text}, but a weight cannot be negative"
    THOUSANDS = (
        "holds {text}, but with decimal commas or semicolons a point may stand between thousands; "
        "save it without thousands separators, or with commas between the cells"
    )
    OPEN_LIST = "holds {text}, a list with a quote that does not close"
    CUT_LIST = "holds a list that was shortened with ... when it was printed; save it whole, or as Parquet"
    NOT_A_TIME = "holds {text}, which is not a time such as 2024-01-31 10:00:00+01:00"
    SPELLING = "is good, but has an id that depends on how its value is spelt"  # never ends up in a row


CELL = np.dtype([("start", "u4"), ("stop", "u4"), ("column", "u2"), ("kind", "u2")])
ROW = np.dtype(
    [
        ("cells_stop", "u4"),  # the row's cells start where those of the row before stop
        ("breaks", "u4"),  # line breaks inside the row
        ("fault", "u4"),
        ("detail", "u4"),
        ("start", "u4"),  # the text that is at fault
        ("stop", "u4"),
        ("kind", "u4"),
    ]
)


class Block(NamedTuple):
    """Some rows of a file. A block is valid only until the next is read, because its arrays are reused."""

    text: np.ndarray  # uint8
    cells: np.ndarray  # CELL; several values of one column are several cells
    rows: np.ndarray  # ROW
    first_line: Callable[[], int]  # a function, since it may have to count the lines of earlier splits
    keep: "pa.Table | None" = None  # `data.keep` of a typed format; text formats have it as cells
    size: int = 0  # the bytes of text that the rows were read from

    def slice(self, start: int, stop: int) -> "Block":
        """Returns one or more of the rows as a block with faults of its own."""
        rows, first = self.rows[start:stop].copy(), self.rows["cells_stop"][start - 1] if start else 0
        cells = self.cells[first : rows["cells_stop"][-1]]
        rows["cells_stop"] -= first
        keep = None if self.keep is None else self.keep[start:stop]
        return Block(self.text, cells, rows, lambda: self.line_of(start), keep)

    def line_of(self, row: int) -> int:
        return self.first_line() + int(row) + int(self.rows["breaks"][:row].sum())

    def text_at_fault(self, index: int) -> str:
        start, stop, kind = self.rows[["start", "stop", "kind"]][index].tolist()
        if kind >= SIGNED:
            return str(self.text[start:stop].view({SIGNED: "i8", UNSIGNED: "u8"}.get(kind, "f8"))[0].item())
        text = self.text[start:stop][:_SHOWN_BYTES].tobytes().decode(errors="backslashreplace").strip()
        printable = "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)
        return f'"{printable}{"..." if stop - start > _SHOWN_BYTES else ""}"'


def rows_per_block(row_width: int) -> int:
    return max(min(BLOCK_ROWS, _BLOCK_PLACES // max(row_width, 1)), 1)


def bad_row(fault: Fault, first_line: Callable[[], int], size: int = 0) -> Block:
    """Makes the block of a row that is too large to be read."""
    rows = np.zeros(1, ROW)
    rows["fault"] = fault
    return Block(padded(b""), np.zeros(0, CELL), rows, first_line, size=size)


@inlined
def add_cell(cells: np.ndarray, count: int, column: int, start: int, stop: int, kind: int) -> int:
    """Appends a cell unless it is empty or unused, and returns the new count of cells.

    There is no check for room: `cells` holds one cell for every two bytes of text.
    """
    if column == UNUSED or start == stop:
        return count
    cell = cells[np.uintp(count)]
    cell.start, cell.stop, cell.column, cell.kind = start, stop, column, kind
    return count + 1


@inlined
def end_row(row: np.record, count: int, fault: int, detail: int, start: int, stop: int) -> None:
    row.cells_stop, row.breaks, row.kind = count, 0, TEXT
    row.fault, row.detail, row.start, row.stop = fault, detail, start, stop
