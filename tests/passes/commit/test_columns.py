"""Dense weights follow their features when others come or go."""

from pathlib import Path

import numpy as np
import pytest
import torch

from passes.commit.changes import fit
from passes.commit.dense_net import DenseNet
from passes.commit.differences import notes, reset_tables
from ps_trainer.models.build import build_model
from ps_trainer.models.builtin import BUILT_IN
from ps_trainer.models.contract import Batch, Schema
from ps_trainer.store.models import ModelFiles, model_fingerprint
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
    named, rest = net.to_arrays(whole._replace(average=weights, state=np.stack([weights, weights])))
    return named | {key: each for key, each in rest.items() if not key.startswith("trained/")}


def logits(config, arrays, known):
    """Of fixed rows. A sparse feature that is not `known` has no keys yet."""

    def columns(names, widths, kind):
        seeds = ([kind, *name.encode()] for name in names)
        drawn = [np.random.default_rng(seed).random((5, n)) for seed, n in zip(seeds, widths, strict=True)]
        shown = [
            each * (kind == 0 or set(name.split(" ")) <= set(known))
            for name, each in zip(names, drawn, strict=True)
        ]
        return torch.tensor(np.hstack(shown), dtype=torch.float32)

    schema, model = Schema.of(config.spec), build_model(config.spec).eval()
    model.load_state_dict({name: torch.tensor(arrays[f"model/{name}"]) for name in model.state_dict()})
    dense, sparse = [each.name for each in config.data.dense], list(schema.sparse_dims)
    inputs = columns(dense, [1] * len(dense), 0), columns(sparse, schema.widths, 1)
    keys = [" ".join(sorted(names)) for names in config.spec.stats_keys]
    stats = columns(keys, [9] * len(keys), 2)
    return model(Batch(schema, *inputs, torch.full((5, 1), 4), stats, "")).detach()


def fitted(old, new, arrays):
    source = (
        {}
        if old.model.name in BUILT_IN
        else {(path := Path(old.model.name.rpartition(":")[0])).name: path.read_bytes()}
    )
    files = ModelFiles(model_fingerprint(old.spec), None, source, {})
    return fit(old.spec, new.spec, arrays, DenseNet(new).initial, old_files=files, warm=False)


def changed(old, new, arrays):
    kept, _, setback = fitted(old, new, arrays)
    assert not setback
    return kept


@pytest.mark.parametrize("name", [*OF_ONE_LABEL, "own"])
def test_adding_features_changes_no_score_and_removing_them_gives_the_old_scores_back(name, tmp_path):
    name = write_model_file(tmp_path, OWN_MODEL) if name == "own" else name
    old, new, known = configure(name, **OLD), configure(name, **WIDER), ["user", "item", "history"]
    before = trained(old)
    after = changed(old, new, before)
    np.testing.assert_allclose(logits(new, after, known), logits(old, before, known), rtol=1e-4, atol=1e-5)
    back = changed(new, old, after)
    assert back.keys() == before.keys()
    np.testing.assert_array_equal(logits(old, back, known), logits(old, before, known))


@pytest.mark.parametrize("name", ["wide_deep", "lr"])
def test_a_feature_in_the_place_of_another_does_not_get_its_weights(name):
    old, known = configure(name, **OLD), ["item", "history"]
    new = configure(name, dense=OLD["dense"], sparse=["shop", "item", HISTORY])
    before = trained(old)
    after = changed(old, new, before)
    np.testing.assert_allclose(logits(new, after, known), logits(old, before, known), rtol=1e-4, atol=1e-5)
    assert not after["model/stats.linear.weight"][:, :18].any()


def test_a_model_file_may_be_edited_to_read_the_new_feature(tmp_path):
    old, known = configure(write_model_file(tmp_path, OWN_MODEL), **OLD), ["user", "item", "history"]
    needy = OWN_MODEL.replace("return ", 'return batch.sparse["shop"][:, :1] + ')
    new, before = configure(write_model_file(tmp_path, needy, "needy.py"), **WIDER), trained(old)
    after = changed(old, new, before)
    np.testing.assert_allclose(logits(new, after, known), logits(old, before, known), rtol=1e-4, atol=1e-5)


