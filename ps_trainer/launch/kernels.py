"""Compiles or loads a job's kernels once, in the supervisor, so that every role forked from it has them."""

import numpy as np

from ps_trainer.config import Config
from ps_trainer.data import reader
from ps_trainer.data.rows import Breakdown, Rows
from ps_trainer.metrics.features import FeatureCounter
from ps_trainer.metrics.scorecard import Scorecard
from ps_trainer.metrics.tally import Tally
from ps_trainer.models.optimizer import FlatOptimizer
from ps_trainer.table import shard
from ps_trainer.table.distinct import add_by_place
from ps_trainer.table.intrinsics import as_constant
from ps_trainer.table.layout import Layout
from ps_trainer.table.lookup import Lookup
from ps_trainer.table.stats import Baseline, InputReader, count_width


def warm_up(config: Config) -> None:
    """Runs no torch operator: a process that has started torch's threads must not fork."""
    reader.warm_up(config.dataset)
    shard.warm_up(config)

    features, one = len(config.data.sparse), np.ones((1, 1), np.float32)
    dense = np.ones((1, sum(feature.size for feature in config.data.dense)), np.float32)
    rows = Rows(one, dense, np.zeros(features, np.uint64), np.arange(features + 1), dense_empty=dense == 0)
    lookup = Lookup(config.spec, Layout(config.tables))
    indexed = lookup.index(rows, config.cluster.servers)
    sums = lookup.new_sums(indexed)
    embeddings, _ = lookup.pool(indexed, [group.values for group in sums])
    lookup.fold(indexed, embeddings, 0, sums)
    lookup.fold_stats(indexed, one, 0, sums)
    half_lives = config.spec.half_lives
    inputs = InputReader(config.spec, Baseline.empty(half_lives))
    counts = [np.zeros((len(keys.ids), count_width(half_lives)), np.float32) for keys in indexed.keys]
    lookup.pool_stats(indexed, inputs.read(counts))
    for array in (array for group in sums for array in group if array is not None and array.size):
        add_by_place(array, array, indexed.places[:0], as_constant(array[0].size))

    FlatOptimizer(config.train.optimizer, np.array([0, 1]), 0, 1).step(one[0], one[0], np.ones(1, bool), 0)

    absent = [np.zeros(len(keys.ids), bool) for keys in indexed.keys]
    FeatureCounter(config.dataset, lookup.feature_groups).count(rows, indexed.places, absent)
    scorecard, labels = Scorecard(config.dataset), np.ones((1, len(config.dataset.label_names)), np.float32)
    ids = np.zeros((1, len(config.data.slices)), np.uint64)
    scorecard.add(
        labels, labels, None, Breakdown(np.zeros(1, np.uint64), ids, {}) if config.data.group else None
    )
    scorecard.add_counts(Tally(config.dataset.label_names).take())
    scorecard.summary()
