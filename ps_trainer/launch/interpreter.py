"""`ps_trainer.train`: a job in a fresh interpreter, where the caller's threads and modules cannot harm it."""

import os
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Mapping
from contextlib import closing
from pathlib import Path
from typing import Any

from ps_trainer.config import Config, load
from ps_trainer.errors import Failure
from ps_trainer.launch.channel import Channel
from ps_trainer.launch.children import Lifeline, describe_exit, flush_console, rebuild_error
from ps_trainer.launch.signals import STOP_SIGNALS, handling


def train(source: str | Path | Config, overrides: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """Trains, or resumes, and returns what `ps-trainer status --json` prints.

    Raises UserError for a wrong config or input, and Failure if the run fails. Ctrl-C and SIGTERM first stop
    the job cleanly, and then take their usual effect on the caller.
    """
    from ps_trainer.monitor.reports.status import read_status
    from ps_trainer.store.output import Output

    config = load(source, overrides or {})
    near, far = socket.socketpair()
    with near:
        with far:
            process = _start(far)
        with closing(Lifeline(process.pid)):
            channel = Channel(near)
            channel.send(
                "job", config=config.model_dump(mode="json"), path=[str(entry) for entry in sys.path]
            )
            failure = _wait(process, channel)
    if failure:
        raise failure
    return read_status(Output(config.output, config.storage_options))


def _start(connection: socket.socket) -> subprocess.Popen[bytes]:
    inherited = [connection.fileno()]
    if os.environ.get("PMI_FD", "").isdigit():  # MPICH's line to its rank
        inherited.append(int(os.environ["PMI_FD"]))
    flush_console()
    # In a session of its own, or one Ctrl-C would arrive twice: from the terminal and from here.
    command = [sys.executable, "-P", "-m", "ps_trainer.launch", str(connection.fileno())]
    return subprocess.Popen(command, stdin=subprocess.DEVNULL, pass_fds=inherited, start_new_session=True)


def _wait(process: subprocess.Popen[bytes], channel: Channel) -> Failure | None:
    received: list[int] = []

    def pass_on(number: int) -> None:
        received.append(number)
        process.send_signal(number)

    with handling(STOP_SIGNALS if threading.current_thread() is threading.main_thread() else (), pass_on):
        while not channel.inbox and not channel.closed:
            channel.read()
        status = process.wait()
    if received:
        signal.raise_signal(received[0])
    if channel.inbox:
        return rebuild_error(channel.inbox[0])
    if status == 0 or received or status - 128 in STOP_SIGNALS:
        return None
    return rebuild_error({"status": status, "text": f"the job's supervisor {describe_exit(status)}"})
