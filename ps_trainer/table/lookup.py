"""From rows of ids to the model's input and back: removing duplicates, pooling, and folding gradients."""

from typing import NamedTuple, cast

import numpy as np

from ps_trainer.data.rows import Rows
from ps_trainer.kernels import allocating_kernel, inlined, kernel
from ps_trainer.spec import PAIR_TABLE, ModelSpec, SparseSpec
from ps_trainer.table.distinct import distinct
from ps_trainer.table.intrinsics import AHEAD, add_scaled, as_constant, prefetch
from ps_trainer.table.keys import Keys, Sums, server_of
from ps_trainer.table.layout import Layout
from ps_trainer.table.pairs import Pairs
from ps_trainer.table.stats import PENDING

# A group's plan has one such record for each of its features. The last `most` ids of a cell reach the model,
# `stride` columns apart from `column` on. A pooled feature has stride 0, so all its ids add up in one place.
# A sequence has its dim as the stride, so its ids stand side by side.
_LINE = np.dtype([(name, np.int64) for name in ("feature", "column", "mean", "most", "stride")])
_ALL = 1 << 40
_PENDING_DIM = as_constant(PENDING)


class Indexed(NamedTuple):
    """Rows with their distinct keys."""

    rows: Rows
    keys: list[Keys]  # by group: each key once, ordered by server
    cuts: list[list[int]]  # by group: where each server's keys start, and where the last one's end
    places: np.ndarray  # for each of `rows.ids`, and then each id of a pair: its index among its group's keys
    pair_offsets: np.ndarray | None  # as `rows.offsets`, for the ids of the pairs

    @property
    def pair_places(self) -> np.ndarray:
        return self.places[len(self.rows.ids) :]


