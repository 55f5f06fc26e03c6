"""What the harness's fork server imports once, so that each job starts in a fraction of a second."""

import os

os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1", MKL_NUM_THREADS="1")

import pyarrow.parquet  # noqa: F401
import torch._export.serde.serialize  # noqa: F401

import ps_trainer.cli.app  # noqa: F401
from ps_trainer.config import Config
from ps_trainer.launch import roles

roles.warm_up(
    Config(
        output="unused",
        passes={"days": "20240101+1"},
        data={"path": "%Y%m%d/%H", "label": "click", "dense": ["price"], "sparse": ["user"]},
        cluster={"servers": 2},
    )
)
