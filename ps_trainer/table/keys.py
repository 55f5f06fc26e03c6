"""The keys of the tables, and the hash that assigns each key to a server."""

from typing import NamedTuple

import numpy as np

from ps_trainer.kernels import allocating_kernel, inlined

# Stored checkpoints depend on this number and on `mix`, so neither may change.
VIRTUAL_SHARDS = 1024
GOLDEN = np.uint64(0x9E3779B97F4A7C15)


class Keys(NamedTuple):
    ids: np.ndarray  # uint64
    tables: np.ndarray  # uint16: positions in `Layout.names`

    def take(self, which: np.ndarray | slice) -> "Keys":
        return Keys(self.ids[which], self.tables[which])


class Sums(NamedTuple):
    """The update for some keys: each key's gradient and counts, summed over the rows of data."""

    values: np.ndarray  # the gradient, or under geo how far the key's weights and state moved
    shows: np.ndarray
    clicks: np.ndarray
    pending: np.ndarray | None = None  # the increments of the keys' stats; None without stats
    item_shows: np.ndarray | None = None  # the shows as a retrieval model's item; None for other models

    def take(self, which: slice) -> "Sums":
        return Sums._make(None if each is None else each[which] for each in self)


@inlined
def mix(value: np.uint64) -> np.uint64:
    """The finalizer of SplitMix64: one to one, and every bit of the input moves every bit of the output."""
    value = (value ^ (value >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    value = (value ^ (value >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return value ^ (value >> np.uint64(31))


@inlined
def virtual_shard_of(id_: np.uint64) -> np.uint32:
    return np.uint32(mix(id_) % np.uint64(VIRTUAL_SHARDS))


@inlined
def server_of(id_: np.uint64, servers: int) -> np.int64:
    return np.int64(virtual_shard_of(id_) % np.uint32(servers))


@allocating_kernel
def held_by(ids: np.ndarray, server: int, servers: int) -> np.ndarray:
    held = np.empty(len(ids), np.bool_)
    for i in range(len(ids)):
        held[i] = server_of(ids[i], servers) == server
    return held
