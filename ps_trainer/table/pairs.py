"""The ids of pairs of features. All pairs share one table, whose keys have stats and no weights.

The upper half of a pair's id is a hash of one feature's id, and the lower half a hash of the other's, in
the order of their names. So the pairs that an id is part of can be found without knowing its partners.
"""

from collections.abc import Iterator

import numpy as np
import xxhash

from ps_trainer.data.rows import Rows
from ps_trainer.kernels import allocating_kernel, inlined
from ps_trainer.spec import ModelSpec, SparseSpec

MOST_PAIR_KEYS = 1 << 20  # on all servers together


class Pairs:
    def __init__(self, spec: ModelSpec) -> None:
        features = spec.data.sparse
        numbers = {each.name: number for number, each in enumerate(features)}
        self.members = np.array([[numbers[name] for name in pair] for pair in spec.pairs], np.int64)
        """[pairs, 2]: the numbers of each pair's features, in the order of their names."""
        for pair, members in zip(spec.pairs, self.members, strict=True):
            members[:] = members[np.argsort(pair)]
        salts = [[_salt(features[a], features[b]), _salt(features[b], features[a])] for a, b in self.members]
        self.salts = np.array(salts, np.uint64)
        """[pairs, 2]: a half is the upper 32 bits of `(id + salt) * salt`, modulo 2^64."""

    def ids(self, rows: Rows, origins: np.ndarray | None = None) -> tuple[np.ndarray, np.ndarray]:
        """The ids and offsets of the rows' pairs, laid out as those of `Rows`.

        A row has no pair unless both its cells hold exactly one id. `origins` is [rows, features], and gives
        for each cell the row to read it from.
        """
        return _pair_ids(rows.ids, rows.offsets, len(rows), self.members, self.salts, origins)

    def halves(self, feature: int, ids: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
        """For each pair of this feature: 0 if it gives the upper half or else 1, and its ids' halves."""
        for pair, side in np.argwhere(self.members.reshape(-1, 2) == feature).tolist():
            yield side, _halves(ids, self.salts[pair, side])


def _salt(own: SparseSpec, partner: SparseSpec) -> int:
    """It changes with what the features' ids mean, so a redefined feature's pairs start afresh."""
    meanings = [(f.name, f.table_name, f.column_name, f.type, f.buckets) for f in (own, partner)]
    return xxhash.xxh3_64_intdigest(ascii(meanings).encode()) | 1


@inlined
def _half(id_: np.uint64, salt: np.uint64) -> np.uint64:
    return ((id_ + salt) * salt) >> np.uint64(32)


@allocating_kernel
def _halves(ids: np.ndarray, salt: np.uint64) -> np.ndarray:
    halves = np.empty_like(ids)
    for at in range(len(ids)):
        halves[at] = _half(ids[at], salt)
    return halves


@allocating_kernel
def _pair_ids(
    ids: np.ndarray,
    offsets: np.ndarray,
    rows: int,
    members: np.ndarray,
    salts: np.ndarray,
    origins: np.ndarray | None,
) -> tuple[np.ndarray, np.ndarray]:
    features, count = (len(offsets) - 1) // max(rows, 1), 0
    pair_ids, pair_offsets = (
        np.empty(rows * len(members), np.uint64),
        np.zeros(rows * len(members) + 1, np.int64),
    )
    for row in range(rows):
        for pair in range(len(members)):
            a, b = members[pair, 0], members[pair, 1]
            first = (row if origins is None else origins[row, a]) * features + a
            second = (row if origins is None else origins[row, b]) * features + b
            if offsets[first + 1] - offsets[first] == 1 and offsets[second + 1] - offsets[second] == 1:
                upper = _half(ids[offsets[first]], salts[pair, 0]) << np.uint64(32)
                pair_ids[count] = upper | _half(ids[offsets[second]], salts[pair, 1])
                count += 1
            pair_offsets[row * len(members) + pair + 1] = count
    return pair_ids[:count], pair_offsets
