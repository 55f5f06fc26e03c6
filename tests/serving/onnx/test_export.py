"""`export --onnx`: another process gets `Predictor`'s scores from ONNX Runtime alone."""

import csv
import json
import random
import shutil
import subprocess
import sys
from functools import cache
from pathlib import Path

import numpy as np
import onnx
import pytest

from ps_trainer import Predictor
from ps_trainer.models import gates
from ps_trainer.models.builtin import BUILT_IN
from ps_trainer.serving.onnx import constants
from ps_trainer.store.snapshot import WEIGHTS
from tests.models.in_process import CHAIN, write_model_file
from tests.serving.onnx import ranker

HISTORY = {"name": "history", "separator": "|", "sequence": 3, "table": "item"}
TAGS = {"name": "tags", "separator": "|"}
PLAIN = {"data.dense": ["price"], "data.sparse": ["user", "item", TAGS, HISTORY]}
EVERY_KIND = {
    "data.dense": [
        {"name": "price", "log": True, "missing": 2},
        {"name": "taste", "size": 3, "missing": -1},
        "score",
        "constant",
        "tiny",
    ],
    "data.sparse": [
        {"name": "user", "missing": "guest"},
        "item",
        {"name": "member", "dim": 3},
        TAGS | {"pooling": "mean", "missing": "none", "dim": 3},
        HISTORY,
        HISTORY | {"name": "padded", "padding": 0, "missing": "gap", "table": None},
        {"name": "recent", "column": "history", "pooling": "mean"},  # it has the gaps of that column
        {"name": "topics", "separator": ",", "weight_separator": ":", "pooling": "mean", "missing": "none"},
        {"name": "searches", "separator": ",", "weight_separator": ":", "sequence": 2},
        {"name": "shop", "weight_separator": "*"},
        "colours",
        {"name": "price", "buckets": [1, 2.5], "missing": "free"},
        {"name": "band", "column": "score", "buckets": [0.5]},
        {"name": "user_item", "cross": ["user", "item"]},
        {"name": "lists", "cross": ["topics", "tags", "price"], "pooling": "mean"},
        {"name": "in_order", "cross": ["history", "searches"], "sequence": 4},
        {"name": "five", "cross": ["member", "band", "country", "shop", "price"]},
    ],
    "data.missing_words": ["NULL"],
    "embedding.pairs": [["user", "item"], ["member", "item"], ["colours", "price"], ["user", "shop"]],
}

TRANSFORMER = """
    class Net(nn.Module):
        def __init__(self, schema):
            super().__init__()
            dim = schema.sparse_dims["item"]
            self.places = nn.Parameter(torch.randn(1 + schema.sequences["history"], dim) / 10)
            self.encoder = nn.TransformerEncoderLayer(dim, 2, 16, activation="gelu", batch_first=True)
            self.head = nn.Linear(dim + schema.dense_size + schema.stats_size, 1)

        def forward(self, batch):
            tokens = torch.cat([batch.sparse["item"].unsqueeze(1), batch.sparse["history"]], 1) + self.places
            is_padding = nn.functional.pad(~batch.mask["history"], (1, 0))
            item = self.encoder(tokens, src_key_padding_mask=is_padding)[:, 0]
            history, attend = tokens[:, 1:], nn.functional.scaled_dot_product_attention
            in_order = attend(history, history, history, is_causal=True, scale=2.0)
            item = item + attend(item[:, None], in_order, in_order, batch.mask["history"][:, None])[:, 0]
            return self.head(torch.cat([item, batch.dense.mul_(0.5), batch.stats], 1)).squeeze()
"""
LINEAR = """
    class Net(nn.Module):
        def __init__(self, schema):
            super().__init__()
            self.layer = nn.Linear(schema.dense_size, 1)

        def forward(self, batch):
            logits = self.layer(batch.dense)
            return {output}
"""


@pytest.fixture(autouse=True, scope="module")
def _faster_exports():
    """torch lists its translations anew for each export, and describes each step if pytest listens."""
    from torch.onnx._internal.exporter._registration import ONNXRegistry

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ONNXRegistry, "from_torchlib", staticmethod(cache(ONNXRegistry.from_torchlib)))
        patch.setattr("torch._logging._internal.trace_log.handlers", [])
        patch.setattr("torch._logging._internal.trace_log.addHandler", lambda handler: None)
        yield


