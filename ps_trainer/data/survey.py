"""Reads a sample of a job's data for `check`, and finds what would quietly spoil the model."""

from collections.abc import Iterator, Sequence
from contextlib import closing
from itertools import islice

import numpy as np

from ps_trainer.data.features import leaks
from ps_trainer.data.reader import Reader
from ps_trainer.data.rows import BadRow, Rows
from ps_trainer.data.splits import Split
from ps_trainer.spec import Dataset

_ROWS, _BYTES, _SPLITS = 20_000, 64 << 20, 8  # limits on the sample from one pass
_ENOUGH_ROWS = 5000
_MOST_NUMBERS = 2000  # at most this many dense values are tested for leaks
_LEAST_RUNS = 50


class Survey:
    def __init__(self, data: Dataset) -> None:
        self._data = data
        self._reader = Reader(data, batch_size=500, training=False)
        self._parts: list[Rows] = []
        self._first_bad: BadRow | None = None
        self.rows = self._bad = self._bytes = 0

    @property
    def has_enough(self) -> bool:
        return self.rows >= _ENOUGH_ROWS or self._bytes >= _BYTES

    def read(self, splits: Sequence[Split]) -> None:
        """Adds the first rows of some splits, which are taken from all over a pass."""
        chosen = splits[:: -(-len(splits) // _SPLITS)]
        for split in chosen:
            most_rows, most_bytes = self.rows + _ROWS // len(chosen), self._bytes + _BYTES // len(chosen)
            with closing(self._reader.batches(split._replace(max_batches=None))) as batches:
                for batch in batches:
                    self._parts.append(batch.rows)
                    self._bad += batch.left_out.get("bad", 0)
                    self._first_bad = self._first_bad or next(iter(batch.bad_samples), None)
                    self._bytes += batch.rows.nbytes
                    self.rows += len(batch.rows) + batch.left_out.get("bad", 0)
                    if self.rows >= most_rows or self._bytes >= most_bytes:
                        break

    def warnings(self) -> Iterator[str]:
        if self._bad > min(self._data.max_bad_rows, 0.5) * self.rows:
            share = "most rows are bad: " if 2 * self._bad > self.rows else ""
            yield f"{share}{self._bad:,} of {self.rows:,} rows cannot be read. The first: {self._first_bad}"
        if not len(rows := Rows.concat(self._parts)):
            return
        names = [feature.name for feature in self._data.dense for _ in range(feature.size)]
        leaking: set[str] = set()
        for name, numbers in islice(zip(names, rows.dense.T, strict=True), _MOST_NUMBERS):
            if name not in leaking and (warning := self._leak(name, numbers, rows.labels, as_numbers=True)):
                leaking.add(name)
                yield warning
        # The ids of a cell are summed. The 1 that is added sets the id 0 apart from an empty cell.
        totals = np.concatenate([np.zeros(1, np.uint64), np.cumsum(rows.ids + np.uint64(1))])
        sums = np.diff(totals[rows.offsets]).reshape(len(rows), -1)
        counts = np.diff(rows.offsets).reshape(len(rows), -1)
        for feature, ids, count in zip(self._data.sparse, sums.T, counts.T, strict=True):
            if warning := self._leak(feature.name, ids, rows.labels, as_numbers=False):
                yield warning
            elif (count == 1).all() and _never_recur(ids):
                yield (
                    f'no id of feature "{feature.name}" comes again after its own rows. '
                    "If it names a row or a request, move it to data.keep or data.group"
                )

    def _leak(self, name: str, values: np.ndarray, labels: np.ndarray, *, as_numbers: bool) -> str | None:
        for label, own in zip(self._data.label_names, labels.T, strict=True):
            if reason := leaks.why_it_leaks(values, own, as_numbers=as_numbers):
                return (
                    f'feature "{name}" gives the label "{label}" away: {reason}. '
                    "Remove it, unless it is known before the label"
                )
        return None


def _never_recur(ids: np.ndarray) -> bool:
    runs = 1 + np.count_nonzero(ids[1:] != ids[:-1])
    return bool(runs >= _LEAST_RUNS and runs == len(np.unique(ids)))
