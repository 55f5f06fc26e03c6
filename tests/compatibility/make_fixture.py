"""Writes the outputs that every later version must resume and serve. Run it once for each new format.

    python -m tests.compatibility.make_fixture /srv/ctr tests/compatibility/format-N

The first folder is where the jobs run. Its path ends up in their records. A fixture that exists is kept.
"""

import json
import shutil
import sys
from pathlib import Path

from ps_trainer import Predictor
from tests.jobs import faults
from tests.jobs.harness import Site

MODEL = """import torch


class Model(torch.nn.Module):
    def __init__(self, schema):
        super().__init__()
        self.norm = torch.nn.BatchNorm1d(schema.dense_size + schema.width)
        self.out = torch.nn.Linear(schema.dense_size + schema.width, 1)

    def forward(self, batch):
        return self.out(self.norm(torch.cat([batch.dense, batch.embeddings], 1)))
"""

# Its branch on a value cannot be exported, so serving runs the stored source, imports and all.
BRANCHING_MODEL = """import torch
from sizes import HIDDEN

from ps_trainer.models.layers import FirstOrder, Standardize, Tower


class Model(torch.nn.Module):
    def __init__(self, schema):
        super().__init__()
        self.standardize = Standardize(schema.dense_size)
        self.wide = FirstOrder(schema)
        self.deep = Tower(schema.dense_size, schema.pooled_width, [HIDDEN])
        self.out = torch.nn.Linear(HIDDEN, 1)

    def forward(self, batch):
        logits = self.wide(batch) + self.out(self.deep(self.standardize(batch.dense), batch.pooled))
        return logits if logits.abs().max() < 50 else logits.clamp(-50, 50)
"""

COMMON = {"train.strategy": "sync", "embedding.dim": 2, "retention": {"checkpoints": 1, "dumps": 1}}


def text_items(columns):
    columns["item"] = [f"item-{item}" for item in columns["item"]]


def write_day(site):
    site.write_days(1, 70, edits=dict.fromkeys(range(4), text_items), users=60)


def built_in(site):
    """Is killed in its second pass, and leaves increments, deleted keys and a provisional checkpoint."""
    site.settings |= {"model.args": {"hidden": [4]}, "cluster.servers": 2, "passes.checkpoint_steps": 1}
    site.settings |= {"embedding.max_keys": 40, "embedding.admit_after": 2, "embedding.admission_mb": 1}
    write_day(site)
    site.train(site.fault(faults.APPLY, 6), expect=-9)


def own_model(site):
    """Is killed in its third pass, and leaves a traced model file and float16 dumps."""
    site.settings |= {"model.name": "model.py:Model", "embedding.optimizer": "adam", "dump.dtype": "float16"}
    (site.folder / "model.py").write_text(MODEL)
    write_day(site)
    site.train(site.fault(faults.APPLY, 9), expect=-9)


def rolled_back(site):
    """Trains a day, and is then rolled back by hand to its second pass, leaving out the third."""
    site.settings |= {"model.name": "model.py:Model", "retention": {"checkpoints": 3, "dumps": 1}}
    (site.folder / "model.py").write_text(BRANCHING_MODEL)
    (site.folder / "sizes.py").write_text("HIDDEN = 4\n")
    write_day(site)
    site.train()
    site.command("rollback", "output", "--to", "20240101/2", "--skip", "20240101/3")


def prepare_two_labels(site):
    """A day with held-out rows, a second pass that the guard rolls back, and a bad row in the third."""

    def edit(columns, index):
        text_items(columns)
        columns["buy"] = [click * (row % 2) for row, click in enumerate(columns["click"])]
        if index == 1:
            columns["click"] = [int(row == 0) for row in range(len(columns["click"]))]
        if index == 2:
            columns["price"][3] = "dear"

    for index in range(4):
        site.write_pass(index, 70, users=60, edit=lambda columns, index=index: edit(columns, index))
    site.settings |= {
        "data.label": ["click", "buy"],
        "data.sparse": ["user", "item", {"name": "tags", "separator": "|", "sequence": 2}],
        "model": {"name": "shared_bottom", "args": {"hidden": [4], "head": [4]}},
        "passes.checkpoint_steps": 1,
        "guard": {
            "rate_band": [0.1, 5],
            "min_rows": 50,
            "warmup_passes": 1,
            "lr_factor": 0.5,
            "action": "rollback",
        },
        "holdout": {"path": "data/20240101/18", "keep_best": True},
    }


def two_labels(site):
    """Is killed after a provisional checkpoint of its third pass, which follows the guard's rollback."""
    prepare_two_labels(site)
    site.train(site.fault(faults.RECORD, 6, after=True), expect=-9)


