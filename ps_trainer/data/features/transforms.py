"""Applies missing values, logarithms, buckets and crosses, in the same way for training and serving."""

import logging
from collections.abc import Iterator

import numpy as np

from ps_trainer.data.cells import spellings
from ps_trainer.data.cells.block import MAX_ROW_IDS, Block, Fault
from ps_trainer.data.cells.ids import UNTYPED, id_of_word, rule_of, xxh64
from ps_trainer.data.cells.intrinsics import PADDING, int64
from ps_trainer.data.features.breakdown import BreakdownReader, only_first_fields
from ps_trainer.data.features.columns import Columns
from ps_trainer.data.features.convert import HAS_TENTH, Values, convert
from ps_trainer.data.features.versions import refuse_versions
from ps_trainer.data.rows import BATCH_IDS, NO_VALUE, Rows
from ps_trainer.errors import UserError
from ps_trainer.kernels import kernel
from ps_trainer.spec import DataSpec, SparseSpec

_MOST_CROSSED = 8 * BATCH_IDS  # the most crossed ids in a block that cannot be read in pieces
# For each column of ids: the id to leave out, if it has one, and the id that a gap in a sequence gets.
_LIST_RULE = np.dtype([("is_padded", "u8"), ("padding", "u8"), ("gap", "u8")])
_GAP = np.uint64(NO_VALUE)
_DOUBTS = {
    spellings.BOOLEAN: ("booleans, and True, true and 1 are three ids", "`type: boolean`"),
    spellings.EXPONENT: (
        "whole numbers written as floats, and 1.2E7 is not the id 12000000",
        "`type: number`",
    ),
    spellings.TIME: ("times, and one instant has another id with a zone than without", "`type: time`"),
    spellings.LIST: ("lists such as [3, 7], whose brackets become part of an id", "`brackets: true`"),
    spellings.NAN: ("the word NaN, which is an id although a real NaN is none", "`type: number`"),
    spellings.NARROW_FLOAT: (
        "ids as float32, which has lost digits past 16,777,216",
        "`type: number` and store them as integers",
    ),
}
log = logging.getLogger("ps_trainer")


class TooManyIdsError(UserError):
    """The crosses of some rows are too large to hold at once."""


