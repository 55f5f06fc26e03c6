"""A dump's tables as constants of the graph, with a lookup whose time does not depend on their size.

Each table has a perfect hash, by hash and displace. An id's hash picks a bucket, and the bucket's *seed* is
chosen so that the hash and the seed together pick a *slot* that no other key has. All tables' slots lie one
after another. The first slot of each table holds zeros, and is that of every unknown id.
"""

from collections.abc import Sequence

import numpy as np

from ps_trainer.kernels import allocating_kernel
from ps_trainer.serving.model import LoadedDump
from ps_trainer.serving.onnx import hashes
from ps_trainer.serving.onnx.graph import Graph, Value
from ps_trainer.serving.onnx.inputs import FILLER_ID
from ps_trainer.table.keys import GOLDEN, mix
from ps_trainer.table.layout import Layout
from ps_trainer.table.stats import InputReader

_KEYS_PER_BUCKET, _LOAD = 2, 0.95
_COPIED_AT_ONCE = 1 << 16


class GraphTables:
    def __init__(self, graph: Graph, dump: LoadedDump) -> None:
        """The dump must have been loaded in one go, so that each group of tables is one layer."""
        spec, self._graph = dump.manifest.spec, graph
        layout = Layout(spec.tables)
        records = [layer.rows.records for (layer,) in dump.tables]
        counts = np.zeros(len(layout.names), np.int64)
        for own in records:
            counts += np.bincount(own["table"], minlength=len(counts))
        # By table: its first bucket, its buckets, its first slot, and the slots after that.
        self._ranges: dict[str, tuple[int, int, int, int]] = {}
        self._group_starts, buckets, slots = [], 0, 0
        for group in layout.groups:
            self._group_starts.append(slots)
            for table in group.tables:
                sizes = sizes_for(counts[table])
                self._ranges[layout.names[table]] = buckets, sizes[0], slots, sizes[1]
                buckets, slots = buckets + sizes[0], slots + 1 + sizes[1]

        seeds, ids = np.zeros(buckets, np.uint64), np.full(slots, FILLER_ID, np.int64)
        stats = np.zeros((slots, len(spec.stats_inputs)), np.float32)
        reader = InputReader(spec, dump.manifest.read_baseline())
        self.group_of: dict[str, int] = {}
        self._weights = []
        for number, (group, own) in enumerate(zip(layout.groups, records, strict=True)):
            self.group_of |= {layout.names[table]: number for table in group.tables}
            places = self._place(own, [(table, layout.names[table]) for table in group.tables], seeds)
            ids[places] = own["id"].view(np.int64)
            dim, (start, stop) = group.settings.dim, [*self._group_starts, slots][number : number + 2]
            weights = np.zeros((stop - start, dim), np.float32)
            for at in range(0, len(own), _COPIED_AT_ONCE):
                values, targets = (each[at : at + _COPIED_AT_ONCE] for each in (own["values"], places))
                weights[targets - start] = values[:, :dim]
                by_group = [values[: len(values) * (each == number), dim:] for each in range(len(records))]
                stats[targets] = reader.read(by_group)[number]
            self._weights.append(graph.constant(_narrowed(weights)))
        self._seeds, self._ids, self._stats = map(graph.constant, (seeds, ids, stats))

    def find(self, ids: Value, tables: Sequence[str]) -> Value:
        """The slots of ids [rows, places]. `tables` names each place's table, or one for all of them."""
        graph = self._graph
        first_bucket, buckets, first_slot, slots = np.array([self._ranges[name] for name in tables]).T

        def within(hash_: Value, start: np.ndarray, size: np.ndarray) -> Value:
            return graph.Add(graph.cast(graph.Mod(hash_, size.astype(np.uint64)), np.int64), start)

        hash_ = hashes.mix(graph, graph.cast(ids, np.uint64))
        seed = graph.Gather(self._seeds, within(hash_, first_bucket, buckets))
        slot = within(graph.Mul(graph.BitwiseXor(hash_, seed), GOLDEN), first_slot + 1, slots)
        return graph.Where(graph.Equal(graph.Gather(self._ids, slot), ids), slot, first_slot)

    def unknown_slot(self, table: str) -> int:
        return self._ranges[table][2]

    def weights(self, slots: Value, group: int) -> Value:
        """float32 [rows, places, dim], for slots of one group's tables."""
        graph = self._graph
        found = graph.Gather(self._weights[group], graph.Sub(slots, self._group_starts[group]))
        return graph.cast(found, np.float32)

    def stats(self, slots: Value) -> Value:
        """float32 [rows, places, stats inputs]"""
        return self._graph.Gather(self._stats, slots)

    def _place(self, records: np.ndarray, tables: list[tuple[int, str]], seeds: np.ndarray) -> np.ndarray:
        """The slots of a group's keys. It fills in their buckets' seeds."""
        order, places = np.argsort(records["table"], kind="stable"), np.empty(len(records), np.int64)
        edges = np.searchsorted(records["table"][order], [(table, table + 1) for table, _ in tables])
        for (_, name), (start, stop) in zip(tables, edges, strict=True):
            first_bucket, buckets, first_slot, slots = self._ranges[name]
            own, own_seeds = order[start:stop], seeds[first_bucket : first_bucket + buckets]
            places[own] = first_slot + 1 + displace(records["id"][own], own_seeds, slots)
        return places


def sizes_for(keys: int) -> tuple[int, int]:
    """The numbers of buckets and slots. They are odd, so that a remainder depends on all bits of a hash."""
    return int(keys / _KEYS_PER_BUCKET) | 1, int(keys / _LOAD + 1) | 1


def _narrowed(weights: np.ndarray) -> np.ndarray:
    """The weights of a float16 dump stay that small."""
    with np.errstate(over="ignore"):
        halves = weights.astype(np.float16)
    return halves if np.array_equal(halves, weights) else weights


@allocating_kernel
def displace(ids: np.ndarray, seeds: np.ndarray, slots: int) -> np.ndarray:
    """Chooses each bucket's seed, and returns the slot of each of the ids, which must be distinct."""
    hashed, buckets = np.empty_like(ids), np.empty(len(ids), np.int64)
    sizes = np.zeros(len(seeds), np.int64)
    for key in range(len(ids)):
        hashed[key] = mix(ids[key])
        buckets[key] = hashed[key] % np.uint64(len(seeds))
        sizes[buckets[key]] += 1
    starts, members = np.cumsum(sizes), np.empty(len(ids), np.int64)
    for key in range(len(ids)):
        starts[buckets[key]] -= 1
        members[starts[buckets[key]]] = key
    places, is_taken = np.empty(len(ids), np.int64), np.zeros(slots, np.bool_)
    for size in range(sizes.max(), 0, -1):  # the largest buckets go first, while most slots are free
        for bucket in np.flatnonzero(sizes == size):
            own, placed = members[starts[bucket] : starts[bucket] + size], 0
            while placed < size:
                slot = np.int64((hashed[own[placed]] ^ seeds[bucket]) * GOLDEN % np.uint64(slots))
                if is_taken[slot]:
                    for key in own[:placed]:
                        is_taken[places[key]] = False
                    seeds[bucket], placed = mix(seeds[bucket] + GOLDEN), 0
                else:
                    places[own[placed]], is_taken[slot] = slot, True
                    placed += 1
    return places
