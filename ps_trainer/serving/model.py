"""One dump in memory, and scoring with it. Neither ever changes: a delta makes a new one."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property, lru_cache, partial
from itertools import groupby
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from ps_trainer.data.features.subsets import Rearrangement, made_from
from ps_trainer.data.requests import Request, RequestReader
from ps_trainer.data.rows import Rows
from ps_trainer.metrics.features import FeatureCounter, no_counts
from ps_trainer.models.contract import Schema
from ps_trainer.models.scores import score_type
from ps_trainer.serving.layers import Layer, look_up, stack
from ps_trainer.serving.needed import NeededKeys, find_needed, is_large
from ps_trainer.serving.stand_ins import MOST_STAND_INS, StandIns
from ps_trainer.spec import ModelSpec
from ps_trainer.store.models import ModelFiles, Scorer, load_scorer, load_towers, read_model_files
from ps_trainer.store.output import Output
from ps_trainer.store.rows import read_keys
from ps_trainer.store.snapshot import ADDED, Manifest, read_arrays, read_weights
from ps_trainer.table.keys import Keys
from ps_trainer.table.layout import Layout
from ps_trainer.table.lookup import Indexed, Lookup
from ps_trainer.table.rowmap import Memory
from ps_trainer.table.stats import InputReader, count_width, decayed_clicks

_MOST_INPUTS = 1 << 22  # the numbers that go into one call of the net

RowsToScore = Callable[["ServedModel"], Iterable[Rows]]
"""Reads all the rows that a command will score. The model that it is given has no keys yet."""


class LoadedDump(NamedTuple):
    """A dump's contents. If its tables lie in shared memory, pickling it does not copy them."""

    manifest: Manifest
    files: ModelFiles
    weights: dict[str, np.ndarray]
    tables: list[tuple[Layer, ...]]  # by group
    added_sample: Rows | None  # recent values of the features of the spec's `added` columns
    needed: NeededKeys | None = None  # None if `tables` has all of the dump's keys


def load_dump(
    output: Output,
    chain: list[Manifest],
    onto: LoadedDump | None,
    memory: Memory,
    only_for: RowsToScore | None = None,
) -> LoadedDump:
    """Reads a base and its deltas, or the deltas that lead on from `onto`.

    With `only_for`, a large dump is loaded without the keys that those rows do not look up.
    """
    spec = chain[-1].spec
    layout, counts = Layout(spec.tables), count_width(spec.half_lives)
    files = onto.files if onto else read_model_files(output, chain[0])
    added = next((info for info in chain[-1].files if info.role == ADDED), None)
    sample = Rows.from_arrays(read_arrays(output, chain[-1], added)) if added else None
    tops = [Layer(group.settings.dim + counts, is_bottom=not onto, memory=memory) for group in layout.groups]
    dump = LoadedDump(chain[-1], files, read_weights(output, chain[-1]), [(top,) for top in tops], sample)
    needed = find_needed(chain, _looked_up(dump, only_for), memory) if only_for and is_large(chain) else None
    for manifest in chain:
        for stored in read_keys(output, manifest, layout):
            chunk = stored.take(np.flatnonzero(needed.includes(stored.keys))) if needed else stored
            values = [chunk.columns[name] for name in ("weights", "stats") if name in chunk.columns]
            tops[chunk.group].apply(chunk.keys, np.hstack(values) if values else None)
    tables = [stack(onto.tables[group] if onto else (), top) for group, top in enumerate(tops)]
    return dump._replace(tables=tables, needed=needed)


def _looked_up(dump: LoadedDump, read: RowsToScore) -> Iterator[Keys]:
    """The keys of the rows, and those of the values that may stand in for a column which they lack."""
    model, data = ServedModel(dump), dump.manifest.spec.data
    if dump.added_sample:
        yield from model.keys_in(Rearrangement(data, made_from(data, data.added))(dump.added_sample))
    for rows in read(model):
        yield from model.keys_in(rows)


