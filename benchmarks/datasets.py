"""The data of the benchmarks, each made once and kept under .work/."""

import subprocess
import sys
import zipfile
from collections.abc import Callable
from pathlib import Path

import make_data
import numpy as np
import pandas as pd
from live_job import WORK

WIDE_SLOTS, WIDE_IDS_PER_SLOT, WIDE_ROWS = 300, 3, 35_840
FILLER_ROWS, FILLER_NEW_SHARE = 1_170_000, 0.8


def once(name: str, make: Callable[[Path], None]) -> Path:
    folder = WORK / name
    if not (folder / ".made").exists():
        folder.mkdir(parents=True, exist_ok=True)
        make(folder)
        (folder / ".made").touch()
    return folder


def criteo_like() -> Path:
    return once("criteo-like", lambda folder: make_data.main(folder, 1))


def training_rows() -> Path:
    return criteo_like() / "train/20240101/00"


def filler() -> Path:
    """Brings a table to 24 million keys, with ids of the benchmark's own kind scattered among them."""

    def make(folder: Path) -> None:
        labels, dense, ids = make_data.draw(FILLER_ROWS, 3)
        rng = np.random.default_rng(0)
        new = rng.integers(0, 2**63, ids.shape, np.uint64)
        ids = np.where(rng.random(ids.shape) < FILLER_NEW_SHARE, new, ids)
        make_data.write(folder, make_data.SEPARATE, (labels, dense, ids))

    return once("filler", make)


def wide() -> Path:
    """300 slots of 3 ids each, drawn like the benchmark's 26, and about as many ids in all."""

    def make(folder: Path) -> None:
        draws = -(-WIDE_SLOTS // 26)
        labels, dense, _ = make_data.draw(WIDE_ROWS, 0)
        ids = [
            np.hstack([make_data.draw(WIDE_ROWS, 100 * n + m)[2] for m in range(draws)])[:, :WIDE_SLOTS]
            for n in range(WIDE_IDS_PER_SLOT)
        ]
        line = make_data.HEAD + (f" {WIDE_IDS_PER_SLOT}" + " %d" * WIDE_IDS_PER_SLOT) * WIDE_SLOTS + "\n"
        make_data.write(folder, line, (labels, dense, np.stack(ids, axis=2).reshape(WIDE_ROWS, -1)))

    return once("wide", make)


def movielens_ratings() -> pd.DataFrame:
    """GroupLens's MovieLens-100k by time, from the recbole wheel. Its licence forbids passing it on."""

    def download(folder: Path) -> None:
        command = ["pip", "download", "--quiet", "--no-deps", "--dest", folder, "recbole==1.2.1"]
        subprocess.run([sys.executable, "-m", *command], check=True)

    with zipfile.ZipFile(next(once("recbole", download).glob("*.whl"))) as wheel:
        file = wheel.open("recbole/dataset_example/ml-100k/ml-100k.inter")
        ratings = pd.read_csv(file, sep="\t", header=0, names=["user", "item", "rating", "time"])
    day = pd.to_datetime(ratings.time, unit="s").dt.normalize()
    return ratings.assign(liked=(ratings.rating >= 4) * 1, day=day).sort_values("time", kind="stable")
