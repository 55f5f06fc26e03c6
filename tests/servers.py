"""Runs a store's server on loopback for the length of the tests."""

import shutil
import socket
import subprocess
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from tests.waiting import wait_until

TOOLS = Path(__file__).parent.parent / ".tools"
PROMTOOL = shutil.which("promtool") or shutil.which("promtool", path=TOOLS)


class Place(NamedTuple):
    url: str
    options: dict[str, Any]


def free_ports(count):
    with ExitStack() as stack:
        servers = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [server.getsockname()[1] for server in servers]


@contextmanager
def running(command, log, port, environment=None):
    """Enters once the server listens at the port."""

    def listens():
        assert server.poll() is None, f"the server did not start:\n{log.read_text()[-3000:]}"
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    with open(log, "w") as file:
        server = subprocess.Popen(command, cwd=log.parent, env=environment, stdout=file, stderr=file)
    try:
        wait_until(listens, f"{command[0]} listens")
        yield
    finally:
        server.kill()
        server.wait()
