"""Each built-in model takes any schema, and learns a planted signal of its own kind."""

import numpy as np
import pytest
import torch
from sklearn.metrics import log_loss, roc_auc_score

from ps_trainer.errors import UserError
from ps_trainer.models.build import build_model
from ps_trainer.models.contract import Batch, Schema
from ps_trainer.models.layers import Standardize
from tests.models.in_process import (
    HISTORY,
    OF_ONE_LABEL,
    Trainer,
    configure,
    learn,
    network_of,
    random_inputs,
)

POOLING = [name for name in OF_ONE_LABEL if name != "din"]
SCHEMAS = {
    "no dense": {"dense": []},
    "no sparse": {"sparse": []},
    "different dims": {"sparse": [{"name": "user", "dim": 1}, {"name": "item", "dim": 5}]},
    "a sequence": {"sparse": [{"name": "user", "dim": 3}, "item", HISTORY]},
}


def late_auc(labels, scores):
    return roc_auc_score(labels[-len(labels) // 4 :], scores[-len(labels) // 4 :])


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("schema", SCHEMAS)
@pytest.mark.parametrize("name", OF_ONE_LABEL)
def test_takes_any_features_and_any_number_of_rows(name, schema):
    data = SCHEMAS[schema]
    config = configure(name, **({**data, **SCHEMAS["a sequence"]} if name == "din" else data))
    network = network_of(config)
    for count in (5, 1, 0):
        rows, embeddings, lengths, stats = inputs = random_inputs(config, count)
        scores = network.score(rows.dense, embeddings, lengths, stats)
        gradients = learn(network, inputs)
        assert scores.shape == (count, 1)
        np.testing.assert_allclose(gradients.scores, scores, atol=1e-6)
        assert gradients.embeddings.shape == embeddings.shape
        assert gradients.embeddings.flags.c_contiguous
        assert gradients.dense.any() == (count > 0)


@pytest.mark.parametrize("name", POOLING)
def test_learns_a_weight_for_each_id(name):
    random = np.random.default_rng(0)
    ids = random.integers(0, 50, (8000, 2)) + np.array([0, 50])
    truth = 1 / (1 + np.exp(-random.normal(size=100)[ids].sum(1)))
    labels = random.random(len(ids)) < truth
    scores = Trainer(configure(name), 100, 80).train(labels, random.normal(size=ids.shape), ids)
    assert late_auc(labels, scores) > late_auc(labels, truth) - 0.025


@pytest.mark.parametrize("name", POOLING)
def test_all_but_lr_learn_a_pure_cross(name):
    random = np.random.default_rng(0)
    ids = random.integers(0, 8, (16000 if name == "dlrm" else 8000, 2)) + np.array([0, 8])
    labels = ids.sum(1) % 2
    auc = late_auc(labels, Trainer(configure(name), 16, 64).train(labels, np.zeros(ids.shape), ids))
    assert auc < 0.55 if name == "lr" else auc > 0.99


def test_din_learns_whether_the_target_is_in_the_history():
    random = np.random.default_rng(0)
    ids = random.integers(0, 20, (42000, 5))
    planted = np.flatnonzero(random.random(len(ids)) < 0.4)
    ids[planted, random.integers(1, 5, len(planted))] = ids[planted, 0]
    labels = (ids[:, :1] == ids[:, 1:]).any(1)
    aucs = {}
    for name in ("din", "wide_deep"):
        trainer = Trainer(configure(name, dense=[], sparse=["item", HISTORY]), 20, 160)
        aucs[name] = late_auc(labels, trainer.train(labels, np.empty((len(ids), 0)), ids))
    assert aucs["din"] > max(0.98, aucs["wide_deep"] + 0.1), aucs


def test_din_says_what_it_needs():
    with pytest.raises(UserError, match="a sequence that shares the table of its target"):
        build_model(configure("din").spec)


def test_shared_bottom_learns_each_label():
    random = np.random.default_rng(0)
    ids = random.integers(0, 20, (4000, 2)) + np.array([0, 20])
    labels = ids % 2
    trainer = Trainer(configure("shared_bottom", label=["click", "purchase"]), 40, 64)
    scores = trainer.train(labels, np.zeros(ids.shape), ids)
    assert min(late_auc(labels[:, column], scores[:, column]) for column in (0, 1)) > 0.99


def test_a_model_of_one_label_points_to_the_one_for_several():
    with pytest.raises(UserError, match="use shared_bottom"):
        build_model(configure(label=["click", "purchase"]).spec)


RAW = {
    "tiny": lambda z: z * 1e-6,
    "huge": lambda z: (z + 6) * 1e9,
    "heavy tailed": lambda z: np.exp(4 * z),
    "timestamps": lambda z: 1.7e9 + z * 1e5,
}


@pytest.mark.parametrize(
    ("scale", "batch_size", "count"), [*((scale, 37, 8000) for scale in RAW), ("timestamps", 512, 60000)]
)
def test_wide_deep_learns_from_raw_values_of_any_scale(scale, batch_size, count):
    random = np.random.default_rng(0)
    hidden = random.normal(size=count)
    truth = 1 / (1 + np.exp(1 - 1.5 * hidden))
    labels = random.random(count) < truth
    dense = np.stack([RAW[scale](hidden), np.full(count, 3e7)], axis=1)
    scores = Trainer(configure(), 2, batch_size).train(labels, dense, np.tile([0, 1], (count, 1)))
    late = slice(-count // 4, None)
    assert log_loss(labels[late], scores[late]) < log_loss(labels[late], truth[late]) + 0.025


def test_the_weighted_mean_of_two_workers_moments_is_that_of_their_joined_batches():
    values = torch.randn(90, 3, generator=torch.Generator().manual_seed(0)) * torch.tensor([1e-6, 1, 1e9])
    left, right, joined = layers = [Standardize(3) for _ in range(3)]
    for layer in layers:
        layer(values[:50])
    apart = torch.cat([left(values[50:60]), right(values[60:])])
    assert torch.equal(apart, joined(values[50:]))
    np.testing.assert_allclose(left.moments / 4 + right.moments * 3 / 4, joined.moments, rtol=1e-12, atol=0)


def test_a_constant_column_is_standardized_to_zeros():
    layer, values = Standardize(3), torch.tensor([[0, 0.1, -7e8]]).repeat(37, 1)
    for _ in range(20):
        scaled = layer(values)
    assert scaled.abs().max() < 1e-6


def test_a_batch_shows_its_features_by_name():
    schema = Schema(0, {"user": 1, "history": 2}, {"history": 3}, ("click",), {}, 0, {}, ())
    embeddings = torch.tensor([[9.0, 1, 2, 3, 4, 0, 0], [8, 0, 0, 0, 0, 0, 0]])
    batch = Batch(schema, torch.empty(2, 0), embeddings, torch.tensor([[2], [0]]), torch.empty(2, 0), "")
    assert batch.sparse["user"].tolist() == [[9], [8]]
    assert batch.sparse["history"][0].tolist() == [[1, 2], [3, 4], [0, 0]]
    assert batch.mask["history"].tolist() == [[True, True, False], [False] * 3]
    assert batch.pooled.tolist() == [[9, 2, 3], [8, 0, 0]]
    assert batch.fields[0].tolist() == [[9, 0], [2, 3]]
