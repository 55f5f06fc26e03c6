"""The hash index from a key to its row: open addressing with linear probing.

A slot is 0, or holds 32 bits of a key's hash above its row number plus one. The key itself is only in
the row. Probing starts at the hash scaled to the number of slots, so the slots are nearly sorted by hash,
their number need not be a power of two, and growing is one sequential sweep that reads no row.

In every kernel, `stored` is the key columns of the table's rows.
"""

import numpy as np

from ps_trainer.kernels import called, inlined, kernel
from ps_trainer.table.intrinsics import AHEAD, prefetch
from ps_trainer.table.keys import GOLDEN, Keys, mix

ABSENT = -1

HALF = np.uint64(32)  # the bits in each half of a slot
_ONE = np.uint64(1)
_USUAL_RUN = np.uint64(5)
_ROW_BITS = np.uint64(0xFFFFFFFF)


@inlined
def _hash(keys: Keys, i: int) -> np.uint64:
    return mix(keys.ids[i] + np.uint64(keys.tables[i]) * GOLDEN) >> HALF


@inlined
def _home(slots: np.ndarray, hash_: np.uint64) -> np.uint64:
    return (hash_ * np.uint64(len(slots))) >> HALF


@inlined
def _next(slots: np.ndarray, place: np.uint64) -> np.uint64:
    return place + _ONE if place + _ONE < np.uint64(len(slots)) else np.uint64(0)


@inlined
def _prefetch_run(slots: np.ndarray, hash_: np.uint64) -> None:
    """A probe takes a few slots, which often reach into the next cache line."""
    home = _home(slots, hash_)
    prefetch(slots, home)
    prefetch(slots, home + _USUAL_RUN)


@inlined
def row_in(slot: np.uint64) -> np.int64:
    """The row number in a slot, or `ABSENT` if the slot is empty."""
    return np.int64(slot & _ROW_BITS) - 1


@inlined
def _slot(hash_: np.uint64, row: int) -> np.uint64:
    return (hash_ << HALF) | np.uint64(row + 1)


@inlined
def _holds(stored: Keys, row: int, keys: Keys, i: int) -> bool:
    at = np.uint64(row)
    return (stored.ids[at] == keys.ids[i]) & (stored.tables[at] == keys.tables[i])


@called
def _place_of(slots: np.ndarray, stored: Keys, keys: Keys, i: int) -> np.uint64:
    """The slot of key `i`, or else the empty one where it belongs."""
    hash_ = _hash(keys, i)
    place = _home(slots, hash_)
    while slots[place]:
        if slots[place] >> HALF == hash_ and _holds(stored, row_in(slots[place]), keys, i):
            break
        place = _next(slots, place)
    return place


@kernel
def find(slots: np.ndarray, stored: Keys, keys: Keys, rows: np.ndarray) -> None:
    """Fills `rows` with each key's row, or `ABSENT`.

    It first matches by hash alone and compares the keys in a later loop, so that every read can be
    prefetched.
    """
    count = len(rows)
    for i in range(count):
        rows[i] = _hash(keys, i)
    for i in range(count):
        _prefetch_run(slots, np.uint64(np.uint32(rows[min(i + AHEAD, count - 1)])))
        hash_ = np.uint64(np.uint32(rows[i]))
        place = _home(slots, hash_)
        while (slots[place] != 0) & (slots[place] >> HALF != hash_):
            place = _next(slots, place)
        rows[i] = row_in(slots[place])
    for i in range(count):
        prefetch(stored.ids, max(rows[min(i + AHEAD, count - 1)], 0))
        if (rows[i] != ABSENT) & (not _holds(stored, max(rows[i], 0), keys, i)):  # one predictable branch
            rows[i] = row_in(slots[_place_of(slots, stored, keys, i)])


@kernel
def insert(slots: np.ndarray, stored: Keys, size: int, keys: Keys, rows: np.ndarray) -> int:
    """Finds keys, and gives those that are absent the rows from `size` on. Returns the new size."""
    count = len(rows)
    for i in range(count):
        _prefetch_run(slots, _hash(keys, min(i + AHEAD, count - 1)))
        place = _place_of(slots, stored, keys, i)
        if not slots[place]:
            slots[place] = _slot(_hash(keys, i), size)
            stored.ids[size], stored.tables[size] = keys.ids[i], keys.tables[i]
            size += 1
        rows[i] = row_in(slots[place])
    return size


@kernel
def remove(slots: np.ndarray, stored: Keys, rows: np.ndarray) -> None:
    """Closes each gap by shifting later slots back, so that no tombstone slows the index down over time."""
    for i in range(len(rows)):
        _prefetch_run(slots, _hash(stored, rows[min(i + AHEAD, len(rows) - 1)]))
        gap = _place_of(slots, stored, stored, np.int64(rows[i]))
        place = _next(slots, gap)
        while slots[place]:
            home = _home(slots, slots[place] >> HALF)
            stays = gap < home <= place if gap < place else (gap < home or home <= place)
            if not stays:
                slots[gap] = slots[place]
                gap = place
            place = _next(slots, place)
        slots[gap] = 0


@kernel
def redirect(slots: np.ndarray, stored: Keys, sources: np.ndarray, targets: np.ndarray) -> None:
    """Points the keys of the rows `sources` at the rows `targets`, which already hold copies of them."""
    for i in range(len(sources)):
        _prefetch_run(slots, _hash(stored, sources[min(i + AHEAD, len(sources) - 1)]))
        place = _place_of(slots, stored, stored, np.int64(sources[i]))
        slots[place] = _slot(slots[place] >> HALF, targets[i])


@kernel
def rehash(old: np.ndarray, slots: np.ndarray) -> None:
    for i in range(len(old)):
        if old[i]:
            place = _home(slots, old[i] >> HALF)
            while slots[place]:
                place = _next(slots, place)
            slots[place] = old[i]