def sixteen_bits(site):
    """Is killed within its last pass, and leaves 16-bit tables with stats, and a chain of deltas."""
    site.settings |= {
        "model.args": {"hidden": [4]},
        "embedding.dtype": "float16",
        "passes.checkpoint_steps": 1,
    }
    site.settings |= {"embedding.stats": [1, 8], "data.group": "user", "data.slices": ["item"]}
    site.settings["data.sparse"] = [
        "user",
        {"name": "item", "dim": 3, "optimizer": "adagrad_elementwise"},
        {"name": "tags", "separator": "|", "pooling": "mean", "missing": "none"},
        {"name": "band", "column": "price", "buckets": [0.3, 0.6]},
        {"name": "band_item", "cross": ["band", "item"]},
    ]
    write_day(site)
    site.train(site.fault(faults.APPLY, 12), expect=-9)


def phases(site):
    """Is killed in the second phase of its third pass."""
    site.settings |= {"model.args": {"hidden": [4]}, "passes.checkpoint_steps": 1}
    site.settings["train.phases"] = [{"name": "join", "freeze": ["user"]}, {"name": "update", "dense_lr": 0}]
    write_day(site)
    site.train(site.fault(faults.APPLY, 18), expect=-9)


def write_day_with_more_labels(site):
    def edit(columns):
        text_items(columns)
        columns["buy"] = [click * (row % 2) for row, click in enumerate(columns["click"])]
        columns["watched"] = [round(100 + 50 * price) if price > 0.2 else "" for price in columns["price"]]

    site.write_days(1, 70, edits=dict.fromkeys(range(4), edit), users=60)


def several_labels(site):
    """A click, a conversion given it, and an optional number that the net learns in standard units."""
    watched = {"name": "watched", "optional": True, "loss": "squared", "weight": 0.5}
    site.settings["data.label"] = ["click", {"name": "buy", "given": "click"}, watched]
    site.settings["model"] = {"name": "mmoe", "args": {"hidden": [4], "experts": 2, "expert": [2]}}
    write_day_with_more_labels(site)
    site.train_until(faults.RECORD, 3, after=True)


def own_regression(site):
    """A model file that predicts a number, and learns it in the label's own units."""
    site.settings |= {"model.name": "model.py:Model", "train.loss": "squared"}
    site.settings["data.label"] = [{"name": "watched", "optional": True}]
    (site.folder / "model.py").write_text(MODEL)
    write_day_with_more_labels(site)
    site.train_until(faults.RECORD, 3, after=True)


def two_towers(site):
    towers = {"query": ["user", "tags"], "result": ["item", "price"]}
    site.settings["model"] = {"name": "two_tower", "args": {"towers": towers, "hidden": [4], "dim": 2}}
    write_day(site)
    site.train_until(faults.RECORD, 3, after=True)


def collective(site):
    site.settings |= {"model.args": {"hidden": [4]}, "train.strategy": "collective", "cluster.servers": 2}
    site.write_days(1, 40, 30, edits=dict.fromkeys(range(4), text_items), users=60)
    site.train_until(faults.RECORD, 3, after=True)


def added_and_erased(site):
    """Gains a feature after two passes, and has a user erased after the third."""
    sparse = site.settings["data.sparse"]
    site.settings |= {"model.args": {"hidden": [4]}, "data.sparse": sparse[:2]}
    write_day(site)
    site.train_until(faults.RECORD, 2, after=True)
    site.settings["data.sparse"] = sparse
    site.train_until(faults.RECORD, 1, after=True)
    (site.folder / "erased.txt").write_text(f"{site.columns(3)['user'][0]}\n")
    site.command("erase", "output", "--feature", "user", "erased.txt")


JOBS = [
    *(built_in, own_model, rolled_back, two_labels, sixteen_bits),
    *(phases, several_labels, own_regression, two_towers, collective, added_and_erased),
]


def warm_start(site):
    """The scores of a new job that starts from the output, and has one pass without rows."""
    for index in range(4, 8):
        site.write_pass(index)
    changes = ["output=warm", "warm_start=output", "passes.days=20240102+1", "passes.minutes=1440"]
    site.command("train", "config.yaml", *changes)
    return Predictor(site.folder / "warm").predict(site.partition(3))


def make(job, folder, target):
    site = Site(folder)
    site.settings |= COMMON
    job(site)
    shutil.copytree(
        folder, target, ignore=shutil.ignore_patterns("console*", "fault*", "logs", "lease", "__p*")
    )
    site.command("export", "output", "--feature", "item", "--out", target / "expected-items.csv")
    expected = {"scores": Predictor(folder / "output").predict(site.partition(3)).tolist()}
    if job is two_towers:
        site.command(
            "embed",
            "output",
            site.partition(3),
            "--tower",
            "result",
            "--out",
            target / "expected-vectors.csv",
        )
    site.train()
    expected["scores_after_resuming"] = Predictor(folder / "output").predict(site.partition(3)).tolist()
    expected["shows_after_resuming"] = site.state()["item/shows"].tolist()
    expected["rows_after_resuming"] = site.passes("rows")
    expected["lr_factors_after_resuming"] = site.passes("lr_factor")
    (target / "expected.json").write_text(json.dumps(expected) + "\n")
    shutil.rmtree(folder)


if __name__ == "__main__":
    for job in JOBS:
        if not (target := Path(sys.argv[2], job.__name__.replace("_", "-")).absolute()).exists():
            make(job, Path(sys.argv[1]), target)