class Lookup:
    """Its lists are by group of tables. If there are pairs, theirs is the last group, and has no plan."""

    def __init__(self, spec: ModelSpec, layout: Layout, counts_pairs: bool = True) -> None:
        """Without `counts_pairs`, no pair ever gets a key, so that their inputs are zeros."""
        self._counts_items, self._counts_pairs = spec.counts_items, counts_pairs
        features = spec.data.sparse
        numbers = {name: number for number, name in enumerate(layout.names)}
        self.groups = layout.groups
        self._table_of = np.array([numbers[feature.table_name] for feature in features], np.uint16)
        self._group_of = np.zeros(len(numbers), np.uint32)
        for number, group in enumerate(layout.groups):
            self._group_of[list(group.tables)] = number
        self.feature_groups = self._group_of[self._table_of]

        plans: list[list[tuple[int, ...]]] = [[] for group in layout.groups if group.settings.dim]
        self._width = 0
        for number, feature in enumerate(features):
            dim, length = spec.tables[feature.table_name].dim, feature.sequence
            how = (False, length, dim) if length else (feature.pooling == "mean", _ALL, 0)
            plans[self._group_of[self._table_of[number]]].append((number, self._width, *how))
            self._width += dim * (length or 1)
        self._plans = [np.array(plan, _LINE) for plan in plans]
        self._dims = [as_constant(group.settings.dim) for group in layout.groups]
        self._sequences = [(n, each.sequence) for n, each in enumerate(features) if each.sequence]

        self._stats_dim = as_constant(len(spec.stats_inputs))
        self._stats_width = len(spec.stats_keys) * len(self._stats_dim)
        columns = {names: at * len(self._stats_dim) for at, names in enumerate(spec.stats_keys)}
        self._stats_plans = [
            np.array([(n, columns[features[n].name,], True, _ALL, 0) for n in plan["feature"]], _LINE)
            for plan in self._plans
        ]
        self._pairs = Pairs(spec) if spec.pairs else None
        self._pair_table = numbers.get(PAIR_TABLE, 0)
        self._pair_plan = np.array([(n, columns[p], True, _ALL, 0) for n, p in enumerate(spec.pairs)], _LINE)
        counted = _counted_features(features)
        self._counted = [plan["feature"][counted[plan["feature"]]] for plan in self._plans]

    def index(self, rows: Rows, servers: int = 1, origins: np.ndarray | None = None) -> Indexed:
        """`origins` is for rows that take cells from others; see `Pairs.ids`."""
        ids, tables, pair_offsets = rows.ids, _tables_by_id(rows.offsets, self._table_of), None
        if self._pairs:
            pair_ids, pair_offsets = self._pairs.ids(rows, origins)
            ids = np.concatenate([ids, pair_ids])
            tables = np.concatenate([tables, np.full(len(pair_ids), self._pair_table, np.uint16)])
        ids, tables, places = distinct(ids, tables)
        if servers * len(self.groups) == 1:
            return Indexed(rows, [Keys(ids, tables)], [[0, len(ids)]], places, pair_offsets)
        ids, tables, starts = _sort(ids, tables, places, self._group_of, len(self.groups), servers)
        keys, cuts = [], []
        for group in range(len(self.groups)):
            own = starts[group * servers : (group + 1) * servers + 1]
            keys.append(Keys(ids[own[0] : own[-1]], tables[own[0] : own[-1]]))
            cuts.append((own - own[0]).tolist())
        return Indexed(rows, keys, cuts, places, pair_offsets)

    def pool(
        self, indexed: Indexed, values: list[np.ndarray], start: int = 0, stop: int | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """The embeddings of the rows [start, stop) side by side, and the lengths of their sequences."""
        rows = indexed.rows
        stop = len(rows) if stop is None else stop
        features = len(self._table_of)
        offsets = rows.offsets[start * features : stop * features + 1]
        embeddings = np.zeros((stop - start, self._width), np.float32)
        for plan, dim, weights in zip(self._plans, self._dims, values, strict=False):
            _pool(embeddings, offsets, features, indexed.places, rows.id_weights, plan, weights, dim)
        lengths = np.empty((stop - start, len(self._sequences)), np.int32)
        for column, (feature, most) in enumerate(self._sequences):
            counts = offsets[feature + 1 :: features] - offsets[feature:-1:features]
            lengths[:, column] = np.minimum(counts, most)
        return embeddings, lengths

    def pool_stats(
        self, indexed: Indexed, inputs: list[np.ndarray], start: int = 0, stop: int | None = None
    ) -> np.ndarray:
        """For the rows [start, stop), each feature's mean of its keys' `inputs`, and those of the pairs."""
        features, stop = len(self._table_of), len(indexed.rows) if stop is None else stop
        stats = np.zeros((stop - start, self._stats_width), np.float32)
        offsets = indexed.rows.offsets[start * features :]
        for plan, values in zip(self._stats_plans, inputs, strict=False) if self._stats_dim else ():
            _pool(stats, offsets, features, indexed.places, None, plan, values, self._stats_dim)
        if indexed.pair_offsets is not None:
            cells = indexed.pair_offsets[start * len(self._pair_plan) :], len(self._pair_plan)
            _pool(stats, *cells, indexed.pair_places, None, self._pair_plan, inputs[-1], self._stats_dim)
        return stats

    def of_first_ids(self, indexed: Indexed, values: list[np.ndarray], feature: int) -> np.ndarray:
        """Looks up each row's first id of a feature in `values`. A row without an id gets 0."""
        found, (filled, at) = np.zeros(len(indexed.rows), np.float32), indexed.rows.first_ids(feature)
        found[filled] = values[self.feature_groups[feature]][indexed.places[at]]
        return found

    def new_sums(self, indexed: Indexed) -> list[Sums]:
        sums = []
        for keys, dim in zip(indexed.keys, self._dims, strict=True):
            n = len(keys.ids)
            pending = np.zeros((n, PENDING), "f4") if self._stats_dim else None
            item_shows = np.zeros(n, "f4") if self._counts_items else None
            shows, clicks = np.zeros(n, "f4"), np.zeros(n, "f4")
            sums.append(Sums(np.zeros((n, len(dim)), "f4"), shows, clicks, pending, item_shows))
        return sums

    def fold(self, indexed: Indexed, gradient: np.ndarray, start: int, into: list[Sums]) -> None:
        """The reverse of `pool`: adds the gradient of the rows from `start` on, and their counts, by key."""
        rows, features = indexed.rows, len(self._table_of)
        cells = rows.offsets[start * features :], features, indexed.places, rows.id_weights
        for plan, dim, sums in zip(self._plans, self._dims, into, strict=False):
            _fold(gradient, rows.labels[start:], *cells, plan, *sums[:3], dim)

    def fold_items(self, indexed: Indexed, feature: int, start: int, stop: int, into: list[Sums]) -> None:
        """Counts the first id of a feature in each of the rows [start, stop) as that row's item."""
        if (item_shows := into[self.feature_groups[feature]].item_shows) is not None:
            filled, at = indexed.rows.first_ids(feature)
            np.add.at(item_shows, indexed.places[at[(start <= filled) & (filled < stop)]], np.float32(1))

    def fold_stats(self, indexed: Indexed, scores: np.ndarray, start: int, into: list[Sums]) -> None:
        """Adds the weight, label and residual of each row from `start` on to its keys' pending stats."""
        if not self._stats_dim:
            return
        rows, features, part = indexed.rows, len(self._table_of), slice(start, start + len(scores))
        by_row = np.ones((len(scores), PENDING), np.float32)
        by_row[:, 1] = rows.labels[part, 0]
        by_row[:, 2] = by_row[:, 1] - scores[:, 0]
        if rows.weights is not None:
            by_row *= rows.weights[part, None]
        by_row[np.isnan(by_row[:, 1])] = 0  # a row whose label is unknown
        offsets = rows.offsets[start * features :]
        for counted, sums in zip(self._counted, into, strict=False):
            _spread(by_row, offsets, features, indexed.places, counted, sums.pending)
        if indexed.pair_offsets is not None and self._counts_pairs:
            pairs, sums = len(self._pair_plan), into[-1]
            offsets = indexed.pair_offsets[start * pairs :]
            _spread(by_row, offsets, pairs, indexed.pair_places, np.arange(pairs), sums.pending)
            sums.shows[:] = cast(np.ndarray, sums.pending)[:, 0]


def _counted_features(features: tuple[SparseSpec, ...]) -> np.ndarray:
    """By feature: whether its rows count in its keys' stats.

    A history of items that shares the item's table would blur each item's rate with the rates of others.
    """
    is_list = [each.is_list for each in features]
    of_single_ids = {each.table_name for each, many in zip(features, is_list, strict=True) if not many}
    return np.array(
        [
            not many or each.table_name not in of_single_ids
            for each, many in zip(features, is_list, strict=True)
        ],
        bool,
    )


@allocating_kernel
def _tables_by_id(offsets: np.ndarray, table_of: np.ndarray) -> np.ndarray:
    tables = np.empty(offsets[-1], np.uint16)
    feature = 0
    for cell in range(len(offsets) - 1):
        at, stop = np.uint64(offsets[cell]), np.uint64(offsets[cell + 1])
        while at < stop:  # not a range: LLVM would vectorize that, and most cells hold one id
            tables[at] = table_of[np.uint64(feature)]
            at += np.uint64(1)
            if at == stop:
                break
        feature = feature + 1 if feature + 1 < len(table_of) else 0
    return tables


@allocating_kernel
def _sort(
    ids: np.ndarray, tables: np.ndarray, places: np.ndarray, group_of: np.ndarray, groups: int, servers: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Orders keys by group and server, and rewrites `places` to count from the start of the group."""
    buckets = np.empty(len(ids), np.int64)
    starts = np.zeros(groups * servers + 1, np.int64)
    for key in range(len(ids)):
        buckets[key] = np.int64(group_of[tables[key]]) * servers + np.int64(server_of(ids[key], servers))
        starts[buckets[key] + 1] += 1
    for bucket in range(groups * servers):
        starts[bucket + 1] += starts[bucket]
    free, moved = starts.copy(), np.empty(len(ids), np.uint32)
    sorted_ids, sorted_tables = np.empty_like(ids), np.empty_like(tables)
    for key in range(len(ids)):
        to = free[buckets[key]]
        free[buckets[key]] += 1
        sorted_ids[to], sorted_tables[to] = ids[key], tables[key]
        moved[key] = to - starts[np.int64(group_of[tables[key]]) * servers]
    for at in range(len(places)):
        places[at] = moved[places[at]]
    return sorted_ids, sorted_tables, starts


@kernel
def _pool(
    out: np.ndarray,
    offsets: np.ndarray,
    features: int,
    places: np.ndarray,
    id_weights: np.ndarray | None,
    plan: np.ndarray,
    values: np.ndarray,
    dim: tuple[int, ...],
) -> None:
    for row in range(len(out)):
        for line in plan:
            first, stop = _cell(offsets, row * features + line.feature)
            column = row * out.shape[1] + line.column
            for at in range(max(first, stop - line.most), stop):
                prefetch(values, _soon(places, at))
                scale = _scale(id_weights, at, stop - first if line.mean else 1)
                add_scaled(out, column, values, _place(places, at) * values.shape[1], scale, dim)
                column += line.stride


@kernel
def _fold(
    gradient: np.ndarray,
    labels: np.ndarray,
    offsets: np.ndarray,
    features: int,
    places: np.ndarray,
    id_weights: np.ndarray | None,
    plan: np.ndarray,
    sums: np.ndarray,
    shows: np.ndarray,
    clicks: np.ndarray,
    dim: tuple[int, ...],
) -> None:
    for row in range(len(gradient)):
        click = min(labels[row, 0], np.float32(1)) if labels[row, 0] > 0 else np.float32(0)
        for line in plan:
            first, stop = _cell(offsets, row * features + line.feature)
            column = row * gradient.shape[1] + line.column
            for at in range(first, stop):
                place, soon = _place(places, at), _soon(places, at)
                prefetch(sums, soon)
                prefetch(shows, soon)
                prefetch(clicks, soon)
                shows[np.uint64(place)] += np.float32(1)
                clicks[np.uint64(place)] += click
                if stop - at <= line.most:  # earlier ids of a sequence did not reach the model
                    scale = _scale(id_weights, at, stop - first if line.mean else 1)
                    add_scaled(sums, place * len(dim), gradient, column, scale, dim)
                    column += line.stride


@kernel
def _spread(
    by_row: np.ndarray,
    offsets: np.ndarray,
    features: int,
    places: np.ndarray,
    counted: np.ndarray,
    sums: np.ndarray,
) -> None:
    for row in range(len(by_row)):
        for feature in counted:
            first, stop = _cell(offsets, row * features + feature)
            for at in range(first, stop):
                add_scaled(sums, _place(places, at) * PENDING, by_row, row * PENDING, 1, _PENDING_DIM)


# Unsigned indices skip Numba's test for negative ones.
@inlined
def _cell(offsets: np.ndarray, cell: int) -> tuple[int, int]:
    return offsets[np.uint64(cell)], offsets[np.uint64(cell + 1)]


@inlined
def _place(places: np.ndarray, at: int) -> np.int64:
    return np.int64(places[np.uint64(at)])


@inlined
def _soon(places: np.ndarray, at: int) -> np.int64:
    return _place(places, min(at + AHEAD, len(places) - 1))


@inlined
def _scale(id_weights: np.ndarray | None, at: int, divisor: int) -> np.float32:
    scale = np.float32(1) if id_weights is None else id_weights[np.uint64(at)]
    return scale / np.float32(divisor) if divisor > 1 else scale
