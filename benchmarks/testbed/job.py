"""A job that is fed as it goes, and whose ranks are launched again when they end, as systemd would."""

import os
import re
import signal
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import suppress
from datetime import datetime, timedelta
from functools import partial
from pathlib import Path
from typing import Any

import psutil
from live_job import COMMAND

from ps_trainer.storage import open_url
from ps_trainer.store.output import Output
from ps_trainer.store.verify import verify
from testbed.machines import S3
from tests.jobs import faults
from tests.jobs.harness import Run, Site
from tests.launch.network import ADDRESSES, RANK_0, Network, enter
from tests.launch.stage import placed

SERVERS, WORKERS = 2, 3
HOSTS = list(ADDRESSES)  # by rank
FIRST_HOUR = datetime(2024, 1, 1)
FEED_SECONDS, RELAUNCH_SECONDS, PATIENCE_SECONDS = 1.0, 0.3, 240

PASS_LINE = r"\d{8}/\d+ +rows"
_POSITION = re.compile(r"(\d{8})/(\d+)(?: +rows|/_SUCCESS since)")
"""A pass that is over, by its number from 1, or the hour that is awaited. Either is where the job stands."""

HANGS = {
    "model": ["ps_trainer.models.network:Network.learn"],
    "reader": ["ps_trainer.data.reader:Reader.batches"],
    "store": [
        "ps_trainer.store.backends.disk:Disk.open_write",
        "ps_trainer.store.backends.remote:Remote.write",
    ],
}


