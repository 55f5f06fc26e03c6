"""Counts what each feature holds: how many rows have a value, how many ids are unknown, and a histogram."""

from typing import Any

import numpy as np

from ps_trainer.data.features.transforms import missing_id
from ps_trainer.data.rows import NO_VALUE, Rows
from ps_trainer.kernels import inlined, kernel
from ps_trainer.spec import DataSpec

# The columns of a feature's counts. Those from EMPTY on are a histogram: empty cells, then hashed values.
_BUCKET_BITS = 6
ROWS, UNKNOWN, EMPTY, FIRST_BUCKET = range(4)
COUNTS = FIRST_BUCKET + (1 << _BUCKET_BITS)

_SPREAD = np.uint64(0x9E3779B97F4A7C15)
_FINE_BITS = np.uint32(20)  # without these bits of a float32, numbers within about 9% of each other are equal


def feature_names(data: DataSpec) -> list[str]:
    """The sparse features, and then the dense ones. One of each kind may have the same name."""
    sparse = [feature.name for feature in data.sparse]
    return sparse + [f"{each.name} (dense)" if each.name in sparse else each.name for each in data.dense]


def no_counts(data: DataSpec) -> np.ndarray:
    return np.zeros((len(data.sparse) + len(data.dense), COUNTS), np.int64)


class FeatureCounter:
    def __init__(self, data: DataSpec, groups: np.ndarray) -> None:
        """`groups` holds the number of each sparse feature's group of tables."""
        self._groups, self._features = groups, len(data.sparse) + len(data.dense)
        stand_ins = [missing_id(feature, data) if feature.missing else NO_VALUE for feature in data.sparse]
        self._stand_ins = np.array(stand_ins, np.uint64)
        sizes = [feature.size for feature in data.dense]
        self._dense_features = np.repeat(np.arange(len(data.sparse), self._features, dtype=np.uint32), sizes)

    def count(self, rows: Rows, places: np.ndarray, absent: list[np.ndarray]) -> np.ndarray:
        """`places` gives each id's index among its group's keys. `absent` marks the keys that are unknown."""
        counts = np.zeros((self._features, COUNTS), np.int32)
        counts[:, ROWS] = len(rows)
        if absent:
            starts = np.cumsum([0, *map(len, absent)], dtype=np.uint64)[self._groups]
            _count_ids(
                rows.ids, rows.offsets, self._stand_ins, places, np.concatenate(absent), starts, counts
            )
        if rows.dense_empty is not None:
            _count_numbers(rows.dense.view(np.uint32), rows.dense_empty, self._dense_features, counts)
        return counts


def summarize_features(data: DataSpec, counts: np.ndarray) -> dict[str, dict[str, Any]]:
    """Each feature's `coverage` and share of `unknown` ids, None where undefined."""
    rows, unknown, empty = counts[:, :FIRST_BUCKET].T.tolist()
    ids = counts[: len(data.sparse), FIRST_BUCKET:].sum(axis=1).tolist() + [0] * len(data.dense)
    return {
        name: {"coverage": share(rows[at] - empty[at], rows[at]), "unknown": share(unknown[at], ids[at])}
        for at, name in enumerate(feature_names(data))
    }


def share(part: float, whole: float = 1) -> float | None:
    """The ratio, rounded to six digits because every pass stores three of them for each feature."""
    return float(f"{part / whole:.6g}") if whole else None


@inlined
def _bucket(value: np.uint64) -> np.uint64:
    return np.uint64(FIRST_BUCKET) + ((value * _SPREAD) >> np.uint64(64 - _BUCKET_BITS))


@kernel
def _count_ids(
    ids: np.ndarray,
    offsets: np.ndarray,
    stand_ins: np.ndarray,
    places: np.ndarray,
    absent: np.ndarray,
    starts: np.ndarray,
    counts: np.ndarray,
) -> None:
    """The id that a feature's `missing` setting puts into an empty cell does not count as a value."""
    features, one = np.uint64(len(stand_ins)), np.uint64(1)  # unsigned indices need no test for negative ones
    feature = at = np.uint64(0)
    for end in offsets[1:]:
        stop = np.uint64(end)
        if at == stop or (ids[at] == stand_ins[feature] and at + one == stop):
            counts[feature, EMPTY] += 1
            at = stop
        while at < stop:
            counts[feature, _bucket(ids[at])] += 1
            counts[feature, UNKNOWN] += absent[starts[feature] + places[at]]
            at += one
        feature = feature + one if feature + one < features else np.uint64(0)


@kernel
def _count_numbers(bits: np.ndarray, empty: np.ndarray, features: np.ndarray, counts: np.ndarray) -> None:
    """`features` gives each column's feature. The numbers of a vector are either all empty or all set."""
    for row in range(len(bits)):
        for column in range(len(features)):
            feature = features[column]
            if not empty[row, column]:
                counts[feature, _bucket(np.uint64(bits[row, column] >> _FINE_BITS))] += 1
            elif column == 0 or features[column - 1] != feature:
                counts[feature, EMPTY] += 1
