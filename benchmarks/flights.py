"""Whether the guard of the example configs stays calm through the demo's whole year.

python benchmarks/flights.py
"""

import subprocess
import tempfile
from pathlib import Path

import yaml
from live_job import COMMAND, WORK

from ps_trainer import train
from ps_trainer.monitor.reports.status import read_status
from ps_trainer.store.output import Output

EXAMPLES = Path(__file__).parents[1] / "configs"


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
        subprocess.run([*COMMAND, "demo", "--dir", scratch, "--days", "366"], check=True, capture_output=True)
        alarms(Path(scratch))
