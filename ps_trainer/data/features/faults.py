"""The reason why a row is bad, in words."""

import struct

import numpy as np

from ps_trainer.data.cells.block import (
    FLOAT,
    MAX_LINE_BYTES,
    MAX_QUOTED_BYTES,
    MAX_ROW_IDS,
    SIGNED,
    UNSIGNED,
    Fault,
)
from ps_trainer.data.features.columns import Columns

_SHOWN_BYTES = 60
_BINARY = {SIGNED: "<q", UNSIGNED: "<Q", FLOAT: "<d"}
_OF_ROWS = {
    Fault.LONG_LINE: f"is longer than the limit of {MAX_LINE_BYTES >> 20} MiB",
    Fault.FIELD_COUNT: "has the wrong number of fields, {detail}: {text}",
    Fault.OPEN_QUOTE: f"opens a quote that does not end its cell within {MAX_QUOTED_BYTES >> 10} KiB: "
    "{text}",
    Fault.SLOT_SIZE: 'has {text} where the count of slot "{slot}" should be',
    Fault.SLOT_CUT: 'ends before slot "{slot}" does',
    Fault.LEFT_OVER: "goes on with {text} after the last slot of data.columns",
    Fault.NOT_A_PAIR: "has {text}, which lacks a colon or what stands on one side of it",
    Fault.NOT_JSON: "is not one JSON object, from {text} on",
    Fault.MANY_IDS: f"has more than the limit of {MAX_ROW_IDS:,} ids",
}
_OF_COLUMNS = {
    Fault.NESTED: "holds {text}, which is neither a value nor a list of values",
    Fault.NOT_A_NUMBER: "holds {text}, which is not a number",
    Fault.NOT_FINITE: "holds {text}, which is too large for float32",
    Fault.NOT_AN_ID: "holds {text}, which is not a plain decimal id",
    Fault.ID_RANGE: "holds {text}, which does not fit 64 bits",
    Fault.LOST_DIGITS: "holds {text}, a float that has lost digits; store ids as integers or text",
    Fault.NOT_UTF8: "holds {text}, which is not UTF-8; if the file has another encoding, set data.encoding",
    Fault.ID_WEIGHT: "holds {text}, which is not an id, a colon and a finite weight",
    Fault.NUMBER_COUNT: "does not hold exactly {size}, as its `size` says",
    Fault.EMPTY: "is empty or absent",
    Fault.LABEL: "holds {text}, which is not a label (0 or 1, -1 or 1, false or true)",
    Fault.NEGATIVE_WEIGHT: "holds {text}, but a weight cannot be negative",
    Fault.THOUSANDS: "holds {text}, but the file has decimal commas; save it without thousands separators",
}


def explain(text: np.ndarray, row: np.void, columns: Columns) -> str:
    fault, detail = Fault(row["fault"]), int(row["detail"])
    shown = _show(text[row["start"] : row["stop"]][: _SHOWN_BYTES + 1].tobytes(), int(row["kind"]))
    if fault in _OF_ROWS:
        slots = columns.data.columns or ()
        return _OF_ROWS[fault].format(text=shown, detail=detail, slot="".join(slots[detail : detail + 1]))
    size = columns.table[detail]["size"]
    reason = _OF_COLUMNS[fault].format(text=shown, size=f"{size} numbers" if size > 1 else "one number")
    return f'column "{columns.names[detail]}" {reason}'


def _show(content: bytes, kind: int) -> str:
    if kind in _BINARY:
        return str(struct.unpack(_BINARY[kind], content)[0])
    text = content[:_SHOWN_BYTES].decode(errors="backslashreplace").strip()
    printable = "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)
    return f'"{printable}{"..." if len(content) > _SHOWN_BYTES else ""}"'
