"""A base dump in memory, which deltas bring up to date while other threads score with it."""

import threading

import numpy as np

from ps_trainer.config import Config
from ps_trainer.data.reader import Reader
from ps_trainer.data.rows import Rows
from ps_trainer.metrics.features import FeatureCounter
from ps_trainer.store.models import Scorer, load_scorer, read_model_files
from ps_trainer.store.output import Output
from ps_trainer.store.rows import StoredKeys, read_keys
from ps_trainer.store.snapshot import Manifest, read_weights
from ps_trainer.table.index import ABSENT
from ps_trainer.table.layout import Layout
from ps_trainer.table.lookup import Lookup
from ps_trainer.table.rowmap import RowMap


class ServedModel:
    def __init__(self, output: Output, chain: list[Manifest]) -> None:
        self._output, self.stored_config = output, chain[-1].config
        self.config = Config.model_validate(self.stored_config)
        self._layout, self._lookup = Layout(self.config), Lookup(self.config)
        self.reader = Reader(self.config.data, batch_size=1, training=False, labels_optional=True)
        self._files = read_model_files(output, chain[0])
        self._lock = threading.Lock()  # keeps the tables and the scorer at one and the same dump
        self._scorer = self._read_scorer(chain[-1])
        self._tables = [RowMap(group.settings.dim) for group in self._layout.groups]
        for manifest in chain:
            for chunk in read_keys(output, manifest, self._layout):
                self._apply(chunk)

    def advance(self, deltas: list[Manifest]) -> None:
        """Applies all the deltas or none: whatever can fail is done before the first change."""
        chunks = [chunk for delta in deltas for chunk in read_keys(self._output, delta, self._layout)]
        scorer = self._read_scorer(deltas[-1])
        with self._lock:
            for group, table in enumerate(self._tables):
                added = sum(len(chunk.keys.ids) for chunk in chunks if chunk.group == group and chunk.columns)
                table.reserve(len(table) + added)
            for chunk in chunks:
                self._apply(chunk)
            self._scorer = scorer

    def score(self, rows: Rows) -> np.ndarray:
        """The rows' scores: float32 [rows, labels]."""
        indexed = self._lookup.index(rows)
        with self._lock:
            values = [
                table.gather(table.find(keys)) for table, keys in zip(self._tables, indexed.keys, strict=True)
            ]
            scorer = self._scorer
        return scorer(rows.dense, *self._lookup.pool(indexed, values))

    def count_features(self, rows: Rows) -> np.ndarray:
        """What the rows' features hold, and how many of their ids the dump lacks."""
        indexed = self._lookup.index(rows)
        with self._lock:
            absent = [
                table.find(keys) == ABSENT for table, keys in zip(self._tables, indexed.keys, strict=True)
            ]
        return FeatureCounter(self.config, self._lookup.feature_groups).count(rows, indexed.places, absent)

    def _read_scorer(self, manifest: Manifest) -> Scorer:
        return load_scorer(self._files, self.config, read_weights(self._output, manifest))

    def _apply(self, chunk: StoredKeys) -> None:
        table = self._tables[chunk.group]
        if chunk.columns:
            rows = table.insert(chunk.keys)
            table.records["values"][rows] = chunk.columns["weights"]
        else:
            table.discard(chunk.keys)