class Features:
    """Turns blocks of cells into `Rows`."""

    def __init__(self, columns: Columns, *, warns: bool = True, refuses_versions: bool = False) -> None:
        self._refuses_versions = refuses_versions
        self._columns, data, self._warns = columns, columns.data, warns
        sizes = [feature.size for feature in data.dense]
        places = [columns[feature.column_name]["place"] + np.arange(feature.size) for feature in data.dense]
        self._dense = np.concatenate(places or [np.empty(0, np.intp)])
        self._missing = np.repeat([feature.missing for feature in data.dense], sizes).astype(np.float32)
        self._logs = np.flatnonzero(np.repeat([feature.log for feature in data.dense], sizes))

        parts = [part for feature in columns.parts for part in feature]
        self._bucketed = list({part.name: part for part in parts if part.buckets}.values())
        self._first_parts = np.cumsum([0, *map(len, columns.parts)])
        # A part takes its ids from a column, or from a bucket. The buckets are numbered after the columns.
        fields, buckets = len(columns.id_names), [part.name for part in self._bucketed]
        self._sources = [
            fields + buckets.index(part.name) if part.buckets else columns[part.column_name]["field"]
            for part in parts
        ]
        self._has_missing = np.array([part.missing is not None for part in parts])
        self._missing_ids = np.array([self.missing_id(part) for part in parts], np.uint64)
        is_plain = len(parts) == len(data.sparse) and not buckets and not self._has_missing.any()
        self._warned: set[tuple[int, int]] = set()
        self._ids_are_features = is_plain and self._sources == list(range(len(parts)))
        self._breakdown = BreakdownReader(columns) if columns.breakdown else None
        self.list_rules = self._rules_of_lists(parts)

    def read_in_pieces(self, block: Block) -> Iterator[tuple[Block, Rows]]:
        """Reads a block in as many pieces as its crosses need to fit in memory."""
        try:
            rows = self.read(block, BATCH_IDS)
        except TooManyIdsError:
            rows = None  # read the halves outside the handler, whose traceback keeps large arrays alive
        if rows is not None:
            yield block, rows
            return
        middle = len(block.rows) // 2
        yield from self.read_in_pieces(block.slice(0, middle))
        yield from self.read_in_pieces(block.slice(middle, len(block.rows)))

    def read(self, block: Block, most_ids: int = _MOST_CROSSED) -> Rows:
        """Returns the block's good rows, and sets the fault of each of its other rows.

        The labels are as the file has them, until a `LabelReader` finishes them.
        """
        columns = self._columns
        values = convert(block, columns)
        for column in np.flatnonzero(values.findings & HAS_TENTH).tolist() if self._refuses_versions else ():
            refuse_versions(block, column, columns.names[column])
        if self.list_rules is not None:
            count = _tidy_lists(values.ids, values.id_weights, values.offsets, self.list_rules)
            id_weights = None if values.id_weights is None else values.id_weights[:count]
            values = values._replace(ids=values.ids[:count], id_weights=id_weights)
        numbers, breakdown = values.numbers, self._breakdown.read(block, values) if self._breakdown else None
        if self._warns and values.spellings.any():
            self._warn_of_spellings(values.spellings)
        if not self._ids_are_features:
            values, too_many = self._combine(values, most_ids)
            if too_many.any():
                good = np.flatnonzero(block.rows["fault"] == Fault.NONE)
                block.rows["fault"][good[too_many]] = Fault.MANY_IDS
                return self.read(block, most_ids)
        elif len(columns.id_names) > len(self._sources):
            values = only_first_fields(values, len(self._sources), len(columns.id_names))
        if columns.labels:
            labels = numbers[:, : len(columns.labels)].copy()
        else:
            shape = len(numbers), len(columns.data.labels)
            labels = np.full(shape, 1 if columns.implies_label else np.nan, np.float32)
        weights = numbers[:, columns[columns.weight]["place"]].copy() if columns.weight else None
        dense, empty = self._read_dense(numbers)
        rows = Rows(labels, dense, values.ids, values.offsets, values.id_weights, weights)
        rows.dense_empty, rows.breakdown = empty, breakdown
        if columns.data.keep:
            from ps_trainer.data.formats.arrow import kept_columns

            rows.keep = kept_columns(block, columns)
        return rows

    def _warn_of_spellings(self, found: np.ndarray) -> None:
        for column in np.flatnonzero(found).tolist():
            if (column, found[column]) not in self._warned:
                self._warned.add((column, found[column]))
                log.warning(
                    'column "%s" holds %s. A value spelt otherwise than in training gets a wrong score. '
                    "For a new model, give its feature %s; `type: text` keeps these ids without this warning",
                    self._columns.names[column],
                    *_DOUBTS[found[column]],
                )

    def _rules_of_lists(self, parts: list[SparseSpec]) -> np.ndarray | None:
        """None if no column has padding or keeps gaps."""
        rules = np.zeros(len(self._columns.id_names), _LIST_RULE)
        rules["gap"] = NO_VALUE
        for part in (part for part in parts if not part.buckets):
            column = self._columns[part.column_name]
            rule = rules[column["field"]]
            if part.missing and column["keeps_gaps"]:
                rule["gap"] = self.missing_id(part)
            if part.padding:
                padding = id_of(part.padding, int(column["rule"]))
                if rule["is_padded"] and rule["padding"] != padding:
                    raise UserError(
                        f'data: column "{part.column_name}" is given two values of padding; pick one'
                    )
                rule["is_padded"], rule["padding"] = True, padding
        return rules if rules["is_padded"].any() or self._columns.table["keeps_gaps"].any() else None

    def missing_id(self, part: SparseSpec) -> int:
        rule = UNTYPED if part.buckets else int(self._columns[part.column_name]["rule"])
        return id_of(part.missing, rule) if part.missing else 0

    def _read_dense(self, numbers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        dense = numbers.take(self._dense, axis=1)
        empty = np.isnan(dense)
        np.copyto(dense, self._missing, where=empty)
        if len(self._logs):
            raw = dense[:, self._logs].astype(np.float64)  # in float32, the last bit would depend on the CPU
            dense[:, self._logs] = np.sign(raw) * np.log1p(np.abs(raw))
        return dense, empty

    def _combine(self, values: Values, most_ids: int) -> tuple[Values, np.ndarray]:
        """Replaces the ids of columns by the ids of features. Also returns which rows have too many ids."""
        ids, starts, counts = self._ids_of_parts(values)
        sizes = np.multiply.reduceat(counts, self._first_parts[:-1], axis=1, dtype=np.float64)
        too_many = ~(sizes.sum(axis=1) <= MAX_ROW_IDS)
        sizes[too_many] = 0
        offsets = np.concatenate([[0], np.cumsum(sizes, dtype=np.int64)])
        if offsets[-1] > most_ids + len(ids):
            raise TooManyIdsError(
                f"the crosses of {len(sizes):,} rows make {offsets[-1]:,} ids, more than the limit of "
                f"{most_ids:,}; give fewer rows at a time"
            )
        weights = np.ones(len(ids), np.float32)
        if values.id_weights is not None:
            weights[: len(values.ids)] = values.id_weights
        crossed, products = np.empty(offsets[-1], np.uint64), np.empty(offsets[-1], np.float32)
        joined = np.empty(len(self._sources) + PADDING // 8, np.uint64)
        scratch = joined, joined.view(np.uint8)
        _cross((ids, weights, starts, counts), self._first_parts, (offsets, crossed, products), scratch)
        id_weights = None if values.id_weights is None else products
        return values._replace(ids=crossed, id_weights=id_weights, offsets=offsets), too_many

    def _ids_of_parts(self, values: Values) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Returns all ids, and for each row and part where its ids start among them and how many it has."""
        shape = len(values.numbers), len(self._columns.id_names)
        ids = [values.ids]
        starts: list[np.ndarray] = [values.offsets[:-1].reshape(shape)]
        counts: list[np.ndarray] = [np.diff(values.offsets).reshape(shape)]
        for feature in self._bucketed:
            numbers = values.numbers[:, self._columns[feature.column_name]["place"]]
            bounds = np.array(feature.buckets, np.float32)
            starts.append(sum(map(len, ids)) + np.arange(len(numbers)))
            counts.append(~np.isnan(numbers))
            ids.append(np.searchsorted(bounds, numbers, side="right").astype(np.uint64))
        start, count = (np.column_stack(each).take(self._sources, axis=1) for each in (starts, counts))
        start = np.where(count, start, sum(map(len, ids)) + np.arange(len(self._sources)))
        return np.concatenate([*ids, self._missing_ids]), start, np.maximum(count, self._has_missing)


def id_of(text: str, rule: int = UNTYPED) -> int:
    """Returns the id that a cell with this text would get."""
    if (value := id_of_word(text, rule)) is None:
        raise UserError(f'data.sparse: "{text}" cannot be the id of an empty cell; choose a word or a number')
    return value


def missing_id(feature: SparseSpec, data: DataSpec) -> int:
    """The id of a feature's `missing`, which it must have."""
    rule = UNTYPED if feature.buckets else rule_of(feature.type, data.ids_by_value)
    return id_of(feature.missing or "", rule)


@kernel
def _tidy_lists(ids: np.ndarray, weights: np.ndarray | None, offsets: np.ndarray, rules: np.ndarray) -> int:
    """Removes padding and gives gaps their id, in place. Returns the number of ids that are left."""
    count = start = field = 0
    for cell in range(len(offsets) - 1):
        rule, first, stop, is_gap = rules[field], count, offsets[cell + 1], False
        for at in range(start, stop):
            if not (rule.is_padded and ids[at] == rule.padding):
                is_gap = ids[at] == _GAP
                ids[count] = rule.gap if is_gap else ids[at]
                if weights is not None:
                    weights[count] = weights[at]
                count += 1
        if is_gap and count == first + 1:  # text cannot tell a list of one missing item from a missing list
            count = first
        offsets[cell + 1], start = count, stop
        field = field + 1 if field + 1 < len(rules) else 0
    return count


@kernel
def _cross(parts: tuple, first_parts: np.ndarray, output: tuple, scratch: tuple) -> None:
    """Writes the features' ids. A cross's id is the XXH64 of its parts' ids, 8 little-endian bytes each."""
    part_ids, part_weights, starts, counts = parts
    offsets, ids, weights = output
    joined, as_bytes = scratch  # two views of the same memory
    for cell in range(len(offsets) - 1):
        row, feature = divmod(cell, len(first_parts) - 1)
        first, size = first_parts[feature], first_parts[feature + 1] - first_parts[feature]
        for place in range(offsets[cell], offsets[cell + 1]):
            choice, weights[place] = place - offsets[cell], 1.0
            for index in range(size - 1, -1, -1):  # the last part varies fastest
                choice, chosen = divmod(choice, counts[row, first + index])
                joined[index] = part_ids[starts[row, first + index] + chosen]
                weights[place] *= part_weights[starts[row, first + index] + chosen]
            ids[place] = joined[0] if size == 1 else xxh64(as_bytes, int64(0), 8 * size)
