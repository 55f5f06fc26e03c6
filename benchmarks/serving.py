"""Measures serving: latency, freshness, and what float16 dumps save and cost.

python benchmarks/serving.py
"""

import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import Any

import datasets
import numpy as np
import torch
import yaml

from ps_trainer import Predictor
from ps_trainer.config import Config
from ps_trainer.metrics.tally import Tally
from ps_trainer.models.build import build_model
from ps_trainer.models.network import Network
from ps_trainer.store.donefile import Donefile
from ps_trainer.store.output import Output
from ps_trainer.store.snapshot import read_chain

SLOTS = [f"C{number}" for number in range(1, 27)]
LIVE_PASSES = 6


def settings(folder: Path, dtype: str) -> dict[str, Any]:
    """Under `sync` two runs learn the same weights, so their dumps differ by precision alone."""
    return {
        "output": str(folder / "output"),
        "passes": {"days": "20240101+"},
        "data": {
            "path": str(folder / "data/%Y%m%d/%H"),
            "format": "multislot",
            "columns": ["click", "dense", *SLOTS],
            "label": "click",
            "dense": [{"name": "dense", "size": 13}],
            "sparse": SLOTS,
        },
        "train": {"strategy": "sync"},
        "dump": {"dtype": dtype},
    }


def request(test: dict[str, np.ndarray], rows: int) -> dict[str, list[Any]]:
    return {"dense": test["dense"][:rows].tolist()} | dict(
        zip(SLOTS, test["ids"][:rows].T.tolist(), strict=True)
    )


def deliver(folder: Path, hour: int, files: list[Path]) -> None:
    partition = folder / f"data/20240101/{hour:02}"
    partition.mkdir(parents=True)
    for file in files:
        (partition / file.name).symlink_to(file)
    (partition / "_SUCCESS").touch()


def wait_for(condition: Callable[[], Any], job: subprocess.Popen[bytes]) -> None:
    while not condition():
        if job.poll() is not None:
            sys.exit(f"the job ended with status {job.returncode}")
        time.sleep(0.01)


def follow_a_job(folder: Path, dtype: str, files: list[Path], probe: Any) -> tuple[Predictor, list[float]]:
    """Trains on most files at once, then on one file a pass. Times each from its marker to a score."""
    deliver(folder, 0, files[:-LIVE_PASSES])
    config, donefile = folder / "config.yaml", Donefile(Output(folder / "output"))
    config.write_text(yaml.safe_dump(settings(folder, dtype)))
    job = subprocess.Popen([sys.executable, "-m", "ps_trainer", "train", str(config)])
    try:
        wait_for(lambda: donefile.refresh() and donefile.last.dump, job)
        predictor, seconds = Predictor(folder / "output"), []
        predictor.predict(probe)
        pauses = np.random.default_rng(0).uniform(1, 3, LIVE_PASSES)  # so that markers fall between two polls
        for hour, (file, pause) in enumerate(zip(files[-LIVE_PASSES:], pauses, strict=True), 1):
            time.sleep(pause)
            deliver(folder, hour, [file])
            start = time.perf_counter()
            wait_for(predictor.refresh, job)
            predictor.predict(probe)
            seconds.append(time.perf_counter() - start)
    finally:
        job.terminate()
        job.wait()
    return predictor, seconds


def dump_sizes(folder: Path) -> str:
    output = Output(folder / "output")
    ref = Donefile(output).last.dump
    assert ref
    base, *deltas = (sum(info.size for info in manifest.files) / 1e6 for manifest in read_chain(output, ref))
    return f"{base:.1f} MB | {median(deltas):.1f} MB"


def latencies(*calls: Callable[[], Any]) -> list[str]:
    """The median and 99th percentile of each. They take turns, so that they meet the same noise."""
    seconds = np.empty((2000, len(calls)))
    for turn in seconds:
        for number, call in enumerate(calls):
            start = time.perf_counter()
            call()
            turn[number] = time.perf_counter() - start
    return [f"{mid:.3f} ms | {tail:.3f} ms" for mid, tail in np.percentile(seconds * 1e3, [50, 99], axis=0).T]


def latency_line(predictor: Predictor, config: Config, test: dict[str, np.ndarray], rows: int) -> str:
    network, columns = Network(config, build_model(config)), request(test, rows)
    inputs = test["dense"][:rows], np.zeros((rows, 9 * len(SLOTS)), np.float32), np.zeros((rows, 0), np.int32)
    whole, bare = latencies(lambda: predictor.predict(columns), lambda: network.score(*inputs))
    return f"| {rows} | {whole} | {bare} |"


def main() -> None:
    torch.set_num_threads(1)
    files = sorted(datasets.training_rows().resolve().glob("part-*"))
    test = dict(np.load(datasets.criteo_like() / "test.npz"))
    dumps = ["| Dump | Base | Delta | Held-out AUC | Marker to score, median | Worst |", "|---" * 6 + "|"]
    speeds = ["| Rows | Predictor, median | p99 | Dense net alone, median | p99 |", "|---" * 5 + "|"]
    for dtype in ("float32", "float16"):
        with tempfile.TemporaryDirectory() as name:
            folder, tally = Path(name), Tally(["click"])
            predictor, seconds = follow_a_job(folder, dtype, files, request(test, 1))
            tally.add(test["y"], predictor.predict(request(test, len(test["y"]))))
            auc, freshness = tally.summary()["auc"], f"{median(seconds):.2f} s | {max(seconds):.2f} s"
            dumps.append(f"| {dtype} | {dump_sizes(folder)} | {auc:.6f} | {freshness} |")
            if dtype == "float32":
                speeds += [
                    latency_line(predictor, Config(**settings(folder, dtype)), test, n) for n in (1, 256)
                ]
    print(*speeds, "", *dumps, sep="\n")


if __name__ == "__main__":
    main()
