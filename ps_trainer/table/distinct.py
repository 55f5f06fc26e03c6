"""Removes duplicate keys by hashing, which is nine times as fast as sorting them."""

import numpy as np

from ps_trainer.kernels import allocating_kernel, kernel
from ps_trainer.table.intrinsics import AHEAD, add_scaled, prefetch
from ps_trainer.table.keys import GOLDEN


@allocating_kernel
def distinct(ids: np.ndarray, tables: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The distinct keys' ids and tables in order of appearance, and each input's index among them."""
    bits = 4
    while 1 << bits < 1.5 * len(ids):
        bits += 1
    shift, mask = np.uint64(64 - bits), np.uint64((1 << bits) - 1)
    slots = np.zeros(1 << bits, np.uint32)  # a key's index plus one; 0 is an empty slot
    found_ids, found_tables = np.empty(len(ids) + 1, np.uint64), np.empty(len(ids) + 1, np.uint16)
    places = np.empty(len(ids), np.uint32)
    for at in range(len(ids)):  # `places` first holds the slot where each key's search starts
        mixed = (ids[at] + np.uint64(tables[at]) * GOLDEN) * GOLDEN
        places[at] = ((mixed ^ (mixed >> np.uint64(32))) * GOLDEN) >> shift
    fresh = np.uint32(1)
    for at in range(len(ids)):
        prefetch(slots, places[np.uint64(min(at + AHEAD, len(ids) - 1))])
        id_, table, slot = ids[at], tables[at], np.uint64(places[at])
        # The key is written down as if it were new. That avoids a branch that the CPU cannot predict.
        found_ids[fresh], found_tables[fresh] = id_, table
        while True:
            held = np.uint32(slots[slot] | (fresh * np.uint32(slots[slot] == 0)))
            if (found_ids[held] ^ id_) | np.uint64(found_tables[held] ^ table) == 0:
                break
            slot = (slot + np.uint64(1)) & mask
        slots[slot] = held
        places[at] = held - np.uint32(1)
        fresh = np.uint32(fresh + np.uint32(held == fresh))
    return found_ids[1:fresh], found_tables[1:fresh], places


@kernel
def add_by_place(sums: np.ndarray, values: np.ndarray, places: np.ndarray, width: tuple[int, ...]) -> None:
    """`sums[places[i]] += values[i]`, in order. `width` is the row length, from `as_constant`."""
    for at in range(len(places)):
        add_scaled(sums, np.int64(places[at]) * len(width), values, at * len(width), 1, width)