class ServedModel:
    """Any number of threads may score with one at once."""

    def __init__(self, dump: LoadedDump) -> None:
        self.dump, self.name = dump, str(dump.manifest.pass_)
        self.spec = spec = dump.manifest.spec
        self.score_type = score_type(spec)
        self.requests = RequestReader(spec.data)
        schema = Schema.of(spec)
        self._most_rows = _MOST_INPUTS // (schema.dense_size + schema.width + schema.stats_size)
        self._shared_by = lru_cache(64)(self.requests.shared_by)
        self._shared_columns = lru_cache(64)(partial(_find_shared_columns, self.requests, spec))
        self._lookup = Lookup(spec, Layout(spec.tables))
        self._counter = FeatureCounter(spec.data, self._lookup.feature_groups)
        self._scorer = load_scorer(dump.files, spec, dump.weights)
        self._stats = InputReader(spec, dump.manifest.read_baseline())
        self._stand_ins = StandIns(spec.data, dump.added_sample)

    def score(self, rows: Rows, lacking: frozenset[str] = frozenset()) -> np.ndarray:
        """The rows' scores: [rows, labels] of `score_type`. Stand-ins take the place of `lacking` columns."""
        return self._apply(self._scorer, rows, lacking)

    def embed(self, tower: str, rows: Rows, lacking: frozenset[str] = frozenset()) -> np.ndarray:
        """For a retrieval model: one tower's vectors."""
        return self._apply(partial(self._towers, tower), rows, lacking)

    def _apply(self, net: Scorer, rows: Rows, lacking: frozenset[str]) -> np.ndarray:
        def run(part: Rows) -> np.ndarray:
            indexed, values, _ = self._look_up(part)
            return net(*self._inputs(indexed, values))

        size = self._rows_at_once(lacking)
        parts = (rows.slice(start, start + size) for start in range(0, len(rows) or 1, size))
        return np.concatenate([self._stand_ins.average(run, part, lacking, self.score) for part in parts])

    def _rows_at_once(self, lacking: frozenset[str]) -> int:
        return max(self._most_rows // (MOST_STAND_INS if lacking else 1), 1)

    @cached_property
    def _towers(self) -> Scorer:
        return load_towers(self.dump.files, self.spec, self.dump.weights)

    def keys_in(self, rows: Rows) -> list[Keys]:
        """By group, the keys that the rows look up."""
        return self._lookup.index(rows).keys

    def count_features(self, rows: Rows) -> np.ndarray:
        """What the rows' features hold, and how many of their ids the dump lacks."""
        indexed, _, absent = self._look_up(rows)
        return self._counter.count(rows, indexed.places, absent)

    def recent_clicks(self, feature: int, ids: np.ndarray) -> np.ndarray:
        """For ids of a sparse feature, the clicks that their stats remember: [ids, half-lives]."""
        table, layout = self.spec.data.sparse[feature].table_name, Layout(self.spec.tables)
        keys = Keys(ids, np.full(len(ids), list(layout.names).index(table), np.uint16))
        values, _ = look_up(self.dump.tables[self._lookup.feature_groups[feature]], keys)
        return decayed_clicks(values[:, self.spec.tables[table].dim :], self.dump.manifest.read_baseline())

    def score_requests(self, requests: Sequence[Request], counts: np.ndarray | None = None) -> np.ndarray:
        """The scores of all their rows, from as few calls of the net as memory allows.

        It adds `count_features` to `counts`.
        """
        return np.concatenate(
            [
                self._score_part(*part, counts)
                for lacking, alike in groupby(requests, attrgetter("lacking"))
                for part in self.requests.parts(list(alike), self._rows_at_once(lacking))
            ]
        )

    def _score_part(self, requests: Sequence[Request], rows: Rows, counts: np.ndarray | None) -> np.ndarray:
        def score_copies(copies: Rows) -> np.ndarray:
            return self._score_joined([*requests] * (len(copies) // len(rows)), copies, None)

        if not (requests[0].lacking and len(rows)):
            return self._score_joined(requests, rows, counts)
        if counts is not None:
            counts += self.count_features(rows)
        return self._stand_ins.average(score_copies, rows, requests[0].lacking, self.score)

    def _score_joined(self, requests: Sequence[Request], rows: Rows, counts: np.ndarray | None) -> np.ndarray:
        has_contexts = any(request.context for request in requests)
        origins = self._origins(requests) if has_contexts and self.spec.pairs else None
        indexed, values, absent = self._look_up(rows, origins)
        inputs = self._inputs(indexed, values)
        if has_contexts:
            inputs = self._spread_contexts(requests, inputs)
        if counts is not None:
            counts += self._counter.count(rows, indexed.places, absent)
        return self._scorer(*inputs)

    def warm_up(self) -> None:
        """Loads or compiles the kernels that requests need, so that no request waits for that."""
        samples = self.requests.samples()
        if added := frozenset(self.spec.data.added):
            samples.append(samples[0]._replace(lacking=added))
        self.score_requests(samples, no_counts(self.spec.data))

    def _look_up(
        self, rows: Rows, origins: np.ndarray | None = None
    ) -> tuple[Indexed, list[np.ndarray], list[np.ndarray]]:
        """The rows' keys, and by group the keys' values and which of them are absent."""
        indexed = self._lookup.index(rows, origins=origins)
        if self.dump.needed:
            self.dump.needed.require(indexed.keys)
        found = list(map(look_up, self.dump.tables, indexed.keys))
        return indexed, [values for values, _ in found], [absent for _, absent in found]

    def _inputs(self, indexed: Indexed, values: list[np.ndarray]) -> list[np.ndarray]:
        """The arrays of the net's batch. A key's values are its weights, and then its stats' counts."""
        lookup, dims = self._lookup, (group.settings.dim for group in self._lookup.groups)
        stats = self._stats.read([each[:, dim:] for each, dim in zip(values, dims, strict=True)])
        return [indexed.rows.dense, *lookup.pool(indexed, values), lookup.pool_stats(indexed, stats)]

    def _origins(self, requests: Sequence[Request]) -> np.ndarray:
        """[rows, sparse features]: the row that holds each cell, which is the context's or the row itself."""
        lengths = [request.length for request in requests]
        is_shared = np.repeat([self._shared_by(request.context)[1] for request in requests], lengths, axis=0)
        firsts = np.repeat(np.cumsum(lengths) - lengths, lengths)
        return np.where(is_shared, firsts[:, None], np.arange(len(firsts))[:, None])

    def _spread_contexts(self, requests: Sequence[Request], inputs: list[np.ndarray]) -> list[np.ndarray]:
        """Takes each context's row out of the net's inputs, and gives its features to the rows after it."""
        spread = [
            np.empty((sum(each.rows for each in requests), part.shape[1]), part.dtype) for part in inputs
        ]
        start = end = 0
        for request in requests:
            first, end = end, end + request.length
            for source, target, shared in zip(
                inputs, spread, self._shared_columns(request.context), strict=True
            ):
                own = target[start : start + request.rows]
                own[:] = source[end - request.rows : end]
                for run in shared:
                    own[:, run] = source[first, run]
            start += request.rows
        return spread


def _find_shared_columns(
    requests: RequestReader, spec: ModelSpec, context: frozenset[str]
) -> list[list[slice]]:
    """For each of the net's inputs, the runs of columns that depend on nothing but the context."""
    (dense, sparse), schema = requests.shared_by(context), Schema.of(spec)
    is_sequence = np.array([name in schema.sequences for name in schema.sparse_dims], bool)
    shared = {(name,) for name, is_shared in zip(schema.sparse_dims, sparse, strict=True) if is_shared}
    stats = np.array([names in shared for names in spec.stats_keys], bool).repeat(len(spec.stats_inputs))
    masks = dense, sparse.repeat(schema.widths), sparse[is_sequence], stats
    edges = (np.flatnonzero(np.diff(mask, prepend=False, append=False)).tolist() for mask in masks)
    return [list(map(slice, each[::2], each[1::2])) for each in edges]