def draw(count, seed, ids=6):
    """With more `ids` than in training, some are unknown."""
    rng = random.Random(seed)

    def often(value):
        return value if rng.random() < 0.8 else None

    def item():
        number = rng.randrange(ids)
        return [0, "é", -1, 2**63, "007"][number] if number < 5 else f"a{number}"

    def joined(separator, make, most=5):
        return separator.join(str(often(make()) or "") for _ in range(rng.randrange(most + 1)))

    def weighted(mark):
        return f"t{rng.randrange(ids)}" + rng.choice(["", f"{mark}0.5", f"{mark}-2"])

    return [
        {
            "click": (click := rng.randrange(2)),
            "buy": click * rng.randrange(2),
            "seconds": rng.random() + click,
            "price": often(rng.choice([-3.5, 0, 1e-9, 1, 2.5, 1e4]) + click),
            "taste": often([often(rng.random()) for _ in range(3)]),
            "score": often(rng.random()),
            "constant": 7.3,
            "tiny": rng.random() * 1e-14,
            "user": often(rng.choice([rng.randrange(ids) + click, "NULL", 1.5])),
            "item": often(item()),
            "member": often(rng.random() < 0.5),
            "country": often(rng.choice(["de", "fr"])),
            "shop": often(weighted("*")),
            "tags": often(joined("|", lambda: f"t{rng.randrange(ids)}")),
            "history": often(joined("|", item)),
            "padded": [often(item()) for _ in range(rng.randrange(5))] + [0] * rng.randrange(3),
            "topics": joined(",", lambda: weighted(":"), 3),
            "searches": joined(",", lambda: weighted(":"), 3),
            "colours": [often(f"c{rng.randrange(ids)}") for _ in range(rng.randrange(3))],
        }
        for _ in range(count)
    ]


def train(site, settings, passes=2):
    for index in range(passes):
        if not site.partition(index).exists():
            site.partition(index).mkdir(parents=True)
            lines = (json.dumps(row) + "\n" for row in draw(160, index))
            (site.partition(index) / "rows.jsonl").write_text("".join(lines))
            (site.partition(index) / "_SUCCESS").touch()
    site.settings |= {
        "data.keep": [],
        "passes.days": f"20240101..20240101{6 * passes:02}",
        "embedding.dim": 4,
    }
    site.settings |= {"train.rehearse": False, "train.replay": False, "train.optimizer.lr": 0.02} | settings
    site.train()


def export(site, *options):
    console = site.command("export", "output", "--onnx", "exported", *options)
    assert console.startswith("Wrote the dump of") and console.count("\n") == 1
    return site.folder / "exported"


def assert_scores_alike(folder, predictor, rows):
    """For all rows at once and for single ones, whose lists are of other lengths."""
    requests = [rows, *([row] for row in rows[:20])]
    command = [sys.executable, "-I", ranker.__file__, folder]
    ran = subprocess.run(command, input=json.dumps(requests), capture_output=True, text=True)
    assert (ran.returncode, ran.stderr) == (0, "")
    expected, (whole, *singles) = predictor.predict(rows), json.loads(ran.stdout)
    assert expected.std(axis=0).min() > 1e-3
    np.testing.assert_allclose(np.array(whole, expected.dtype), expected, 0, 1e-5, strict=True)
    np.testing.assert_allclose(np.concatenate(singles), expected[:20], 0, 1e-5)


def assert_exports(site, *options):
    folder = export(site, *options)
    assert_scores_alike(folder, Predictor(site.folder / "output"), draw(300, seed=9, ids=8))
    onnx.checker.check_model(folder / "model.onnx")
    return folder


SETTINGS = {
    "lr": {"data.sparse": []},
    "fm": {"data.dense": [], "embedding.stats": []},
    "wide_deep": EVERY_KIND,
    "deepfm": {"dump.dtype": "float16"},
    "dcn_v2": {"model.args": {"cross_layers": 1}},
    "shared_bottom": {"data.label": ["click", {"name": "seconds", "loss": "squared"}], "data.dense": []},
    "mmoe": {"data.label": [{"name": "seconds", "loss": "squared"}], "model.args": {"experts": 2}},
    "ple": {"data.label": ["click", "buy"], "model.args": {"levels": [4], "shared": 1}},
    "esmm": {"data.label": CHAIN},
    "two_tower": {"model.args": {"towers": {"user": ["user", "history"], "item": ["item", "tags", "price"]}}},
}


