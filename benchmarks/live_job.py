"""A real job that a benchmark feeds one pass at a time, and looks at while it waits for the next."""

import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self

import psutil

from ps_trainer.clock import MINUTES_PER_DAY, to_datetime
from ps_trainer.config.days import parse_days
from ps_trainer.monitor.reports.status import read_status
from ps_trainer.store.output import Output

COMMAND = [sys.executable, "-m", "ps_trainer"]
WORK = Path(__file__).parent / ".work"
NEVER = MINUTES_PER_DAY  # as an interval between saves: only at the end of a day

Settings = dict[str, Any]


def slots(count: int = 26) -> Settings:
    """The columns of make_data.py."""
    names = [f"C{number}" for number in range(count)]
    dense = [{"name": "dense", "size": 13}]
    return {"data.columns": ["click", "dense", *names], "data.dense": dense, "data.sparse": names}


def wait_until(condition: Callable[[], Any], pause: float = 0.2, seconds: float = 900) -> Any:
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError("the job made no progress")
        time.sleep(pause)
    return result


class LiveJob:
    """By default its passes are a minute long and it saves at the end of a day only."""

    def __init__(self, settings: Settings) -> None:
        WORK.mkdir(exist_ok=True)
        self._scratch = tempfile.TemporaryDirectory(dir=WORK)
        self.folder = Path(self._scratch.name)
        self.output, self.console = self.folder / "output", self.folder / "console.txt"
        minutes = settings.get("passes.minutes", 1)
        self.settings = {
            "output": "output",
            "passes.days": "20240101+",
            "passes.minutes": minutes,
            "passes.checkpoint_every": NEVER,
            "passes.dump_every": NEVER,
            "data.path": "data/%Y%m%d/%H%M",
            "data.partition_minutes": minutes,
            "data.overdue_minutes": 1e9,
            "data.label": "click",
        } | settings
        self.fed = 0
        self.process: subprocess.Popen[bytes] | None = None
        (self.folder / "data").mkdir()
        (self.folder / "config.yaml").write_text("seed: 0")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.kill()
        self._scratch.cleanup()

    def start(self) -> None:
        overrides = [f"{key}={json.dumps(value)}" for key, value in self.settings.items()]
        with self.console.open("w") as console:
            command = [*COMMAND, "train", self.folder / "config.yaml", *overrides]
            self.process = subprocess.Popen(command, stdout=console, stderr=console)

    def kill(self) -> None:
        if self.process:
            self.process.kill()
            self.process.wait()

    def add_pass(self, *files: Path, text: str | None = None) -> None:
        minute = parse_days("20240101").start + self.fed * self.settings["passes.minutes"]
        folder = self.folder / f"data/{to_datetime(minute):%Y%m%d/%H%M}"
        folder.mkdir(parents=True)
        for file in files:
            (folder / file.name).symlink_to(file.resolve())
        if text:
            (folder / "part.csv").write_text(text)
        (folder / "_SUCCESS").touch()
        self.fed += 1

    def wait(self) -> None:
        """Until all that was added is trained."""
        minute = parse_days("20240101").start + self.fed * self.settings["passes.minutes"]
        awaited = f"{to_datetime(minute):%Y%m%d/%H%M}/_SUCCESS".encode()

        def is_waiting() -> bool:
            assert self.process, "start the job first"
            if (status := self.process.poll()) is not None:
                raise RuntimeError(f"the job ended with status {status}:\n{self.console.read_text()[-3000:]}")
            with self.console.open("rb") as console:
                console.seek(max(0, self.console.stat().st_size - 1000))
                return awaited in console.read()

        wait_until(is_waiting)

    def train(self, folder: Path) -> dict[str, Any]:
        """Trains the files of a folder as the next pass, and gives its summary."""
        self.add_pass(*sorted(folder.glob("part*")))
        self.wait()
        return self.passes(1)[0]

    def status(self, limit: int | None = 1) -> dict[str, Any]:
        return read_status(Output(self.output), limit)

    def passes(self, limit: int | None = None) -> list[dict[str, Any]]:
        return self.status(limit)["passes"]

    def roles(self, role: str) -> list[psutil.Process]:
        return [psutil.Process(each["pid"]) for each in self.status()["processes"] if each["role"] == role]

    def cpu_seconds(self, role: str) -> float:
        return sum(sum(process.cpu_times()[:2]) for process in self.roles(role))

    def evaluate(self, folder: Path) -> dict[str, Any]:
        command = [*COMMAND, "evaluate", self.output, *sorted(folder.glob("part*")), "--json"]
        return json.loads(subprocess.run(command, check=True, capture_output=True).stdout)
