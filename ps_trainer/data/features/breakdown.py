"""Reads `data.group` and `data.slices`, the columns that metrics are broken down by."""

import re
import unicodedata
from contextlib import suppress

import numpy as np
import xxhash

from ps_trainer.data.cells.block import FLOAT, SIGNED, TEXT, Block, Fault
from ps_trainer.data.cells.ids import AS_NUMBER, AS_TIME, BY_VALUE
from ps_trainer.data.features.columns import Columns
from ps_trainer.data.features.convert import Values
from ps_trainer.data.rows import MOST_SLICES, NO_VALUE, Breakdown

_LONGEST_NAME = 200
_MOST_NAMES = 16 * MOST_SLICES


class BreakdownReader:
    """Values are read as ids, so that they are the same in every format."""

    def __init__(self, columns: Columns) -> None:
        self._columns = columns
        self._names = {NO_VALUE: ""}

    def read(self, block: Block, values: Values) -> Breakdown:
        data = self._columns.data
        if len(self._names) > _MOST_NAMES * len(data.slices) + 1:
            self._names = {NO_VALUE: ""}  # a new dict, since rows that were read earlier refer to the old one
        slices = np.empty((len(values.numbers), len(data.slices)), np.uint64)
        for number, name in enumerate(data.slices):
            slices[:, number] = ids = self._first_ids(values, name)
            self._learn_names(block, self._columns.index[name], ids)
        return Breakdown(self._first_ids(values, data.group) if data.group else None, slices, self._names)

    def _first_ids(self, values: Values, name: str) -> np.ndarray:
        field, fields = self._columns.id_names.index(name), len(self._columns.id_names)
        starts, stops = values.offsets[field:-1:fields], values.offsets[field + 1 :: fields]
        ids, filled = np.full(len(starts), NO_VALUE, np.uint64), starts < stops
        ids[filled] = values.ids[starts[filled]]
        return ids

    def _learn_names(self, block: Block, column: int, ids: np.ndarray) -> None:
        """Records the text of new slice values. It keeps extra ones, since rows may yet be shuffled."""
        rows = np.sort(np.unique(ids, return_index=True)[1])[:_MOST_NAMES]
        if new := [row for row in rows.tolist() if int(ids[row]) not in self._names]:
            own = np.flatnonzero(block.cells["column"] == column)
            rule = int(self._columns.table[column]["rule"])
            first_cells = np.append(0, block.rows["cells_stop"][:-1])[block.rows["fault"] == Fault.NONE]
            cells = block.cells[own[np.searchsorted(own, first_cells[new])]]
            for id_, (start, stop, _, kind) in zip(ids[new].tolist(), cells.tolist(), strict=True):
                self._names[id_] = _name(id_, block.text[start:stop].tobytes().strip(), kind, rule)


def only_first_fields(values: Values, kept: int, fields: int) -> Values:
    """Drops the ids of the group and slice columns, which come after the features in each row."""
    starts = values.offsets[:-1].reshape(-1, fields)
    sizes = values.offsets[fields::fields] - starts[:, kept]
    dropped_before = np.cumsum(sizes) - sizes
    stays = np.ones(len(values.ids), bool)
    stays[np.repeat(starts[:, kept] - dropped_before, sizes) + np.arange(sizes.sum())] = False
    offsets = np.append(starts[:, :kept] - dropped_before[:, None], len(stays) - sizes.sum())
    weights = None if values.id_weights is None else values.id_weights[stays]
    return values._replace(ids=values.ids[stays], id_weights=weights, offsets=offsets)


def _name(id_: int, cell: bytes, kind: int, rule: int) -> str:
    """The label of a slice: the text that was hashed to the id, or else the id as a time or a number."""
    text, type_ = cell.decode(errors="replace") if kind == TEXT else "", rule % BY_VALUE
    for form in text, unicodedata.normalize("NFC", text), text[1:-1].strip():
        if xxhash.xxh64_intdigest(form.encode()) == id_:
            return form[:_LONGEST_NAME]
    if rule == BY_VALUE:  # the cell shows its type
        if text.lower() in ("true", "false"):
            return text.lower()
        type_ = AS_TIME if re.match(r"\d{4}-", text) else AS_NUMBER
    if type_ == AS_TIME:
        return str(np.uint64(id_).view("datetime64[us]")).removesuffix(".000000")
    if type_ == AS_NUMBER and kind < SIGNED:
        with suppress(ValueError):
            if np.float64(cell).view(np.uint64) == id_ != 0:  # a fraction's id is its bits
                return str(float(cell))
    signed = kind in (SIGNED, FLOAT) or (kind < SIGNED and cell.startswith(b"-"))
    return str(id_ - 2**64 if signed and id_ >= 2**63 else id_)
