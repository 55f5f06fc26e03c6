"""What the harness's fork server loads once, so that each job starts in a fraction of a second."""

import gc
import tempfile
from pathlib import Path

import pyarrow.parquet  # noqa: F401
import torch._export.serde.serialize  # noqa: F401

import ps_trainer.cli.app  # noqa: F401
from ps_trainer.config import load
from ps_trainer.launch import job, kernels, roles  # noqa: F401
from tests.jobs.harness import Site

with tempfile.TemporaryDirectory() as folder:
    site = Site(Path(folder))
    site.write_pass(0, 5)
    for strategy in ("sync", "geo"):
        kernels.warm_up(load(site.write_config(), {"train.strategy": strategy, "cluster.servers": 2}))
gc.freeze()