class Job(Site):
    """With a `network` each role is a rank on a host of its own. Otherwise it is a local cluster."""

    def __init__(self, folder: Path, network: Network | None, s3: S3 | None = None) -> None:
        super().__init__(folder)
        self.network, self.s3 = network, s3
        self.settings |= {
            "passes.days": "20240101+",
            "passes.minutes": 60,
            "passes.save_predictions": True,
            "data.partition_minutes": 60,
            "data.overdue_minutes": 1e9,
            "model.name": "lr",
            "cluster.servers": SERVERS,
            "cluster.workers": WORKERS,
        }
        if s3:
            self._bucket = f"{s3.bucket}/{folder.name}"
            self.settings |= {"output": f"{self._bucket}/output", "storage_options": s3.through_relay}
            self.settings["data.path"] = f"{self._bucket}/{self.settings['data.path']}"
            self.settings["data.storage_options"] = s3.through_relay
        self.file_rows = (250, 250, 150, 100, 50)
        self.forks = True  # whether a rank is a fork that has loaded torch, and can be made to hang
        self.ranks: dict[int, Run] = {}  # the launcher looks after these
        self.relaunches: Counter[int] = Counter()  # by exit status
        self.console = ""  # of all ranks
        self.fed, self._position, self._fed_at = 0, 0, 0.0
        self._ended_at: dict[Run, float] = {}
        self._console_path = folder / "console.txt"
        self._console_path.touch()
        self._console_file = self._console_path.open()

    @property
    def output(self) -> Output:
        return Output(self.settings["output"], self.s3.direct) if self.s3 else super().output

    def partition(self, index: int) -> Path:
        return self.folder / f"data/{FIRST_HOUR + timedelta(hours=index):%Y%m%d/%H}"

    def begin(self) -> None:
        self.feed()
        self.write_config()
        for rank in range(SERVERS + WORKERS if self.network else 1):
            self.launch_rank(rank)
        self.wait_for_pass()

    def launch_rank(self, rank: int) -> None:
        arguments, patches = ["train", "config.yaml"], []
        if self.network:
            arguments += placed(rank, SERVERS + WORKERS, RANK_0)
            if not (self.settings.get("cluster.secret_file") or self.settings.get("cluster.transport")):
                arguments.append("cluster.transport=rpc")
            patches.append(partial(enter, self.network.pids[HOSTS[rank]]))
        afresh = partial(os.execv, COMMAND[0], [*COMMAND, *arguments])
        patches += [hang_on_cue, poll_often] if self.forks else [afresh]
        self.ranks[rank] = Run(arguments, self.folder, self._console_path, patches)
        self.runs = [run for run in self.runs if run.process.is_alive()] + [self.ranks[rank]]

    def plug(self, rank: int, state: str) -> None:
        assert self.network
        self.network.run("switch", f"ip link set to-{HOSTS[rank]} {state}")

    def roles(self, kind: str) -> list[psutil.Process]:
        """The processes of the servers or of the workers; fewer while they are being replaced."""
        found = []
        for rank, run in self.ranks.items():
            with suppress(psutil.NoSuchProcess):
                children = sorted(psutil.Process(run.process.pid).children(), key=psutil.Process.create_time)
                for number, child in enumerate(children, rank):
                    found += [child] * ((number < SERVERS) == (kind == "server"))
        return found

    def note(self, text: str) -> None:
        with self._console_path.open("a") as console:
            print(f"{datetime.now():%Y-%m-%d %H:%M:%S} >>> {text}", file=console)

    def feed(self) -> None:
        """Adds a pass, unless the job has two before it."""
        if self.fed >= self._position + 2:
            return
        self.write_pass(self.fed, *self.file_rows, users=5000)
        for path in sorted(self.partition(self.fed).iterdir(), reverse=True) if self.s3 else ():
            fs, name = open_url(f"{self._bucket}/{path.relative_to(self.folder)}", self.s3.direct)
            fs.pipe_file(name, path.read_bytes())  # the marker comes last
        self.fed, self._fed_at = self.fed + 1, time.monotonic()

    def wait(self, condition: Callable[[], Any], what: str, *, feeding: bool = True) -> Any:
        """Reads the console, feeds and launches until the condition holds, and returns its result."""
        deadline = time.monotonic() + PATIENCE_SECONDS
        while True:
            self._read_console()
            if result := condition():
                return result
            assert time.monotonic() < deadline, f"gave up waiting until {what}"
            self._relaunch()
            if feeding and self.fed <= self._position and time.monotonic() > self._fed_at + FEED_SECONDS:
                self.feed()
            time.sleep(0.05)

    def pause(self, seconds: float, *, feeding: bool = True) -> None:
        end = time.monotonic() + seconds
        self.wait(lambda: time.monotonic() > end, "the pause is over", feeding=feeding)

    def expect(self, pattern: str) -> Callable[[], re.Match[str] | None]:
        """A condition: the console has shown the pattern since now."""
        self._read_console()
        return partial(lambda start: re.search(pattern, self.console[start:]), len(self.console))

    def wait_for_pass(self) -> None:
        self.wait(self.expect(PASS_LINE), "a pass is trained")

    def wait_for_end(self, processes: Iterable[psutil.Process]) -> None:
        for process in processes:
            self.wait(partial(has_ended, process), f"pid {process.pid} has ended")

    def stop_and_check(self) -> None:
        self.wait_for_pass()
        self.wait(lambda: self._position == self.fed, "all is trained", feeding=False)
        self.ranks[0].process.terminate()
        self.ranks[0].wait(128 + signal.SIGTERM)
        assert not (damage := verify(self.output).damage), damage
        self.assert_each_row_trained_once()

    def _read_console(self) -> None:
        start = self.console.rfind("\n") + 1
        self.console += self._console_file.read()
        assert "Traceback" not in self.console[start:], "a process has crashed"
        for day, hours in _POSITION.findall(self.console[start:])[-1:]:
            self._position = 24 * (datetime.strptime(day, "%Y%m%d") - FIRST_HOUR).days + int(hours)

    def _relaunch(self) -> None:
        for rank, run in list(self.ranks.items()):
            if (status := run.process.exitcode) is not None:
                assert status not in (0, 2), f"rank {rank} ended with {status}, which no launcher repairs"
                if time.monotonic() > self._ended_at.setdefault(run, time.monotonic()) + RELAUNCH_SECONDS:
                    self.note(f"rank {rank} ended with {status}, and is launched again")
                    self.relaunches[status] += 1
                    del self._ended_at[run]
                    self.launch_rank(rank)


def has_ended(process: psutil.Process) -> bool:
    with suppress(psutil.NoSuchProcess):
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    return True


def hang_on_cue() -> None:
    """In a job: the first process to find the file `hang-KIND` in a call of that kind never returns."""

    def around(kind: str, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with suppress(FileNotFoundError):
            os.remove(f"hang-{kind}")
            os.write(2, f"pid {os.getpid()} hangs\n".encode())
            threading.Event().wait()
        return original(*args, **kwargs)

    for kind, targets in HANGS.items():
        for target in targets:
            faults.wrap(target, partial(around, kind))


def poll_often() -> None:
    faults.patcher.setattr("passes.inputs.partitions.LOCAL_POLL_SECONDS", 0.1)
    faults.patcher.setattr("passes.inputs.partitions.REMOTE_POLL_SECONDS", 0.3)