def test_a_bare_parameter_follows_the_stats_that_it_multiplies(tmp_path):
    bare = OWN_MODEL.replace(
        "        size =", "        self.own = nn.Parameter(torch.ones(schema.stats_size, 1))\n        size ="
    )
    model = write_model_file(tmp_path, bare.replace("return ", "return batch.stats @ self.own + "))
    old, new, known = configure(model, **OLD), configure(model, **WIDER), ["user", "item", "history"]
    after = changed(old, new, before := trained(old))
    np.testing.assert_allclose(logits(new, after, known), logits(old, before, known), rtol=1e-4, atol=1e-5)


def test_features_may_change_places():
    old, known = configure("deepfm", **OLD), ["user", "item", "history"]
    new, before = configure("deepfm", **{key: each[::-1] for key, each in OLD.items()}), trained(old)
    after = changed(old, new, before)
    np.testing.assert_allclose(logits(new, after, known), logits(old, before, known), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("name", [*OF_ONE_LABEL, "own"])
def test_a_feature_that_shares_a_trained_table_gets_a_gate_only_where_it_would_move_the_scores(
    name, tmp_path
):
    model = write_model_file(tmp_path, OWN_MODEL) if name == "own" else name
    old, seen = configure(model, **OLD), {"name": "seen", "table": "item", "separator": "|"}
    new = configure(model, dense=OLD["dense"], sparse=[*OLD["sparse"], seen])
    gated = changed(old, new, trained(old))["model/feature_gates.is_gated"]
    assert gated.tolist() == [False, False, False, name not in ("own", "shared_bottom", "mmoe", "ple")]


def test_a_model_whose_scores_no_gate_can_keep_is_set_back(tmp_path):
    model = write_model_file(tmp_path, OWN_MODEL.replace("BatchNorm1d", "LayerNorm"))
    old = configure(model, **OLD)
    assert "does not score as the old one did" in fitted(old, configure(model, **WIDER), trained(old)).setback


@pytest.mark.parametrize(
    ("kind", "feature", "said", "loses_keys"),
    [
        ("sparse", {"name": "user", "column": "uid"}, "column was user and is now uid", True),
        ("sparse", {"name": "user", "type": "number"}, "type was not set and is now number", True),
        ("sparse", {"name": "user", "buckets": [1]}, "buckets was not set and is now [1.0]", True),
        ("sparse", {"name": "user", "cross": ["a", "b"]}, "what it crosses has changed", True),
        ("sparse", {"name": "user", "pooling": "mean"}, "pooling was sum and is now mean", False),
        ("dense", {"name": "price", "log": True}, "log was False and is now True", False),
        ("dense", {"name": "price", "column": "cost"}, "column was price and is now cost", False),
    ],
)
def test_a_redefined_feature_starts_afresh_and_says_so(kind, feature, said, loses_keys):
    old, new = configure(**OLD), configure(**OLD | {kind: [feature, *OLD[kind][1:]]})
    before = trained(old)
    after, said_of_it, setback = fitted(old, new, before)
    assert f'feature "{feature["name"]}" is redefined and starts afresh: {said}' in said_of_it
    assert setback and reset_tables(old.spec, new.spec) == ["user"] * loses_keys
    was, now = (each["model/deep.first.weight"] for each in (before, after))
    own = np.arange(1) if kind == "dense" else 2 + np.arange(old.tables["user"].dim)
    assert not now[:, own].any()
    assert np.array_equal(np.delete(now, own, 1), np.delete(was, own, 1))


def test_a_cross_is_redefined_with_its_parts_and_a_default_that_is_written_out_changes_nothing():
    def spec(**band):
        sparse = [{"name": "band", **band}, "item", {"name": "both", "cross": ["band", "item"]}]
        return configure(sparse=sparse).spec

    assert reset_tables(spec(buckets=[1]), spec(buckets=[2])) == ["band", "both"]
    assert not list(notes(spec(), spec(column="band", table="band")))