@pytest.mark.parametrize("name", BUILT_IN)
def test_a_built_in_model_gives_the_predictors_scores(site, name):
    train(site, PLAIN | {"model.name": name} | SETTINGS.get(name, {}))
    folder = assert_exports(site, *(["--list", "colours"] if name == "wide_deep" else []))
    kinds = {each.data_type for each in onnx.load(folder / "model.onnx").graph.initializer}
    assert (onnx.TensorProto.FLOAT16 in kinds) == (name == "deepfm")


def test_a_users_transformer_is_exported_from_its_program_and_leaves_no_source(site):
    site.traces = True
    train(site, PLAIN | {"model.name": write_model_file(site.folder, TRANSFORMER)})
    (site.folder / "model.py").unlink()
    assert b".py" not in (assert_exports(site) / "model.onnx").read_bytes()


def test_an_added_feature_has_its_gate_and_large_tables_lie_beside_the_model(site, monkeypatch):
    settings = {"model.name": "fm", "data.dense": [], "data.sparse": ["user", "item"]}
    train(site, settings)
    train(site, settings | {"data.sparse": ["user", "item", HISTORY]}, passes=3)
    assert site.state()[WEIGHTS + gates.IS_GATED].tolist() == [False, False, True]
    monkeypatch.setattr(constants, "_MOST_INLINE_BYTES", 0)
    (site.folder / "exported").mkdir()
    stale, own = (site.folder / "exported" / f"tables-{name}.bin" for name in ("0" * 32, "of-the-user"))
    stale.touch(), own.touch()

    folder = assert_exports(site)
    (tables,) = set(folder.glob("tables-*")) - {own}
    assert tables != stale and tables.stat().st_size and own.exists()
    rules = json.loads((folder / "inputs.json").read_text())
    assert json.loads(onnx.load(folder / "model.onnx").metadata_props[0].value) == rules
    assert [(each["name"], each["dtype"], each["shape"]) for each in rules["inputs"]] == [
        ("user", "int64", ["rows"]),
        ("item", "int64", ["rows"]),
        ("history", "int64", ["rows", "history.length"]),
    ]
    for rows in [], [{"user": 1, "item": "é", "history": []}]:  # an axis of length 0
        found, expected = ranker.rank(folder, [rows])[0], Predictor(site.folder / "output").predict(rows)
        np.testing.assert_allclose(found, expected, 0, 1e-5, strict=True)


@pytest.mark.parametrize("fixture", ["format-1/own-model", "format-2/own-regression"])
def test_an_earlier_dump_of_an_older_format_is_exported(site, fixture):
    shutil.copytree(Path(__file__).parents[2] / "compatibility" / fixture, site.folder, dirs_exist_ok=True)
    rows = list(csv.DictReader((site.partition(3) / "part-0.csv").read_text().splitlines()))
    folder = export(site, "--at", "20240101/2")
    assert_scores_alike(folder, Predictor(site.folder / "output", at="20240101/2"), rows)
    assert json.loads((folder / "inputs.json").read_text())["dump"] == "20240101/2"


@pytest.mark.parametrize(
    ("output", "cause"),
    [
        ("logits if logits.sum() > 0 else -logits", "data-dependent"),
        ("logits + torch.special.i0e(logits)", "No ONNX function found"),
        ("logits * (2 if batch.dense.shape[0] == 1 else 1)", "other scores than torch, for a batch of 1"),
    ],
)
def test_a_model_that_onnx_cannot_hold_is_refused_with_the_cause(site, output, cause):
    name = write_model_file(site.folder, LINEAR.format(output=output))
    train(site, {"model.name": name, "data.dense": ["score"], "data.sparse": []}, passes=1)
    console = site.command("export", "output", "--onnx", "exported", expect=2)
    assert "ONNX cannot hold" in console and cause in console and console.count("\n") == 1
    assert not (site.folder / "exported").exists()


def test_wrong_options_are_refused(site):
    train(site, PLAIN, passes=1)
    for options, message in [
        ([], "give either"),
        (["--feature", "item"], "give either"),
        (["--feature", "item", "--out", "a.csv", "--at", "20240101/1"], "give either"),
        (["--onnx", "exported", "--out", "a.csv"], "give either"),
        (["--onnx", "exported", "--list", "usr"], 'did you mean "user"?'),
        (["--onnx", "exported", "--at", "20240101/4"], "20240101/1"),
    ]:
        assert message in site.command("export", "output", *options, expect=2)
