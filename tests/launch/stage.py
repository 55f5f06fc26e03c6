"""Starts launchers and supervisors for a test, watches their roles, and ends what is left."""

import json
import os
import secrets
import shutil
import socket
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from glob import glob
from pathlib import Path
from typing import Any

import psutil
import pytest

from ps_trainer.monitor.reports.status import read_status
from ps_trainer.store.output import Output
from tests.waiting import wait_until

BIN = Path(sys.executable).parent
ACTOR = [sys.executable, "-P", str(Path(__file__).with_name("actor.py"))]
TIMEOUT = 1
SHORT_TIMEOUT = f"cluster.timeout_seconds={TIMEOUT}"
TRUSTED = "cluster.transport=rpc"
CONFIG = """
output: output
passes: {days: 20240101+1, minutes: 720}
data: {path: "data/%Y%m%d/%H", partition_minutes: 720, label: click, sparse: [user]}
"""

needs_mpirun = pytest.mark.skipif(not shutil.which("mpirun", path=BIN), reason="needs the extra mpich")


def can_make_namespaces(**options: Any) -> bool:
    """`options` may name another user. Root needs no user namespace."""
    command = ["unshare", "-rn" if options or os.geteuid() else "-n", "true"]
    return (
        bool(shutil.which("unshare"))
        and not subprocess.run(command, capture_output=True, **options).returncode
    )


needs_namespaces = pytest.mark.skipif(
    not can_make_namespaces(), reason="needs unshare, and the right to make network namespaces"
)


def state_of(pid: int) -> str:
    try:
        return psutil.Process(pid).status()
    except psutil.NoSuchProcess:
        return psutil.STATUS_DEAD


def all_dead(pids: Sequence[int]) -> bool:
    """A process shows as a zombie once its first thread has ended, while the others still hold its files."""
    states = psutil.STATUS_DEAD, psutil.STATUS_ZOMBIE
    return all(state_of(pid) in states and len(glob(f"/proc/{pid}/task/*")) <= 1 for pid in pids)


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def listening_ports(processes: Sequence[psutil.Process]) -> set[int]:
    return {each.laddr.port for one in processes for each in one.net_connections() if each.status == "LISTEN"}


def write_secret(path: Path) -> str:
    path.touch(0o600)
    path.write_text(secret := secrets.token_hex(32))
    return secret


def placed(rank: int, size: int, address: str) -> list[str]:
    return [f"cluster.rank={rank}", f"cluster.world_size={size}", f"cluster.address={address}"]


class ActorServer:
    """The tests' end of the fork server in actor.py."""

    def __init__(self, process: subprocess.Popen) -> None:
        self._process = process

    def ask(self, **request: object) -> Any:
        print(json.dumps(request, default=str), file=self._process.stdin, flush=True)
        return json.loads(self._process.stdout.readline())


class ForkedJob(psutil.Process):
    """A job that the fork server started, with the `poll` of a Popen."""

    def __init__(self, server: ActorServer, **request: object) -> None:
        super().__init__(server.ask(**request))
        self._server, self.returncode = server, None

    def poll(self) -> int | None:
        if self.returncode is None:
            self.returncode = self._server.ask(poll=self.pid)
        return self.returncode


