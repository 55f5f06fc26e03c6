"""Applies missing values, logarithms, buckets and crosses, in the same way for training and serving."""

import numpy as np

from ps_trainer.config.data import SparseFeature
from ps_trainer.data.cells.block import MAX_ROW_IDS, UNUSED, Block, Fault
from ps_trainer.data.cells.ids import parse_id, xxh64
from ps_trainer.data.cells.intrinsics import PADDING, inlined, int64, kernel, padded
from ps_trainer.data.features.columns import Columns
from ps_trainer.data.features.convert import Values, convert
from ps_trainer.data.rows import Rows
from ps_trainer.errors import UserError

# A part is one of the features in a cross, or a whole plain feature. It reads a field of ids or a bucket.
_PART = np.dtype([("field", "i8"), ("bucket", "i8"), ("has_missing", "i8"), ("missing", "u8")])


class Features:
    """Turns blocks of cells into `Rows`."""

    def __init__(self, columns: Columns) -> None:
        self._columns, data = columns, columns.data
        sizes = [feature.size for feature in data.dense]
        places = [columns[feature.column_name]["place"] + np.arange(feature.size) for feature in data.dense]
        self._dense = np.concatenate(places or [np.empty(0, np.intp)])
        self._missing = np.repeat([feature.missing for feature in data.dense], sizes).astype(np.float32)
        self._logs = np.flatnonzero(np.repeat([feature.log for feature in data.dense], sizes))

        parts = [part for feature in columns.parts for part in feature]
        self._bucketed = list({part.name: part for part in parts if part.buckets}.values())
        self._parts = np.array([self._describe(part) for part in parts], _PART)
        self._first_parts = np.cumsum([0, *map(len, columns.parts)])
        self._ids_are_features = len(parts) == len(data.sparse) and not any(
            part.buckets or part.missing or self._parts[at]["field"] != at for at, part in enumerate(parts)
        )

    def read(self, block: Block) -> Rows:
        """Returns the block's good rows, and sets the fault of each of its other rows."""
        columns = self._columns
        values = convert(block, columns)
        numbers = values.numbers
        if not self._ids_are_features:
            values, too_many = self._combine(values)
            if too_many.any():
                good = np.flatnonzero(block.rows["fault"] == Fault.NONE)
                block.rows["fault"][good[too_many]] = Fault.MANY_IDS
                return self.read(block)
        if columns.labels:
            labels = numbers[:, : len(columns.labels)].copy()
        else:
            labels = np.full((len(numbers), len(columns.data.label)), np.nan, np.float32)
        weights = numbers[:, columns[columns.weight]["place"]].copy() if columns.weight else None
        rows = Rows(labels, self._read_dense(numbers), values.ids, values.offsets, values.id_weights, weights)
        if columns.data.keep:
            from ps_trainer.data.formats.arrow import kept_columns

            rows.keep = kept_columns(block, columns)
        return rows

    def _read_dense(self, numbers: np.ndarray) -> np.ndarray:
        dense = numbers.take(self._dense, axis=1)
        np.copyto(dense, self._missing, where=np.isnan(dense))
        if len(self._logs):
            raw = dense[:, self._logs].astype(np.float64)  # in float32, the last bit would depend on the CPU
            dense[:, self._logs] = np.sign(raw) * np.log1p(np.abs(raw))
        return dense

    def _combine(self, values: Values) -> tuple[Values, np.ndarray]:
        """Replaces the ids of columns by the ids of features. Also returns which rows have too many ids."""
        rows, features = len(values.numbers), len(self._first_parts) - 1
        buckets = np.empty((rows, len(self._bucketed)), np.int64)
        for index, feature in enumerate(self._bucketed):
            numbers = values.numbers[:, self._columns[feature.column_name]["place"]]
            reached = np.searchsorted(np.array(feature.buckets, np.float32), numbers, side="right")
            buckets[:, index] = np.where(np.isnan(numbers), UNUSED, reached)
        sources = (values.offsets, len(self._columns.id_names), buckets, self._parts, self._first_parts)
        offsets = np.zeros(rows * features + 1, np.int64)
        too_many = np.zeros(rows, bool)
        _count_ids(sources, offsets, too_many)
        weighted = values.id_weights is not None
        given = values.ids, values.id_weights if weighted else np.ones(len(values.ids), np.float32)
        ids, weights = np.empty(offsets[-1], np.uint64), np.empty(offsets[-1], np.float32)
        joined = np.empty(len(self._parts) + PADDING // 8, np.uint64)
        _fill_ids(sources, given, (offsets, ids, weights), (joined, joined.view(np.uint8)))
        return Values(values.numbers, ids, weights if weighted else None, offsets), too_many

    def _describe(self, part: SparseFeature) -> tuple[int, int, bool, int]:
        field = UNUSED if part.buckets else self._columns[part.column_name]["field"]
        bucket = self._bucketed.index(part) if part.buckets else UNUSED
        return field, bucket, part.missing is not None, id_of(part.missing) if part.missing else 0


def id_of(text: str) -> int:
    """Returns the id that a cell with this text would get."""
    content = text.strip().encode()
    value, fault = _id_of(padded(content), PADDING, PADDING + len(content))
    if fault != Fault.NONE:
        raise UserError(f'data.sparse: "{text}" cannot be the id of an empty cell; choose a word or a number')
    return value


@kernel
def _id_of(text: np.ndarray, start: int, stop: int) -> tuple[int, Fault]:
    return parse_id(text, start, stop, stop > start)


@inlined
def _span(
    part: np.record, row: int, offsets: np.ndarray, fields: int, buckets: np.ndarray
) -> tuple[int, int]:
    """Returns where a part's ids start in a row, and how many there are."""
    if part.bucket != UNUSED:
        return 0, int64(buckets[row, part.bucket] != UNUSED)
    cell = row * fields + part.field
    return offsets[cell], offsets[cell + 1] - offsets[cell]


@kernel
def _count_ids(sources: tuple, offsets: np.ndarray, too_many: np.ndarray) -> None:
    """Sets the offsets of the features. A row's ids past the limit get no room."""
    source_offsets, fields, buckets, parts, first_parts = sources
    features = len(first_parts) - 1
    for row in range(len(too_many)):
        for feature in range(features):
            cell, size = row * features + feature, 1
            for part in parts[first_parts[feature] : first_parts[feature + 1]]:
                count = _span(part, row, source_offsets, fields, buckets)[1]
                size = min(size * max(count, part.has_missing), MAX_ROW_IDS + 1)
            too_many[row] |= offsets[cell] + size - offsets[row * features] > MAX_ROW_IDS
            offsets[cell + 1] = offsets[cell] + (0 if too_many[row] else size)


@kernel
def _fill_ids(sources: tuple, given: tuple, output: tuple, scratch: tuple) -> None:
    """Writes the features' ids. A cross's id is the XXH64 of its parts' ids, 8 little-endian bytes each."""
    source_offsets, fields, buckets, parts, first_parts = sources
    source_ids, source_weights = given
    offsets, ids, weights = output
    joined, joined_bytes = scratch  # two views of the same memory
    features = len(first_parts) - 1
    for cell in range(len(offsets) - 1):
        row, feature = divmod(cell, features)
        own = parts[first_parts[feature] : first_parts[feature + 1]]
        for place in range(offsets[cell], offsets[cell + 1]):
            choice, weights[place] = place - offsets[cell], 1.0
            for index in range(len(own) - 1, -1, -1):  # the last part varies fastest
                part = own[index]
                start, count = _span(part, row, source_offsets, fields, buckets)
                if not count:
                    joined[index] = part.missing
                elif part.bucket != UNUSED:
                    joined[index] = buckets[row, part.bucket]
                else:
                    choice, chosen = divmod(choice, count)
                    joined[index] = source_ids[start + chosen]
                    weights[place] *= source_weights[start + chosen]
            ids[place] = joined[0] if len(own) == 1 else xxh64(joined_bytes, int64(0), 8 * len(own))
