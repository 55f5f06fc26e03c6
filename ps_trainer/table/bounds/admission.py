"""Counts ids that have no row yet, in bounded memory: a blocked count-min sketch.

A key has four one-byte counters, all in one block of 64 bytes. Each virtual shard has blocks of its own,
so that the counts mean the same on any number of servers. A count may be too high, but never too low.
"""

from collections.abc import Iterator

import numpy as np

from ps_trainer.kernels import inlined, kernel
from ps_trainer.table.intrinsics import prefetch
from ps_trainer.table.keys import VIRTUAL_SHARDS, Keys, mix, virtual_shard_of
from ps_trainer.table.system.memory import Pages

_BLOCK_BYTES = 64
_COUNTERS = 4
_CHUNK_BLOCKS = 1 << 16


class Admission:
    """One server's part of the sketch. `blocks` and `restore` use block numbers that are global."""

    def __init__(self, megabytes: int, salts: np.ndarray, shard: int, servers: int) -> None:
        self.depth = (megabytes << 20) // _BLOCK_BYTES // VIRTUAL_SHARDS  # blocks per virtual shard
        self._salts, self._shard, self._servers = salts, shard, servers
        count = len(range(shard, VIRTUAL_SHARDS, servers)) * self.depth
        size = count * _BLOCK_BYTES
        self._blocks = Pages(size).view(np.uint8, size).reshape(count, _BLOCK_BYTES)
        self._changed = np.zeros(count, np.bool_)

    @property
    def nbytes(self) -> int:
        return self._blocks.nbytes + self._changed.nbytes

    def admit(self, keys: Keys, shows: np.ndarray, threshold: int) -> np.ndarray:
        """Says which keys reach the threshold with these shows, and counts the shows of the others."""
        admitted = np.empty(len(shows), np.bool_)
        places = (self._salts, self._servers, self.depth)
        _admit(self._blocks, self._changed, places, keys, shows, threshold, admitted)
        return admitted

    def age(self) -> None:
        self._changed |= self._in_use()
        self._blocks >>= 1

    def blocks(self, *, full: bool) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Numbers and counters of the blocks that are in use, or of those that changed, in chunks."""
        chosen = np.flatnonzero(self._in_use() if full else self._changed)
        for start in range(0, len(chosen), _CHUNK_BLOCKS):
            local = chosen[start : start + _CHUNK_BLOCKS]
            position, block = np.divmod(local, self.depth)
            yield (position * self._servers + self._shard) * self.depth + block, self._blocks[local]

    def restore(self, numbers: np.ndarray, counters: np.ndarray) -> None:
        """Loads this server's share of blocks that any server saved with the same `depth`."""
        virtual_shard, block = np.divmod(numbers, self.depth)
        position, server = np.divmod(virtual_shard, self._servers)
        ours = server == self._shard
        self._blocks[(position * self.depth + block)[ours]] = counters[ours]

    def forget_changes(self) -> None:
        self._changed[:] = False

    def _in_use(self) -> np.ndarray:
        return np.bitwise_or.reduce(self._blocks.view(np.uint64), axis=1) != 0


@inlined
def _locate(places: tuple[np.ndarray, int, int], keys: Keys, i: int) -> tuple[np.int64, np.uint64]:
    """A key's block, and the hash whose low bits choose its counters."""
    salts, servers, depth = places
    hash_ = mix(keys.ids[i] ^ salts[keys.tables[i]])
    first = np.int64(virtual_shard_of(keys.ids[i])) // servers * depth
    return first + (np.int64(hash_ >> np.uint64(32)) * depth >> 32), hash_


@inlined
def _counter(hash_: np.uint64, which: int) -> np.int64:
    return which * 16 + (np.int64(hash_) >> (4 * which) & 15)


@kernel
def _admit(
    blocks: np.ndarray,
    changed: np.ndarray,
    places: tuple[np.ndarray, int, int],
    keys: Keys,
    shows: np.ndarray,
    threshold: int,
    admitted: np.ndarray,
) -> None:
    for i in range(len(shows)):
        prefetch(blocks, _locate(places, keys, min(i + 8, len(shows) - 1))[0])
        block, hash_ = _locate(places, keys, i)
        count = 255
        for which in range(_COUNTERS):
            count = min(count, blocks[block, _counter(hash_, which)])
        count += int(np.ceil(shows[i]))
        admitted[i] = count >= threshold
        if not admitted[i]:
            changed[block] = True
            # Only counters below the new count are raised, which limits the error for keys that share them.
            for which in range(_COUNTERS):
                blocks[block, _counter(hash_, which)] = max(count, blocks[block, _counter(hash_, which)])