class Stage:
    def __init__(self, folder: Path, server: ActorServer) -> None:
        self.folder, self._server = folder, server
        self.config = folder / "job.yaml"
        self.config.write_text(CONFIG)
        self.actor = [*ACTOR, str(self.config)]
        self._consoles: dict[subprocess.Popen | ForkedJob, Path] = {}

    def write_data(self, hours: Sequence[str] = ("00", "12")) -> None:
        """Two passes of 200 rows, for the real roles."""
        for hour in hours:
            partition = self.folder / "data/20240101" / hour
            partition.mkdir(parents=True)
            for part in range(2):
                rows = "".join(f"{row % 2},{row % 10}\n" for row in range(100))
                (partition / f"part-{part}.csv").write_text("click,user\n" + rows)
            (partition / "_SUCCESS").touch()

    def start(self, *command: object, **environment: str) -> subprocess.Popen:
        console = self.folder / f"console-{len(self._consoles)}"
        with console.open("w") as file:
            process = subprocess.Popen(
                [str(word) for word in command],
                cwd=self.folder,
                env=os.environ | {"PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}"} | environment,
                stdin=subprocess.DEVNULL,
                stdout=file,
                stderr=file,
                start_new_session=True,
            )
        self._consoles[process] = console
        return process

    def act(self, *overrides: str, host_pid: int | None = None, **environment: str) -> ForkedJob:
        """Starts a supervisor with acting roles, in the namespaces of `host_pid` if that is given."""
        console = self.folder / f"console-{len(self._consoles)}"
        console.touch()
        job = ForkedJob(
            self._server,
            arguments=[self.config, *overrides],
            console=console,
            environment=environment,
            host_pid=host_pid,
        )
        self._consoles[job] = console
        return job

    def outcome(self, process: subprocess.Popen) -> tuple[int, str]:
        wait_until(lambda: process.poll() is not None, seconds=200)
        return process.returncode, self.console(process)

    def status(self) -> dict[str, Any]:
        return read_status(Output(self.folder / "output"))

    def first_commit(self, job: subprocess.Popen) -> list[psutil.Process]:
        """Waits for it, and gives all processes below the job's."""
        donefile = self.folder / "output/donefile.txt"
        wait_until(
            lambda: job.poll() is not None or (donefile.exists() and donefile.stat().st_size), seconds=240
        )
        assert job.poll() is None
        return psutil.Process(job.pid).children(recursive=True)

    def events(self, event: str, **facts: object) -> list[dict[str, Any]]:
        path = self.folder / "events"
        lines = path.read_text().split("\n")[:-1] if path.exists() else []
        return [seen for seen in map(json.loads, lines) if {"event": event, **facts}.items() <= seen.items()]

    def generation(self, number: int, roles: int = 3) -> dict[str, dict[str, Any]]:
        """Waits until all roles have joined it, and gives what each knows, by name."""
        wait_until(lambda: len(self.events("joined", generation=number)) == roles)
        joined = self.events("joined", generation=number)
        return {seen["name"]: seen | self.events("born", pid=seen["pid"])[0] for seen in joined}

    def next_generation(self, before: dict[str, dict[str, Any]], *names: str) -> dict[str, dict[str, Any]]:
        """Waits until just these roles have joined a generation that server 0 has joined after `before`."""

        def formed() -> dict[str, dict[str, Any]] | None:
            joined = self.events("joined")
            lead = next(seen for seen in reversed(joined) if seen["name"] == "server-0")
            born = {seen["pid"]: seen for seen in self.events("born")}
            roles = {
                seen["name"]: seen | born[seen["pid"]]
                for seen in joined
                if (seen["generation"], born[seen["pid"]]["job"])
                == (lead["generation"], born[lead["pid"]]["job"])
            }
            return roles if sorted(roles) == list(names) and roles["server-0"] != before["server-0"] else None

        return wait_until(formed, f"{names} have joined", 60)

    def console(self, process: subprocess.Popen) -> str:
        return self._consoles[process].read_text()

    def cue(self, name: str, cue: str) -> None:
        (self.folder / "cue").write_text(cue)
        (self.folder / "cue").rename(self.folder / f"cue-{name}")

    def pids(self) -> list[int]:
        return [seen["pid"] for seen in self.events("born")]

    def clear(self) -> None:
        for process, console in self._consoles.items():
            if process.poll() is None:
                for member in [*psutil.Process(process.pid).children(recursive=True), process]:
                    with suppress(psutil.NoSuchProcess):
                        member.kill()
                self.outcome(process)
            print(console.read_text())  # shown when the test fails
