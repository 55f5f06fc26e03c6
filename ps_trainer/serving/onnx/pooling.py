"""The part of the graph that does what `table/lookup.py` does, from the features' ids to the net's inputs.

A node costs about as much for one feature as for many. So the pairs and all features of one plain id are
looked up together, and those that stand next to each other in the net's input are gathered together.
"""

from collections.abc import Iterator
from itertools import groupby

import numpy as np

from ps_trainer.serving.onnx.features import Cells, count_ids, is_id
from ps_trainer.serving.onnx.graph import Graph, Value
from ps_trainer.serving.onnx.hashes import pair_ids
from ps_trainer.serving.onnx.inputs import FILLER_ID
from ps_trainer.serving.onnx.tables import GraphTables
from ps_trainer.spec import PAIR_TABLE, ModelSpec, SparseSpec
from ps_trainer.table.pairs import Pairs


class Pooling:
    """Each method gives parts [rows, any] of one input of the net, which are to stand side by side."""

    def __init__(self, graph: Graph, spec: ModelSpec, tables: GraphTables, cells: list[Cells]) -> None:
        self._graph, self._spec, self._tables = graph, spec, tables
        features = spec.data.sparse
        self._cells = {feature.name: own for feature, own in zip(features, cells, strict=True)}
        self._own_slots, plain = {}, []
        for feature, own in zip(features, cells, strict=True):
            if own.is_list or own.weights or feature.sequence:
                self._own_slots[feature.name] = tables.find(own.ids, [feature.table_name])
            else:
                plain.append(feature)
        self._counts = {name: count_ids(graph, self._cells[name].ids) for name in self._own_slots}

        # The first place has no id, and gives the zeros among the stats.
        ids = [graph.Expand(FILLER_ID, graph.Concat(graph.Shape(cells[0].ids, end=1), [1], axis=0))]
        ids += [self._cells[each.name].ids for each in plain] + ([self._pair_ids()] if spec.pairs else [])
        names = [
            features[0].table_name,
            *(each.table_name for each in plain),
            *[PAIR_TABLE] * len(spec.pairs),
        ]
        self._slots = tables.find(graph.Concat(*ids, axis=1), names)
        keys: list[tuple[str, ...]] = [(), *((each.name,) for each in plain), *spec.pairs]
        self._places = {key: place for place, key in enumerate(keys)}

    def embeddings(self) -> Iterator[Value]:
        def kind(feature: SparseSpec) -> tuple[bool, int]:
            return feature.name in self._own_slots, self._tables.group_of[feature.table_name]

        for (has_own_slots, group), run in groupby(self._spec.data.sparse, kind):
            if has_own_slots:
                yield from (self._embed(feature, group) for feature in run)
            else:
                slots = self._shared_slots([(feature.name,) for feature in run])
                yield self._graph.Flatten(self._tables.weights(slots, group))

    def lengths(self) -> Iterator[Value]:
        for feature in self._spec.data.sparse:
            if feature.sequence:
                yield self._graph.cast(
                    self._graph.Min(self._counts[feature.name], feature.sequence), np.int32
                )

    def stats(self) -> Iterator[Value]:
        keys = self._spec.stats_keys if self._spec.stats_inputs else []
        for is_shared, run in groupby(keys, self._places.__contains__):
            if is_shared:
                yield self._graph.Flatten(self._tables.stats(self._shared_slots(list(run))))
            else:
                for (name,) in run:
                    yield self._pool(name, self._tables.stats(self._own_slots[name]), "mean")

    def _shared_slots(self, keys: list[tuple[str, ...]]) -> Value:
        return self._graph.Gather(self._slots, [self._places[key] for key in keys], axis=1)

    def _embed(self, feature: SparseSpec, group: int) -> Value:
        graph, weights = self._graph, self._cells[feature.name].weights
        slots = self._own_slots[feature.name]
        if feature.sequence:
            order = self._last_places(feature.name, feature.sequence)
            nothing = self._tables.unknown_slot(feature.table_name)
            slots = graph.GatherElements(graph.Pad(slots, [0, 1, 0, 0], nothing), order, axis=1)
            weights = weights and graph.GatherElements(graph.Pad(weights, [0, 1, 0, 0]), order, axis=1)
        vectors = self._tables.weights(slots, group)
        if weights:
            vectors = graph.Mul(vectors, graph.Unsqueeze(weights, [2]))
        return (
            graph.Flatten(vectors) if feature.sequence else self._pool(feature.name, vectors, feature.pooling)
        )

    def _last_places(self, name: str, length: int) -> Value:
        """[rows, length]: the places of each cell's last ids, counted from 1, and then zeros."""
        graph, ids, counts = self._graph, self._cells[name].ids, self._counts[name]
        present = graph.cast(is_id(graph, ids), np.int64)
        dropped = graph.Max(graph.Sub(counts, length), 0)
        # Fillers and the earlier ids go to a column 0, which is then cut off.
        targets = graph.Mul(graph.Max(graph.Sub(graph.CumSum(present, 1), dropped), 0), present)
        places = graph.CumSum(graph.Expand([[1]], graph.Shape(ids)), 1)
        blank = graph.Mul(counts, np.zeros(1 + length, np.int64))
        return graph.Slice(
            graph.ScatterElements(blank, targets, places, axis=1, reduction="add"), [1], [1 + length], [1]
        )

    def _pool(self, name: str, vectors: Value, pooling: str) -> Value:
        graph = self._graph
        total = graph.ReduceSum(vectors, [1], keepdims=0)
        if pooling == "sum":
            return total
        return graph.Div(total, graph.cast(graph.Max(self._counts[name], 1), np.float32))

    def _pair_ids(self) -> Value:
        """[rows, pairs]. A row has no pair unless both its cells hold exactly one id."""
        graph, pairs = self._graph, Pairs(self._spec)
        used, members = np.unique(pairs.members, return_inverse=True)
        only_ids = [self._only_id(self._spec.data.sparse[number].name) for number in used]
        ids = graph.Gather(graph.Concat(*only_ids, axis=1), members.reshape(-1, 2), axis=1)
        hashed = graph.cast(pair_ids(graph, graph.cast(ids, np.uint64), pairs.salts), np.int64)
        has_ids = is_id(graph, ids)
        return graph.Where(
            graph.And(*(graph.Gather(has_ids, at, axis=2) for at in range(2))), hashed, FILLER_ID
        )

    def _only_id(self, name: str) -> Value:
        graph, cells = self._graph, self._cells[name]
        if not cells.is_list:
            return cells.ids
        place = graph.ArgMax(graph.cast(is_id(graph, cells.ids), np.int32), axis=1)
        first = graph.GatherElements(cells.ids, place, axis=1)
        return graph.Where(graph.Equal(self._counts[name], 1), first, FILLER_ID)
