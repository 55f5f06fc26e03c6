"""Rows of data as flat arrays: what every format is read into."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

if TYPE_CHECKING:
    import pyarrow as pa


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


class BadRow(NamedTuple):
    path: str
    line: int
    reason: str


class Batch(NamedTuple):
    """Good rows, and an account of the rows that were left out since the batch before."""

    rows: Rows
    left_out: dict[str, int]  # rows by reason: "bad", "sampled" or "capped"
    bad_samples: tuple[BadRow, ...]
    last: bool  # of its split
