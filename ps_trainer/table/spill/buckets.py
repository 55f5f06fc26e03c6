"""The index of the keys on disk: a file of buckets, so that finding a key takes one read.

A slot is 0, or holds 32 bits of a key's hash above its row number plus one. Nothing is ever removed: a full
bucket reuses the slots whose rows are no longer `LIVE`.
"""

import secrets

import numpy as np

from ps_trainer.errors import Failure
from ps_trainer.kernels import allocating_kernel, kernel
from ps_trainer.table.index import HALF, row_in
from ps_trainer.table.intrinsics import prefetch
from ps_trainer.table.keys import GOLDEN, Keys, mix
from ps_trainer.table.system.scratch import Scratch, ScratchArray

LIVE = 128  # the bit of a row's mark that says that it holds a key

# Buckets are at most half full on average, so that fewer than one in a trillion overflows.
_SLOTS = 128
_CHANGED_AT_ONCE = 2048


class Buckets:
    def __init__(self, scratch: Scratch, marks: np.ndarray, buffer_bytes: int) -> None:
        """`marks` has a byte for each row that there will ever be."""
        self._marks, self._count = marks, 2 * len(marks) // _SLOTS + 1
        self._file = ScratchArray(scratch, np.dtype((np.uint64, _SLOTS)))
        # Large writes give the file large pages in the page cache, which are much faster to map.
        for first in range(0, self._count, _CHANGED_AT_ONCE):
            self._file.write(first, np.zeros((min(_CHANGED_AT_ONCE, self._count - first), _SLOTS), np.uint64))
        self._window_bytes = max(buffer_bytes, _CHANGED_AT_ONCE * _SLOTS * 8)
        self._salt = np.uint64(secrets.randbits(64))  # so that nobody can choose ids that share a bucket

    def slots(self, keys: Keys, first_row: int) -> np.ndarray:
        """Builds the slots for `add`, for keys that lie in consecutive rows."""
        rows = np.arange(first_row + 1, first_row + 1 + len(keys.ids), dtype=np.uint64)
        return _hashes(keys, self._salt) << HALF | rows

    def add(self, slots: np.ndarray) -> None:
        """Sorts `slots` and inserts them in one sweep of the file, so large batches are cheapest."""
        slots.sort()
        done = 0
        while done < len(slots):
            first = (int(slots[done]) >> 32) * self._count >> 32
            buckets = self._file.read(first, min(first + _CHANGED_AT_ONCE, self._count))
            if (placed := _place(buckets, first, self._count, slots[done:], self._marks)) < 0:
                raise Failure(
                    "the index of the keys on disk has overflowed by chance; run the same command again"
                )
            self._file.write(first, buckets)
            done += placed

    def candidates(self, keys: Keys) -> tuple[np.ndarray, np.ndarray]:
        """Positions in `keys`, each with a live row of the same hash. The caller must compare the keys."""
        wanted = np.sort(self.slots(keys, 0))
        numbers = ((wanted >> HALF) * np.uint64(self._count) >> HALF).astype(np.int32)
        found = [
            _match(buckets, numbers[part], wanted[part], self._marks)
            for buckets, part in self._file.windows(numbers, self._window_bytes)
        ]
        positions, rows = np.concatenate(found).T.copy()
        return positions, rows


@allocating_kernel
def _hashes(keys: Keys, salt: np.uint64) -> np.ndarray:
    hashes = np.empty(len(keys.ids), np.uint64)
    for i in range(len(hashes)):
        hashes[i] = mix(mix(keys.ids[i] ^ salt) + np.uint64(keys.tables[i]) * GOLDEN) >> HALF
    return hashes


@kernel
def _place(buckets: np.ndarray, first: int, count: int, slots: np.ndarray, marks: np.ndarray) -> int:
    """Inserts the leading sorted slots that belong in these buckets. Returns their count; -1 on overflow."""
    current, at = np.int64(-1), 0
    for i in range(len(slots)):
        number = np.int64((slots[i] >> HALF) * np.uint64(count) >> HALF) - first
        if number >= len(buckets):
            return i
        if number != current:
            current, at = number, 0
        bucket = buckets[number]
        while at < _SLOTS and bucket[at]:
            at += 1
        free = at if at < _SLOTS else 0
        while bucket[free] and marks[row_in(bucket[free])] & LIVE:
            free += 1
            if free == _SLOTS:
                return -1
        bucket[free] = slots[i]
    return len(slots)


@allocating_kernel
def _match(buckets: np.ndarray, numbers: np.ndarray, wanted: np.ndarray, marks: np.ndarray) -> np.ndarray:
    """Finds the live rows with a wanted hash. A slot of `wanted` holds a key's position instead of a row."""
    found = []  # positions and rows in turn
    for i in range(len(wanted)):
        prefetch(buckets, numbers[min(i + 4, len(wanted) - 1)])
        for slot in buckets[numbers[i]]:
            if not slot:
                break
            if slot >> HALF == wanted[i] >> HALF and marks[row_in(slot)] & LIVE:
                found.append(row_in(wanted[i]))
                found.append(row_in(slot))
    return np.array(found, np.int32).reshape(-1, 2)
