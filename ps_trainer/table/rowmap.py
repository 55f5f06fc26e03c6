"""A map from keys to rows of numbers, which lie one after another in memory that grows in place."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ps_trainer.errors import Failure
from ps_trainer.kernels import kernel
from ps_trainer.table import index
from ps_trainer.table.intrinsics import AHEAD, as_constant, prefetch
from ps_trainer.table.keys import Keys
from ps_trainer.table.system.memory import Pages

_LEAST_ROWS = 1024
MOST_ROWS = 2**31 - 1
TOO_MANY_KEYS = "a server cannot hold 2^31 keys: raise cluster.servers, or set embedding.max_keys"
_MOVED_AT_ONCE = 1 << 14
# The load factor at which the index grows, and its growth factor.
_INDEX, _TIGHT_INDEX = (0.75, 1.5), (0.8, 1.2)

Memory = Callable[[int], Pages]


class RowMap:
    """A table without an optimizer, as serving uses it. Row numbers are valid until the next deletion.

    Any number of threads may read at once, but a thread that changes the map needs exclusive access.
    """

    def __init__(
        self, dim: int, row_type: np.dtype | None = None, *, memory: Memory = Pages, tight: bool = False
    ) -> None:
        """`row_type` starts with the weights, and needs the fields `table` and `id`.

        In shared `memory`, a map that no longer changes can be pickled for other processes, without a copy.
        """
        self.dim = dim
        self.row_type = row_type or np.dtype(
            [("values", np.float32, (dim,)), ("table", np.uint16), ("id", np.uint64)], align=True
        )
        self._size = 0
        self._no_weights = np.zeros(dim, np.float32)
        self._constant_dim = as_constant(dim)
        self._memory, (self._load, self._growth) = memory, _TIGHT_INDEX if tight else _INDEX
        self._slot_pages = self._memory(_LEAST_ROWS * 8)
        self._slots = self._slot_pages.view(np.uint64, _LEAST_ROWS)
        self._pages = self._memory(_LEAST_ROWS * self.row_type.itemsize)
        self._view(_LEAST_ROWS)

    def __getstate__(self) -> tuple[dict[str, Any], int, int]:
        views = ("_slots", "_records", "_cells", "_stored")
        return {k: v for k, v in vars(self).items() if k not in views}, len(self._slots), len(self._records)

    def __setstate__(self, state: tuple[dict[str, Any], int, int]) -> None:
        attributes, slots, capacity = state
        vars(self).update(attributes)
        self._slots = self._slot_pages.view(np.uint64, slots)
        self._view(capacity)

    def __len__(self) -> int:
        return self._size

    @property
    def nbytes(self) -> int:
        return self._size * self.row_type.itemsize + self._slots.nbytes

    @property
    def records(self) -> np.ndarray:
        """The rows in use, as a structured view. While a view is alive, growing has to copy the rows."""
        return self._records[: self._size]

    def find(self, keys: Keys) -> np.ndarray:
        """Each key's row, or `ABSENT`."""
        rows = np.empty(len(keys.ids), np.int32)
        self._find(keys, rows)
        return rows

    def gather(self, rows: np.ndarray) -> np.ndarray:
        """A copy of the weights. An absent key has zeros."""
        weights = np.empty((len(rows), self.dim), np.float32)
        gather(self._cells, rows, self._no_weights, self._constant_dim, weights)
        return weights

    def insert(self, keys: Keys) -> np.ndarray:
        """Each key's row. Absent keys get new ones at the end, in order, which hold zeros."""
        self.reserve(self._size + len(keys.ids))
        rows = np.empty(len(keys.ids), np.int32)
        self._size = index.insert(self._slots, self._stored, self._size, keys, rows)
        return rows

    def delete(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Deletes distinct rows. The last rows fill the gaps; returns their old and their new numbers."""
        size = self._size - len(rows)
        survives = np.ones(len(rows), np.bool_)
        survives[rows[rows >= size] - size] = False
        sources, targets = (size + np.flatnonzero(survives)).astype(np.int32), rows[rows < size]
        index.remove(self._slots, self._stored, rows)
        lines = as_bytes(self._records)
        for start in range(0, len(sources), _MOVED_AT_ONCE):
            part = slice(start, start + _MOVED_AT_ONCE)
            lines[targets[part]] = lines[sources[part]]
        index.redirect(self._slots, self._stored, sources, targets)
        self._pages.release(size * self.row_type.itemsize, self._size * self.row_type.itemsize)
        self._size = size
        return sources, targets

    def discard(self, keys: Keys) -> None:
        """Deletes these keys, and ignores any that are absent."""
        rows = self.find(keys)
        self.delete(np.unique(rows[rows != index.ABSENT]))

    def reserve(self, count: int) -> None:
        """Makes room for `count` keys in all."""
        if count > MOST_ROWS:
            raise Failure(TOO_MANY_KEYS)
        try:
            if count > len(self._records):
                self._grow_rows(max(count, len(self._records) * 5 // 4))
            if count > len(self._slots) * self._load:
                self._grow_index(max(int(count / self._load) + 1, int(len(self._slots) * self._growth)))
        except OSError as error:
            raise Failure(
                f"no memory for {count:,} keys ({error.strerror}): add servers, "
                "or set embedding.memory_mb or embedding.max_keys. To serve them, give a spill path"
            ) from error

    def _find(self, keys: Keys, rows: np.ndarray) -> None:
        index.find(self._slots, self._stored, keys, rows)

    def _grow_rows(self, capacity: int) -> None:
        usable = len(self._records)
        del self._records, self._cells, self._stored
        try:
            self._pages.grow(capacity * self.row_type.itemsize)
            usable = capacity
        finally:
            self._view(usable)

    def _grow_index(self, count: int) -> None:
        pages = self._memory(count * 8)
        slots = pages.view(np.uint64, count)
        index.rehash(self._slots, slots)
        self._slot_pages, self._slots = pages, slots

    def _view(self, capacity: int) -> None:
        self._records = self._pages.view(self.row_type, capacity)
        size = self.row_type.itemsize
        self._cells = np.ndarray((capacity, size // 4), np.float32, self._records, strides=(size, 4))
        self._stored = Keys(self._records["id"], self._records["table"])


def keys_of(records: np.ndarray) -> Keys:
    return Keys(records["id"].copy(), records["table"].copy())


def as_bytes(records: np.ndarray) -> np.ndarray:
    """A view whose items NumPy copies whole, and not field by field."""
    return records.view(f"V{records.itemsize}")


def joined(parts: list[np.ndarray]) -> np.ndarray:
    return parts[0] if len(parts) == 1 else np.concatenate(list(map(as_bytes, parts))).view(parts[0].dtype)


@kernel
def gather(
    cells: np.ndarray, rows: np.ndarray, zeros: np.ndarray, dim: tuple[int, ...], weights: np.ndarray
) -> None:
    for i in range(len(rows)):
        prefetch(cells, rows[min(i + AHEAD, len(rows) - 1)])
        source = cells[np.uint64(rows[i])] if rows[i] >= 0 else zeros
        for j in range(len(dim)):
            weights[i, j] = source[j]
