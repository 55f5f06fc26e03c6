"""Writes the outputs that every later version must resume and serve. Run it once for each new format.

    python -m tests.compatibility.make_fixture /srv/ctr tests/compatibility/format-N

The first folder is where the jobs run. Its path ends up in their records.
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

COMMON = {"train.strategy": "sync", "embedding.dim": 2, "retention": {"checkpoints": 1, "dumps": 1}}
JOBS = {
    "built-in": {
        "model.args": {"hidden": [4]},
        "cluster.servers": 2,
        "passes.checkpoint_steps": 1,
        "embedding.max_keys": 90,
        "embedding.admit_after": 2,
        "embedding.admission_mb": 1,
    },
    "own-model": {"model.name": "model.py:Model", "embedding.optimizer": "adam", "dump.dtype": "float16"},
}


def text_items(columns):
    columns["item"] = [f"item-{item}" for item in columns["item"]]


def make(name, folder, target):
    """The job is killed in its third pass, and leaves increments, a delta and perhaps a provisional one."""
    site = Site(folder)
    site.settings |= COMMON | JOBS[name]
    if "model.name" in site.settings:
        (folder / "model.py").write_text(MODEL)
    site.write_days(1, 70, edits=dict.fromkeys(range(4), text_items), users=60)
    site.train(site.fault(faults.APPLY, 9), expect=-9)
    shutil.copytree(
        folder, target, ignore=shutil.ignore_patterns("console*", "fault*", "logs", "lease", "__p*")
    )
    expected = {"scores": Predictor(folder / "output").predict(site.partition(3)).tolist()}
    site.train()
    expected["scores_after_resuming"] = Predictor(folder / "output").predict(site.partition(3)).tolist()
    expected["shows_after_resuming"] = site.state()["item/shows"].tolist()
    (target / "expected.json").write_text(json.dumps(expected) + "\n")
    shutil.rmtree(folder)


if __name__ == "__main__":
    for job in JOBS:
        make(job, Path(sys.argv[1]), Path(sys.argv[2]) / job)
