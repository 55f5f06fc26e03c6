"""The part of the graph that does what `data/features/transforms.py` does, from the inputs to features."""

from functools import reduce
from typing import NamedTuple

import numpy as np

from ps_trainer.data.features.transforms import Features
from ps_trainer.serving.onnx.graph import Graph, Value, signed
from ps_trainer.serving.onnx.hashes import xxh64
from ps_trainer.serving.onnx.inputs import FILLER_ID, MISSING_ID, Interface, Port
from ps_trainer.spec import SparseSpec

_ONE = np.float32(1)


class Cells(NamedTuple):
    """A feature's ids, int64 [rows, places]. Any place may hold `FILLER_ID`, which stands for nothing."""

    ids: Value
    weights: Value | None  # float32, of the same shape
    is_list: bool  # otherwise there is one place


def is_id(graph: Graph, ids: Value) -> Value:
    return graph.Not(graph.Equal(ids, FILLER_ID))


def count_ids(graph: Graph, ids: Value) -> Value:
    """int64 [rows, 1]"""
    return graph.ReduceSum(graph.cast(is_id(graph, ids), np.int64), [1])


def dense_values(graph: Graph, interface: Interface) -> Value:
    """float32 [rows, dense size]. There must be a dense feature."""
    features = interface.columns.data.dense
    sizes = [each.size for each in features]
    given = graph.Concat(*(port.name for port in interface.dense.values()), axis=1)
    missing = np.repeat([each.missing for each in features], sizes).astype(np.float32)
    values = graph.Where(graph.IsNaN(given), missing, given)
    if not any(each.log for each in features):
        return values
    # ONNX has no log1p. Below this size its result is its argument in float32, and 1 + x would lose digits.
    is_large = graph.Greater(size := graph.Abs(values), np.float32(1e-8))
    logs = graph.cast(graph.Log(graph.Add(graph.cast(size, np.float64), 1.0)), np.float32)
    takes_log = graph.And(is_large, np.repeat([each.log for each in features], sizes))
    return graph.Where(takes_log, graph.Mul(graph.Sign(values), logs), values)


def sparse_cells(graph: Graph, interface: Interface) -> list[Cells]:
    """By sparse feature."""
    columns = interface.columns
    rules, cells = Features(columns), {}
    for name, part in interface.parts.items():
        cells[name] = (
            _buckets(graph, interface, part) if part.buckets else _ids(graph, interface, part, rules)
        )
        if part.missing is not None:
            cells[name] = _filled(graph, cells[name], signed(rules.missing_id(part)))
    by_feature = ([cells[part.name] for part in feature] for feature in columns.parts)
    return [_cross(graph, parts) if len(parts) > 1 else parts[0] for parts in by_feature]


def _buckets(graph: Graph, interface: Interface, part: SparseSpec) -> Cells:
    numbers = interface.sparse[part.name].name
    reached = graph.cast(graph.GreaterOrEqual(numbers, np.array(part.buckets, np.float32)), np.int64)
    return Cells(graph.Where(graph.IsNaN(numbers), FILLER_ID, graph.ReduceSum(reached, [1])), None, False)


def _ids(graph: Graph, interface: Interface, part: SparseSpec, rules: Features) -> Cells:
    """Takes padding and missing items out. In a column that keeps gaps, those get the gap's id."""
    port, column = interface.sparse[part.name], interface.columns[part.column_name]
    is_list = len(port.shape) > 1

    def as_places(port: Port) -> Value:
        return port.name if is_list else graph.Unsqueeze(port.name, [1])

    ids = as_places(port)
    weights = as_places(interface.weights[part.name]) if part.name in interface.weights else None
    is_missing = graph.Equal(ids, MISSING_ID)
    stand_in: Value | int = FILLER_ID
    if rules.list_rules is not None:
        rule = rules.list_rules[column["field"]]
        if rule["is_padded"]:
            ids = graph.Where(graph.Equal(ids, signed(rule["padding"])), FILLER_ID, ids)
        if column["keeps_gaps"]:  # a list of one missing item is empty
            stand_in = graph.Where(graph.Equal(count_ids(graph, ids), 1), FILLER_ID, signed(rule["gap"]))
    ids = graph.Where(is_missing, stand_in, ids)
    cells = Cells(ids, weights and graph.Where(is_missing, _ONE, weights), is_list)
    if not is_list:
        return cells
    # One more place takes the feature's `missing`, and spares later nodes an axis of length 0.
    return Cells(
        graph.Pad(cells.ids, [0, 0, 0, 1], FILLER_ID),
        cells.weights and graph.Pad(cells.weights, [0, 0, 0, 1], _ONE),
        is_list,
    )


def _filled(graph: Graph, cells: Cells, missing: int) -> Cells:
    """Puts the id into the last place of each empty cell."""
    if cells.is_list:
        is_last = graph.Equal(graph.CumSum(graph.Expand([[1]], graph.Shape(cells.ids)), 1, reverse=1), 1)
        is_target = graph.And(graph.Equal(count_ids(graph, cells.ids), 0), is_last)
    else:
        is_target = graph.Equal(cells.ids, FILLER_ID)
    weights = cells.weights and graph.Where(is_target, _ONE, cells.weights)
    return Cells(graph.Where(is_target, missing, cells.ids), weights, cells.is_list)


def _cross(graph: Graph, parts: list[Cells]) -> Cells:
    """Gives each part an axis of its own, so that they broadcast to all their combinations."""

    def spread(value: Value, at: int) -> Value:
        return graph.Unsqueeze(value, [1 + other for other in range(len(parts)) if other != at])

    ids = [spread(part.ids, at) for at, part in enumerate(parts)]
    hashes = graph.cast(xxh64(graph, [graph.cast(each, np.uint64) for each in ids]), np.int64)
    crossed = graph.Where(reduce(graph.And, (is_id(graph, each) for each in ids)), hashes, FILLER_ID)
    weights = None
    if factors := [spread(part.weights, at) for at, part in enumerate(parts) if part.weights]:
        weights = graph.Flatten(graph.Expand(reduce(graph.Mul, factors), graph.Shape(crossed)))
    return Cells(graph.Flatten(crossed), weights, any(part.is_list for part in parts))
