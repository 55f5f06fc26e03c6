"""Rows of data as flat arrays, which is what every format is read into."""

from dataclasses import dataclass
from itertools import accumulate
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

if TYPE_CHECKING:
    import pyarrow as pa

_BAD_ROWS_ALWAYS_TOLERATED = 10


@dataclass(slots=True)
class Rows:
    """All arrays are C-contiguous and writable, and features stand in the config's order."""

    labels: np.ndarray  # float32 [rows, labels]
    dense: np.ndarray  # float32 [rows, dense width]
    ids: np.ndarray  # uint64, row by row and within a row feature by feature
    offsets: np.ndarray  # int64 [rows * features + 1], from 0: where each cell's ids start
    id_weights: np.ndarray | None = None  # float32, beside `ids`; None when all are 1
    weights: np.ndarray | None = None  # float32 [rows]; None when all are 1
    keep: "pa.Table | None" = None  # the columns of `data.keep`

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def features(self) -> int:
        """The number of sparse features per row, or 0 when there are no rows."""
        return (len(self.offsets) - 1) // max(len(self), 1)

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
        )

    def take(self, which: np.ndarray) -> "Rows":
        """Copies the rows with these numbers, in this order."""
        cells = (which[:, None] * self.features + np.arange(self.features)).ravel()
        lengths = self.offsets[cells + 1] - self.offsets[cells]
        offsets = np.concatenate([[0], np.cumsum(lengths)])
        places = np.repeat(self.offsets[cells] - offsets[:-1], lengths) + np.arange(offsets[-1])
        return Rows(
            self.labels[which],
            self.dense[which],
            self.ids[places],
            offsets,
            None if self.id_weights is None else self.id_weights[places],
            None if self.weights is None else self.weights[which],
            None if self.keep is None else self.keep.take(which),
        )

    @staticmethod
    def concat(parts: "list[Rows]") -> "Rows":
        """Joins one or more parts. A single part is returned as it is."""
        if len(parts) == 1:
            return parts[0]
        firsts = accumulate((len(part.ids) for part in parts), initial=0)
        ends = [part.offsets[1:] + first for part, first in zip(parts, firsts, strict=False)]
        return Rows(
            np.concatenate([part.labels for part in parts]),
            np.concatenate([part.dense for part in parts]),
            np.concatenate([part.ids for part in parts]),
            np.concatenate([[0], *ends]),
            _join_weights([(part.id_weights, len(part.ids)) for part in parts]),
            _join_weights([(part.weights, len(part)) for part in parts]),
            _join_tables([part.keep for part in parts if part.keep is not None]),
        )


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
    """A batch of good rows, with an account of the rows that were left out since the batch before."""

    rows: Rows
    left_out: dict[str, int]  # rows by reason: "bad", "sampled" or "capped"
    bad_samples: tuple[BadRow, ...]
    last: bool  # whether the split ends with this batch
