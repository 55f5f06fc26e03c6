"""Rows of data as flat arrays, which is what every format is read into."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from ps_trainer.arrays import Arrays
from ps_trainer.kernels import allocating_kernel, kernel

if TYPE_CHECKING:
    import pyarrow as pa

BATCH_IDS = 1 << 20
_BAD_ROWS_ALWAYS_TOLERATED = 10

NO_VALUE = 0xEF46DB3751D8E999  # stands for an empty cell; it is the hash of the empty text, which is no id
MOST_SLICES = 256  # at most this many values of a column get their own metrics


class Breakdown(NamedTuple):
    """Each row's values of `data.group` and `data.slices`, as ids."""

    groups: np.ndarray | None  # uint64 [rows]
    slices: np.ndarray  # uint64 [rows, columns]
    names: dict[int, str]  # the texts of the slices' ids; a column with too many values lacks some

    def take(self, which: np.ndarray | slice) -> "Breakdown":
        return Breakdown(None if self.groups is None else self.groups[which], self.slices[which], self.names)

    def with_own_names(self) -> "Breakdown":
        """Drops the names of other rows' values, so that a message stays small."""
        ids = np.unique(self.slices).tolist()
        return self._replace(names={id_: self.names[id_] for id_ in self.names.keys() & ids})

    @staticmethod
    def concat(parts: "Sequence[Breakdown]") -> "Breakdown":
        names = parts[0].names
        if any(part.names is not names for part in parts):
            names = {id_: name for part in parts for id_, name in part.names.items()}
        slices = np.concatenate([part.slices for part in parts])
        return Breakdown(_join_arrays([part.groups for part in parts]), slices, names)


