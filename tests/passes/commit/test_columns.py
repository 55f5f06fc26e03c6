"""Dense weights follow their features when others come or go."""

import numpy as np
import pytest
import torch

from passes.commit.changes import fit
from passes.commit.dense_net import DenseNet
from ps_trainer.models.build import build_model
from ps_trainer.models.contract import Batch, Schema
from tests.models.in_process import HISTORY, OF_ONE_LABEL, configure, write_model_file

OWN_MODEL = """
class Net(nn.Module):
    def __init__(self, schema):
        super().__init__()
        size = schema.pooled_width + schema.stats_size + schema.dense_size
        self.layers = nn.Sequential(nn.BatchNorm1d(size), nn.Linear(size, 8), nn.ReLU(), nn.Linear(8, 1))

    def forward(self, batch):
        return self.layers(torch.cat([batch.pooled, batch.stats, batch.dense], 1))
"""
OLD = {"dense": ["price", "age"], "sparse": ["user", "item", HISTORY]}
WIDER = {"dense": ["price", "size", "age"], "sparse": ["shop", "user", "item", "city", HISTORY]}


def trained(config):
    """A checkpoint's arrays, with random weights, and each weight as its own optimizer state."""
    net, rng = DenseNet(config), np.random.default_rng(0)
    whole = net.to_flat({})
    weights = rng.normal(0, 0.2, len(whole.weights)).astype(np.float32)
    named, state = net.to_arrays([whole._replace(weights=weights, state=np.stack([weights, weights]))])
    return named | state


def logits(config, arrays, known):
    """Of fixed rows. A sparse feature that is not `known` has no keys yet."""

    def columns(names, widths, kind):
        seeds = ([kind, *name.encode()] for name in names)
        drawn = [np.random.default_rng(seed).random((5, n)) for seed, n in zip(seeds, widths, strict=True)]
        shown = [each * (kind == 0 or name in known) for name, each in zip(names, drawn, strict=True)]
        return torch.tensor(np.hstack(shown), dtype=torch.float32)

    schema, model = Schema.of(config.spec), build_model(config.spec).eval()
    model.load_state_dict({name: torch.tensor(arrays[f"model/{name}"]) for name in model.state_dict()})
    dense, sparse = [each.name for each in config.data.dense], list(schema.sparse_dims)
    inputs = columns(dense, [1] * len(dense), 0), columns(sparse, schema.widths, 1)
    return model(
        Batch(schema, *inputs, torch.full((5, 1), 4), columns(sparse, [7] * len(sparse), 2), "")
    ).detach()


def changed(old, new, arrays):
    kept, _, whole = fit(old.spec, new.spec, arrays, DenseNet(new).initial, warm=False)
    assert whole
    return kept


@pytest.mark.parametrize("name", [*OF_ONE_LABEL, "own"])
def test_adding_features_changes_no_score_and_removing_them_gives_the_old_weights_back(name, tmp_path):
    name = write_model_file(tmp_path, OWN_MODEL) if name == "own" else name
    old, new, known = configure(name, **OLD), configure(name, **WIDER), ["user", "item", "history"]
    before = trained(old)
    after = changed(old, new, before)
    np.testing.assert_allclose(logits(new, after, known), logits(old, before, known), rtol=1e-4, atol=1e-5)
    back = changed(new, old, after)
    assert back.keys() == before.keys()
    assert all(np.array_equal(back[key], before[key]) for key in before)


@pytest.mark.parametrize("name", ["wide_deep", "lr"])
def test_a_feature_in_the_place_of_another_does_not_get_its_weights(name):
    old, known = configure(name, **OLD), ["item", "history"]
    new = configure(name, dense=OLD["dense"], sparse=["shop", "item", HISTORY])
    before = trained(old)
    after = changed(old, new, before)
    np.testing.assert_allclose(logits(new, after, known), logits(old, before, known), rtol=1e-4, atol=1e-5)
    assert not after["model/stats.linear.weight"][:, :7].any()


def test_a_model_that_needs_the_new_feature_starts_that_layer_fresh_and_says_why(tmp_path):
    old = configure(write_model_file(tmp_path, OWN_MODEL), **OLD)
    needy = OWN_MODEL.replace("return ", 'return batch.sparse["shop"][:, :1] + ')
    new = configure(write_model_file(tmp_path, needy, "needy.py"), **WIDER)
    _, notes, whole = fit(old.spec, new.spec, trained(old), DenseNet(new).initial, warm=False)
    assert not whole
    assert "cannot run on the old features (KeyError('shop'))" in "\n".join(notes)
