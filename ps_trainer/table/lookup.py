"""From rows of ids to the model's input and back: removing duplicates, pooling, and folding gradients."""

from typing import NamedTuple

import numpy as np
from numba import njit

from ps_trainer.config import Config
from ps_trainer.data.rows import Rows
from ps_trainer.table.distinct import distinct
from ps_trainer.table.keys import Keys, server_of
from ps_trainer.table.layout import Layout

# The columns of a group's plan, which has one line for each of its features.
_FEATURE, _COLUMN, _MEAN, _SEQUENCE = range(4)


class Indexed(NamedTuple):
    rows: Rows
    keys: list[Keys]  # by group: each key once, ordered by server
    cuts: list[list[int]]  # by group: where each server's keys start, and where the last one's end
    places: np.ndarray  # beside `rows.ids`: each id's place among its group's keys


class Sums(NamedTuple):
    """By key of one group."""

    gradients: np.ndarray
    shows: np.ndarray
    clicks: np.ndarray


class Lookup:
    def __init__(self, config: Config) -> None:
        layout, features = Layout(config), config.data.sparse
        numbers = {name: number for number, name in enumerate(layout.names)}
        self.groups = layout.groups
        self._table_of = np.array([numbers[feature.table_name] for feature in features], np.uint16)
        self._group_of = np.zeros(len(numbers), np.uint32)
        for number, group in enumerate(layout.groups):
            self._group_of[list(group.tables)] = number

        plans: list[list[tuple[int, ...]]] = [[] for _ in layout.groups]
        self._width = 0
        for number, feature in enumerate(features):
            plan = plans[self._group_of[self._table_of[number]]]
            plan.append((number, self._width, feature.pooling == "mean", feature.sequence or 0))
            self._width += config.tables[feature.table_name].dim * (feature.sequence or 1)
        self._plans = [np.array(plan, np.uint64) for plan in plans]
        # A tuple's length is a constant to Numba, so it compiles the kernels for each dim.
        self._lanes = [(0,) * group.settings.dim for group in layout.groups]
        self._sequences = [(n, each.sequence) for n, each in enumerate(features) if each.sequence]

    def index(self, rows: Rows, servers: int = 1) -> Indexed:
        ids, tables, places = distinct(rows.ids, _tables_by_id(rows.offsets, self._table_of))
        if servers * len(self.groups) == 1:
            return Indexed(rows, [Keys(ids, tables)], [[0, len(ids)]], places)
        ids, tables, starts = _sort(ids, tables, places, self._group_of, len(self.groups), servers)
        keys, cuts = [], []
        for group in range(len(self.groups)):
            own = starts[group * servers : (group + 1) * servers + 1]
            keys.append(Keys(ids[own[0] : own[-1]], tables[own[0] : own[-1]]))
            cuts.append((own - own[0]).tolist())
        return Indexed(rows, keys, cuts, places)

    def pool(
        self, indexed: Indexed, values: list[np.ndarray], start: int = 0, stop: int | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """The embeddings of the rows [start, stop) side by side, and the lengths of their sequences."""
        rows = indexed.rows
        stop = len(rows) if stop is None else stop
        features = len(self._table_of)
        offsets = rows.offsets[start * features : stop * features + 1]
        embeddings = np.empty((stop - start, self._width), np.float32)
        for plan, lanes, weights in zip(self._plans, self._lanes, values, strict=True):
            _pool(embeddings, offsets, features, indexed.places, rows.id_weights, plan, weights, lanes)
        lengths = np.empty((stop - start, len(self._sequences)), np.int32)
        for column, (feature, most) in enumerate(self._sequences):
            counts = offsets[feature + 1 :: features] - offsets[feature:-1:features]
            lengths[:, column] = np.minimum(counts, most)
        return embeddings, lengths

    def new_sums(self, indexed: Indexed) -> list[Sums]:
        sizes = [(len(keys.ids), len(lanes)) for keys, lanes in zip(indexed.keys, self._lanes, strict=True)]
        return [Sums(np.zeros((n, dim), "f4"), np.zeros(n, "f4"), np.zeros(n, "f4")) for n, dim in sizes]

    def fold(self, indexed: Indexed, gradient: np.ndarray, start: int, into: list[Sums]) -> None:
        """The reverse of `pool`: adds the gradient of the rows from `start` on, and their counts, by key."""
        rows, features = indexed.rows, len(self._table_of)
        cells = rows.offsets[start * features :], features, indexed.places, rows.id_weights
        for plan, lanes, sums in zip(self._plans, self._lanes, into, strict=True):
            _fold(gradient, rows.labels[start:], *cells, plan, *sums, lanes)


@njit(nogil=True, cache=True)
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


@njit(nogil=True, cache=True)
def _sort(
    ids: np.ndarray, tables: np.ndarray, places: np.ndarray, group_of: np.ndarray, groups: int, servers: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Orders keys by group and server, and rewrites `places` to count from the start of the group."""
    buckets = np.empty(len(ids), np.int64)
    starts = np.zeros(groups * servers + 1, np.int64)
    for key in range(len(ids)):
        buckets[key] = np.int64(group_of[tables[key]]) * servers + np.int64(server_of(ids[key], servers))
        starts[buckets[key] + 1] += 1
    starts = np.cumsum(starts)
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


@njit(nogil=True, cache=True)
def _pool(
    out: np.ndarray,
    offsets: np.ndarray,
    features: int,
    places: np.ndarray,
    id_weights: np.ndarray | None,
    plan: np.ndarray,
    values: np.ndarray,
    lanes: tuple[int, ...],
) -> None:
    dim = np.uint64(len(lanes))
    for row in range(len(out)):
        for line in range(len(plan)):
            cell, column = np.uint64(row * features) + plan[line, _FEATURE], plan[line, _COLUMN]
            first, stop = np.uint64(offsets[cell]), np.uint64(offsets[cell + np.uint64(1)])
            most = plan[line, _SEQUENCE]
            if most:
                first = stop - min(stop - first, most)
                out[row, column : column + most * dim] = 0
            else:
                for lane in range(dim):
                    out[row, column + lane] = 0
            for at in range(first, stop):
                scale = _scale(id_weights, at, plan[line, _MEAN] and not most, stop - first)
                place = places[at]
                for lane in range(dim):
                    out[row, column + lane] += scale * values[place, lane]
                if most:
                    column += dim


@njit(nogil=True, cache=True)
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
    lanes: tuple[int, ...],
) -> None:
    dim = np.uint64(len(lanes))
    for row in range(len(gradient)):
        click = min(max(labels[row, 0], np.float32(0)), np.float32(1))
        for line in range(len(plan)):
            cell, column = np.uint64(row * features) + plan[line, _FEATURE], plan[line, _COLUMN]
            first, stop = np.uint64(offsets[cell]), np.uint64(offsets[cell + np.uint64(1)])
            most = plan[line, _SEQUENCE]
            for at in range(first, stop):
                place = places[at]
                shows[place] += np.float32(1)
                clicks[place] += click
                if most and stop - at > most:
                    continue  # too early in the sequence to reach the model
                scale = _scale(id_weights, at, plan[line, _MEAN] and not most, stop - first)
                for lane in range(dim):
                    sums[place, lane] += scale * gradient[row, column + lane]
                if most:
                    column += dim


@njit(nogil=True, cache=True)
def _scale(id_weights: np.ndarray | None, at: int, mean: bool, count: np.uint64) -> np.float32:
    scale = np.float32(1) if id_weights is None else id_weights[at]
    return scale / np.float32(count) if mean else scale
