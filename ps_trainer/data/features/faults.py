"""Explains in words why a row is bad."""

import struct

from ps_trainer.data.cells.block import FLOAT, SIGNED, UNSIGNED, Block, Fault
from ps_trainer.data.features.columns import Columns

_SHOWN_BYTES = 60
_BINARY = {SIGNED: "<q", UNSIGNED: "<Q", FLOAT: "<d"}


def explain(block: Block, index: int, columns: Columns) -> str:
    row = block.rows[index]
    fault, detail = list(Fault)[row["fault"]], int(row["detail"])
    shown = _show(block.text[row["start"] : row["stop"]][: _SHOWN_BYTES + 1].tobytes(), int(row["kind"]))
    if fault < Fault.NESTED:
        slots = columns.data.columns or ()
        return fault.words.format(text=shown, detail=detail, slot="".join(slots[detail : detail + 1]))
    size = columns.table[detail]["size"]
    reason = fault.words.format(text=shown, size=f"{size} numbers" if size > 1 else "one number")
    return f'column "{columns.names[detail]}" {reason}'


def _show(content: bytes, kind: int) -> str:
    if kind in _BINARY:
        return str(struct.unpack(_BINARY[kind], content)[0])
    text = content[:_SHOWN_BYTES].decode(errors="backslashreplace").strip()
    printable = "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)
    return f'"{printable}{"..." if len(content) > _SHOWN_BYTES else ""}"'
