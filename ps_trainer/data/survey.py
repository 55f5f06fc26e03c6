"""Reads a sample of a job's data for `check`, and finds what would quietly spoil the model."""

import json
from collections.abc import Iterator, Sequence
from contextlib import closing
from itertools import islice

import numpy as np

from ps_trainer.data.features import leaks
from ps_trainer.data.reader import Reader
from ps_trainer.data.rows import BadRow, Rows
from ps_trainer.data.splits import Split
from ps_trainer.spec import Dataset, SparseSpec

_ROWS, _BYTES, _SPLITS = 20_000, 64 << 20, 8  # limits on the sample from one pass
_ENOUGH_ROWS = 5000
_MOST_NUMBERS = 2000  # at most this many dense values are tested for leaks
_LEAST_RUNS = 50


class Survey:
    def __init__(self, data: Dataset) -> None:
        self._data = data
        self._reader = Reader(data, batch_size=500, training=False)
        self._parts: list[Rows] = []
        self._first_split: Split | None = None
        self._first_bad: BadRow | None = None
        self.rows = self._bad = self._bytes = 0

    @property
    def has_enough(self) -> bool:
        return self.rows >= _ENOUGH_ROWS or self._bytes >= _BYTES

    def read(self, splits: Sequence[Split]) -> None:
        """Adds the first rows of some splits, which are taken from all over a pass."""
        chosen = splits[:: -(-len(splits) // _SPLITS)]
        self._first_split = self._first_split or chosen[0]._replace(max_batches=None)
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
        texts = self._first_texts()
        for feature, ids, count in zip(self._data.sparse, sums.T, counts.T, strict=True):
            warning = self._leak(feature.name, ids, rows.labels, as_numbers=False)
            if not warning and count.max() == 1:
                warning = _uncut_list(feature, texts, _never_recur(ids[count == 1]))
            if warning:
                yield warning
            elif (count == 1).all() and _never_recur(ids):
                yield (
                    f'no id of feature "{feature.name}" comes again after its own rows. '
                    "If it names a row or a request, move it to data.keep or data.group"
                )

    def _first_texts(self) -> dict[str, list[str]]:
        """The first values, as text, of the features that have no separator."""
        from ps_trainer.data.formats.arrow import as_lists_of_text

        plain = (each for each in self._data.sparse if not (each.separator or each.cross or each.buckets))
        names = tuple(dict.fromkeys(each.column_name for each in plain if not each.type))
        if not names or not self._first_split:
            return {}
        reader = Reader(self._data.replace(keep=names), batch_size=500, training=False)
        with closing(reader.batches(self._first_split)) as batches:
            kept = next(batches).rows.keep
        cells = {name: as_lists_of_text(kept[name].combine_chunks()) for name in names} if kept else {}
        return {name: [text.strip() for cell in own for text in cell] for name, own in cells.items()}

    def _leak(self, name: str, values: np.ndarray, labels: np.ndarray, *, as_numbers: bool) -> str | None:
        for label, own in zip(self._data.label_names, labels.T, strict=True):
            if reason := leaks.why_it_leaks(values, own, as_numbers=as_numbers):
                return (
                    f'feature "{name}" gives the label "{label}" away: {reason}. '
                    "Remove it, unless it is known before the label"
                )
        return None


def _uncut_list(feature: SparseSpec, texts: dict[str, list[str]], never_recurs: bool) -> str | None:
    """Names the separator that a feature's cells seem to have, although each is read as one id."""
    from ps_trainer.data.starter.values import holds_times, separator_of

    values = texts.get(feature.column_name, [])
    if feature.cross or feature.buckets or holds_times(values) or not (separator := separator_of(values)):
        return None
    if separator in ", " and not (never_recurs or feature.is_list):  # those also stand in names
        return None
    example = json.dumps(next(value for value in values if separator in value)[:40], ensure_ascii=False)
    return (
        f'feature "{feature.name}" reads a cell such as {example} as one id. '
        f"If it is a list, give the feature `separator: {json.dumps(separator)}`"
    )


def _never_recur(ids: np.ndarray) -> bool:
    runs = 1 + np.count_nonzero(ids[1:] != ids[:-1])
    return bool(runs >= _LEAST_RUNS and runs == len(np.unique(ids)))