@dataclass(slots=True)
class Rows:
    """All arrays are C-contiguous and writable, and features stand in the config's order."""

    labels: np.ndarray  # float32 [rows, labels]
    dense: np.ndarray  # float32 [rows, dense width]
    ids: np.ndarray  # uint64, row by row and within a row feature by feature
    offsets: np.ndarray  # int64 [rows * features + 1], from 0: where each cell's ids start
    id_weights: np.ndarray | None = None  # float32, one for each id; None when all are 1
    weights: np.ndarray | None = None  # float32 [rows]; None when all are 1
    keep: "pa.Table | None" = None  # the columns of `data.keep`
    dense_empty: np.ndarray | None = None  # bool, shaped like `dense`: the cells that were empty
    breakdown: Breakdown | None = None

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def features(self) -> int:
        """The number of sparse features per row, or 0 when there are no rows."""
        return (len(self.offsets) - 1) // max(len(self), 1)

    @property
    def nbytes(self) -> int:
        return self.labels.nbytes + self.dense.nbytes + self.ids.nbytes + self.offsets.nbytes

    def run_starts(self) -> np.ndarray:
        """Where each run of adjacent rows of one `data.group` begins. A row in no group is its own run."""
        groups = self.breakdown and self.breakdown.groups
        if groups is None:
            return np.arange(len(self))
        return np.flatnonzero(
            np.append(len(self) > 0, (groups[1:] != groups[:-1]) | (groups[1:] == NO_VALUE))
        )

    def first_ids(self, feature: int) -> tuple[np.ndarray, np.ndarray]:
        """The rows in which a sparse feature has an id, and the index in `ids` of each one's first id."""
        starts, stops = self.offsets[feature : -1 : self.features], self.offsets[feature + 1 :: self.features]
        filled = np.flatnonzero(starts < stops)
        return filled, starts[filled]

    def id_numbers(self, feature: int | None) -> np.ndarray:
        """Numbers the rows from 0 by their first id of a feature. A row without one gets its own number."""
        numbers = np.arange(len(self))
        if feature is not None:
            filled, places = self.first_ids(feature)
            _, firsts, inverse = np.unique(self.ids[places], return_index=True, return_inverse=True)
            numbers[filled] = filled[firsts][inverse]
        return np.unique(numbers, return_inverse=True)[1]

    def ids_per_row(self) -> np.ndarray:
        """By feature, the mean number of ids in a row."""
        ends = np.einsum("ij->j", self.offsets[1:].reshape(len(self), -1))  # much faster than `sum(0)`
        first_starts = ends[-1] - self.offsets[-1]  # each row starts where the one before it ends
        return (ends - np.concatenate([[first_starts], ends[:-1]])) / len(self)

    def slice(self, start: int, stop: int) -> "Rows":
        """Returns the rows [start, stop), as far as they exist, without copying them."""
        stop = min(stop, len(self))
        start = min(start, stop)
        offsets = self.offsets[start * self.features : stop * self.features + 1]
        first, last = offsets[0], offsets[-1]
        return Rows(
            self.labels[start:stop],
            self.dense[start:stop],
            self.ids[first:last],
            offsets - first if first else offsets,
            None if self.id_weights is None else self.id_weights[first:last],
            None if self.weights is None else self.weights[start:stop],
            None if self.keep is None else self.keep.slice(start, stop - start),
            None if self.dense_empty is None else self.dense_empty[start:stop],
            self.breakdown and self.breakdown.take(slice(start, stop)),
        )

    def take(self, which: np.ndarray) -> "Rows":
        """Copies the rows with these numbers, in this order."""
        offsets = _offsets_of(self.offsets, self.features, which)
        ids = np.empty(offsets[-1], np.uint64)
        _gather(self.ids, self.offsets, self.features, which, ids)
        id_weights = None
        if self.id_weights is not None:
            id_weights = np.empty(len(ids), np.float32)
            _gather(self.id_weights, self.offsets, self.features, which, id_weights)
        return Rows(
            self.labels.take(which, axis=0),
            self.dense.take(which, axis=0),
            ids,
            offsets,
            id_weights,
            None if self.weights is None else self.weights[which],
            None if self.keep is None else self.keep.take(which),
            None if self.dense_empty is None else self.dense_empty.take(which, axis=0),
            self.breakdown and self.breakdown.take(which),
        )

    def places_of(self, cells: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Where the ids of these cells are, and the offsets that they have when put one after another."""
        lengths = self.offsets[cells + 1] - self.offsets[cells]
        offsets = np.concatenate([[0], np.cumsum(lengths)])
        return np.repeat(self.offsets[cells] - offsets[:-1], lengths) + np.arange(offsets[-1]), offsets

    def to_arrays(self) -> Arrays:
        """The features alone."""
        arrays = {"dense": self.dense, "ids": self.ids, "offsets": self.offsets}
        return arrays if self.id_weights is None else arrays | {"id_weights": self.id_weights}

    @staticmethod
    def from_arrays(arrays: Arrays) -> "Rows":
        dense, ids, offsets = (arrays[name] for name in ("dense", "ids", "offsets"))
        return Rows(np.empty((len(dense), 0), np.float32), dense, ids, offsets, arrays.get("id_weights"))

    @staticmethod
    def concat(parts: "list[Rows]") -> "Rows":
        """Joins one or more parts. A single part is returned as it is."""
        if len(parts) == 1:
            return parts[0]
        offsets, cell = np.empty(sum(len(part.offsets) - 1 for part in parts) + 1, np.int64), 0
        offsets[0] = 0
        for part in parts:
            np.add(part.offsets[1:], offsets[cell], out=offsets[cell + 1 : cell + len(part.offsets)])
            cell += len(part.offsets) - 1
        return Rows(
            np.concatenate([part.labels for part in parts]),
            np.concatenate([part.dense for part in parts]),
            np.concatenate([part.ids for part in parts]),
            offsets,
            _join_weights([(part.id_weights, len(part.ids)) for part in parts]),
            _join_weights([(part.weights, len(part)) for part in parts]),
            _join_tables([part.keep for part in parts if part.keep is not None]),
            _join_arrays([part.dense_empty for part in parts]),
            parts[0].breakdown and Breakdown.concat([part.breakdown for part in parts if part.breakdown]),
        )


@allocating_kernel
def _offsets_of(offsets: np.ndarray, features: int, which: np.ndarray) -> np.ndarray:
    """The offsets that these rows have when they are put one after another."""
    taken = np.empty(len(which) * features + 1, np.int64)
    taken[0] = 0
    for number, row in enumerate(which):
        source, target = row * features, number * features
        shift = taken[target] - offsets[source]
        for cell in range(1, features + 1):  # unsigned indices let the compiler vectorize this
            taken[np.uintp(target + cell)] = offsets[np.uintp(source + cell)] + shift
    return taken


@kernel
def _gather(
    values: np.ndarray, offsets: np.ndarray, features: int, which: np.ndarray, taken: np.ndarray
) -> None:
    """Copies the ids of these rows, or their weights."""
    count = 0
    for row in which:
        start, stop = offsets[row * features], offsets[(row + 1) * features]
        for at in range(stop - start):
            taken[np.uintp(count + at)] = values[np.uintp(start + at)]
        count += stop - start


def _join_arrays(parts: list[np.ndarray | None]) -> np.ndarray | None:
    arrays = [part for part in parts if part is not None]
    return np.concatenate(arrays) if arrays else None


def _join_weights(parts: list[tuple[np.ndarray | None, int]]) -> np.ndarray | None:
    if all(weights is None for weights, _ in parts):
        return None
    return np.concatenate([np.ones(size, np.float32) if part is None else part for part, size in parts])


def _join_tables(tables: "list[pa.Table]") -> "pa.Table | None":
    if not tables:
        return None
    import pyarrow as pa

    try:
        return pa.concat_tables([t for t in tables if len(t)] or tables[:1], promote_options="permissive")
    except (pa.ArrowTypeError, pa.ArrowInvalid):  # a column is a number in one file and text in another
        text = pa.schema((name, pa.string()) for name in tables[0].column_names)
        return pa.concat_tables([table.cast(text) for table in tables])


class BadRow(NamedTuple):
    path: str
    line: int
    reason: str

    def __str__(self) -> str:
        return f"{self.path} line {self.line}: {self.reason}"


def too_many_bad(bad: int, total: int, share: float) -> bool:
    """A few bad rows are tolerated whatever their share, or one broken line would fail a quiet hour."""
    return bad > max(_BAD_ROWS_ALWAYS_TOLERATED, share * total)


class SplitBatch(NamedTuple):
    """A batch of good rows, with the counts of the rows that were left out since the previous batch."""

    rows: Rows
    left_out: dict[str, int]  # rows by reason: "bad", "sampled", "capped" or "erased"
    bad_samples: tuple[BadRow, ...]
    last: bool  # whether the split ends with this batch
    classes: Mapping[str, int] = {}  # the rows read since the previous batch, as `classes.key` names them
