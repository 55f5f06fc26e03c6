"""The demo's whole year: how well it predicts each hour before training on it, and whether the guard is calm.

python benchmarks/flights.py
"""

import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import yaml
from live_job import COMMAND, WORK
from sklearn.metrics import log_loss, roc_auc_score

from ps_trainer import train
from ps_trainer.monitor.reports.status import read_status
from ps_trainer.store.output import Output

FIRST_PASS = ("20130315", "0010")  # 09:00 UTC
EXAMPLES = Path(__file__).parents[1] / "configs"


def quality(folder: Path) -> None:
    started = time.perf_counter()
    arguments = ["demo", "--dir", folder, "--days", "366", "train.score=pass", "passes.save_predictions=true"]
    subprocess.run([*COMMAND, *arguments], check=True, capture_output=True)
    seconds = time.perf_counter() - started
    files = [file for file in folder.glob("output/predictions/*/*/*") if file.parts[-3:-1] >= FIRST_PASS]
    tables = [pq.read_table(file, columns=["label", "score"]) for file in files]
    labels, scores = (np.concatenate([table[name] for table in tables]) for name in ("label", "score"))
    print(f"{seconds:.0f} s; over {len(labels):,} rows: AUC {roc_auc_score(labels, scores):.4f}, ", end="")
    print(f"log loss {log_loss(labels, scores):.4f}", flush=True)


def alarms(folder: Path) -> None:
    """An hour has too few flights to be judged, so the year is also run in passes of a day."""
    guards = [yaml.safe_load(file.read_text())["guard"] for file in sorted(EXAMPLES.glob("*.yaml"))]
    limits = {str(each): each for each in ({k: v for k, v in g.items() if k != "action"} for g in guards)}
    for number, guard in enumerate(limits.values()):
        for minutes, extra in ((60, {}), (1440, {"min_rows": 500})):
            overrides = {"output": str(folder / f"guarded-{number}-{minutes}"), "passes.minutes": minutes}
            overrides |= {"guard": guard | extra | {"action": "hold"}, "passes.days": "20130101+366"}
            train(folder / "config.yaml", overrides)
            passes = read_status(Output(overrides["output"]), None)["passes"]
            judged = sum(each["rows"] >= extra.get("min_rows", 1000) for each in passes)
            held = sum(bool(each["held"]) for each in passes)
            print(f"{guard | extra}, {minutes} minutes: {judged} of {len(passes)} passes judged, {held} held")


if __name__ == "__main__":
    WORK.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=WORK) as scratch:
        quality(Path(scratch))
        alarms(Path(scratch))
