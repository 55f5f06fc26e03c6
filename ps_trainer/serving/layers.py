"""The keys of a dump in memory, as layers that never change once they are built.

A delta becomes a new layer above those of the dump before. So requests need no lock, a small delta costs
little however large the table is, and several processes can read the same memory.
"""

from collections.abc import Iterable, Iterator
from itertools import chain

import numpy as np

from ps_trainer.table.index import ABSENT
from ps_trainer.table.keys import Keys
from ps_trainer.table.rowmap import Memory, RowMap, keys_of

# Each layer costs every request a search, so one is merged into the layer below unless that is much larger.
_RATIO = 4
_FEW_KEYS = 1 << 15  # a layer of fewer is always merged into
_COPIED_AT_ONCE = 1 << 16

Change = tuple[Keys, np.ndarray | None]  # keys with their values, or with None if they were deleted


class Layer:
    """The net effect of one or more snapshots on a group of tables. Deletions apply before keys."""

    def __init__(self, width: int, *, is_bottom: bool, memory: Memory) -> None:
        self.rows, self.memory = RowMap(width, memory=memory), memory
        self.deleted = None if is_bottom else RowMap(1, memory=memory)

    def __len__(self) -> int:
        return len(self.rows) + len(self.deleted or ())

    def apply(self, keys: Keys, values: np.ndarray | None) -> None:
        if values is not None:
            rows = self.rows.insert(keys)
            self.rows.records["values"][rows] = values
            return
        self.rows.discard(keys)
        if self.deleted is not None:
            self.deleted.insert(keys)

    def changes(self) -> Iterator[Change]:
        for source in filter(None, (self.deleted, self.rows)):
            for start in range(0, len(source), _COPIED_AT_ONCE):
                part = source.records[start : start + _COPIED_AT_ONCE]
                yield keys_of(part), part["values"] if source is self.rows else None


def stack(layers: Iterable[Layer], top: Layer) -> tuple[Layer, ...]:
    """The layers with `top` above them, oldest first. None of the given ones is changed."""
    below, merging = list(layers), [top]
    if below and not len(top):
        return tuple(below)
    while below and len(below[-1]) < max(_RATIO * sum(map(len, merging)), _FEW_KEYS):
        merging.insert(0, below.pop())
    if len(merging) > 1:
        top = Layer(top.rows.dim, is_bottom=not below, memory=top.memory)
        top.rows.reserve(len(merging[0].rows))
        for change in chain.from_iterable(layer.changes() for layer in merging):
            top.apply(*change)
    return (*below, top)


def look_up(layers: tuple[Layer, ...], keys: Keys) -> tuple[np.ndarray, np.ndarray]:
    """Each key's values, and whether it is absent, in which case they are zeros."""
    rows = layers[0].rows.find(keys)
    values, absent = layers[0].rows.gather(rows), rows == ABSENT
    for layer in layers[1:]:
        if layer.deleted:
            gone = layer.deleted.find(keys) != ABSENT
            values[gone], absent[gone] = 0, True
        rows = layer.rows.find(keys)
        (found,) = (rows != ABSENT).nonzero()
        values[found], absent[found] = layer.rows.gather(rows[found]), False
    return values, absent
