"""The peak memory and the time of the commands that read stored keys, at two sizes of the table.

    python large_tables.py

The first run trains the two outputs, and keeps them in .work/large-tables, which takes 7 GB.
"""

import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import datasets
from live_job import COMMAND, WORK, LiveJob, slots

from ps_trainer.monitor.reports.status import read_status
from ps_trainer.store.output import Output

WHOLE_DUMP = "import sys, ps_trainer; ps_trainer.Predictor(sys.argv[1]).predict(sys.argv[2])"


def train(folder: Path) -> None:
    """All slots share one table, so that `export` has to sort every key."""
    shared = {"data.sparse": [{"name": name, "table": "all"} for name in slots()["data.sparse"]]}
    saves = {"passes.checkpoint_every": 1, "passes.dump_every": 1, "guard.action": "warn"}
    filler = sorted(datasets.filler().glob("part*"))
    with LiveJob(slots() | shared | saves | {"model.args": {"hidden": [64]}}) as job:
        job.start()
        for name, files in (("small", filler[:5]), ("large", filler[5:])):
            job.add_pass(*files)
            job.wait()
            shutil.copytree(job.output, folder / name, dirs_exist_ok=True)


def measure(*command: str | Path) -> str:
    began = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        _, status, usage = os.wait4(process.pid, 0)
    assert status == 0, command
    return f"{usage.ru_maxrss / 1024:,.0f} MB, {time.perf_counter() - began:.1f} s"


def figures(output: Path, out: Path) -> dict[str, str]:
    rows = datasets.criteo_like() / "test"
    return {
        "Keys": f"{read_status(Output(output), 1)['passes'][0]['keys']:,}",
        "`Predictor`, which loads the whole dump": measure(sys.executable, "-c", WHOLE_DUMP, output, rows),
        "`predict`": measure(*COMMAND, "predict", output, rows, "--out", out),
        "`evaluate`": measure(*COMMAND, "evaluate", output, rows),
        "`features`": measure(*COMMAND, "features", output, rows),
        "`export` of all keys": measure(*COMMAND, "export", output, "--feature", "all", "--out", out),
    }


def main() -> None:
    outputs = datasets.once("large-tables", train)
    with tempfile.TemporaryDirectory(dir=WORK) as folder:
        small, large = (figures(outputs / name, Path(folder, "out.parquet")) for name in ("small", "large"))
    for name in small:
        print(f"| {name} | {small[name]} | {large[name]} |")


if __name__ == "__main__":
    main()
