"""Pooling and folding against torch's autograd on a plain statement of the same thing."""

import numpy as np
import pytest
import torch

from ps_trainer.config import Config
from ps_trainer.data.rows import Rows
from ps_trainer.table.distinct import distinct
from ps_trainer.table.keys import held_by
from ps_trainer.table.layout import Layout
from ps_trainer.table.lookup import Lookup

CONFIG = Config(
    output="unused",
    embedding={"pairs": []},
    passes={"days": "20240101+1"},
    data={
        "path": "%Y%m%d/%H",
        "label": "click",
        "sparse": [
            "item",
            {"name": "small", "dim": 4, "pooling": "mean"},
            {"name": "history", "table": "item", "sequence": 3},
            "user",
        ],
    },
)
IDS = np.array([0, 1, 7, 2**53 + 1, 2**63, 2**64 - 1, *range(100, 130)], np.uint64)


@pytest.mark.parametrize("seed", range(20))
def test_distinct_keys_come_in_order_of_first_sight(seed):
    rng = np.random.default_rng(seed)
    ids = rng.choice(IDS, rng.integers(0, 300))
    tables = rng.integers(0, 3, len(ids)).astype(np.uint16)
    found_ids, found_tables, places = distinct(ids, tables)
    keys, found = list(zip(ids, tables, strict=True)), list(zip(found_ids, found_tables, strict=True))
    assert found == list(dict.fromkeys(keys))
    assert [found[place] for place in places] == keys


@pytest.mark.parametrize("seed", range(12))
def test_pool_and_fold_agree_with_autograd(seed):
    rng, servers, count, start = np.random.default_rng(seed), 1 + seed % 3, 12, seed % 4
    offsets = np.cumsum([0, *rng.integers(0, 6, count * 4)])
    weights = rng.random(offsets[-1], np.float32) if seed % 2 else None
    labels = rng.integers(0, 2, (count, 1)).astype(np.float32)
    rows = Rows(labels, np.empty((count, 0), np.float32), rng.choice(IDS, offsets[-1]), offsets, weights)
    lookup = Lookup(CONFIG.spec, Layout(CONFIG.tables))
    indexed = lookup.index(rows, servers)
    values = [
        rng.random((len(keys.ids), dim), np.float32) for keys, dim in zip(indexed.keys, (9, 4), strict=True)
    ]
    leaves = [torch.tensor(each, requires_grad=True) for each in values]
    shows, clicks = [np.zeros(len(each)) for each in values], [np.zeros(len(each)) for each in values]

    def embed(row, feature, group, table):
        ids, tables = indexed.keys[group]
        for at in range(*offsets[row * 4 + feature :][:2]):
            (place,) = np.flatnonzero((ids == rows.ids[at]) & (tables == table))
            shows[group][place] += 1
            clicks[group][place] += labels[row, 0]
            yield leaves[group][place] * (1 if weights is None else float(weights[at]))

    lines, lengths, zeros = [], [], torch.zeros(9)
    for row in range(start, count):
        small, history = list(embed(row, 1, 1, 1)), list(embed(row, 2, 0, 0))[-3:]
        item, user = sum(embed(row, 0, 0, 0), zeros), sum(embed(row, 3, 0, 2), zeros)
        padding = [zeros] * (3 - len(history))
        lines.append(torch.cat([item, sum(small, zeros[:4]) / max(1, len(small)), *history, *padding, user]))
        lengths.append([len(history)])
    expected = torch.stack(lines)
    gradient = rng.random(expected.shape, np.float32)
    expected.backward(torch.from_numpy(gradient))

    pooled, pooled_lengths = lookup.pool(indexed, values, start)
    np.testing.assert_allclose(pooled, expected.detach(), rtol=1e-5)
    assert pooled_lengths.tolist() == lengths
    sums = lookup.new_sums(indexed)
    lookup.fold(indexed, gradient, start, sums)
    for group, (keys, cuts) in enumerate(zip(indexed.keys, indexed.cuts, strict=True)):
        np.testing.assert_allclose(sums[group].values, leaves[group].grad, rtol=1e-5)
        assert np.array_equal(sums[group].shows, shows[group])
        assert np.array_equal(sums[group].clicks, clicks[group])
        assert (cuts[0], cuts[-1]) == (0, len(keys.ids))
        assert all(held_by(keys.ids[cuts[n] : cuts[n + 1]], n, servers).all() for n in range(servers))
