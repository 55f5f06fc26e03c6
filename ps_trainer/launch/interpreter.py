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

from ps_trainer import variables
from ps_trainer.config import Config, load
from ps_trainer.launch.channel import Channel, Message, Termination
from ps_trainer.launch.children import KillSwitch, describe_exit, flush_console
from ps_trainer.launch.rendezvous.cores import SINGLE_THREADED
from ps_trainer.launch.signals import STOP_SIGNALS, handling


class JobRequest(Message):
    config: dict[str, Any]
    sys_path: list[str]
    url_parts: dict[str, str]  # what the job must hide in its messages and files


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
        with closing(KillSwitch(process.pid)):
            channel = Channel(near)
            channel.send(
                JobRequest(config.model_dump(mode="json"), list(map(str, sys.path)), variables.url_parts)
            )
            _wait(process, channel)
    return read_status(Output(config.output, config.storage_options))


def _start(connection: socket.socket) -> subprocess.Popen[bytes]:
    inherited = [connection.fileno()]
    if os.environ.get("PMI_FD", "").isdigit():  # the socket through which MPICH's mpirun talks to a rank
        inherited.append(int(os.environ["PMI_FD"]))
    flush_console()
    # Without a session of its own, the job would get each Ctrl-C twice: from the terminal and from here.
    command = [sys.executable, "-P", "-m", "ps_trainer.launch", str(connection.fileno())]
    return subprocess.Popen(
        command,
        stdin=subprocess.DEVNULL,
        pass_fds=inherited,
        start_new_session=True,
        env=os.environ | SINGLE_THREADED,
    )


def _wait(process: subprocess.Popen[bytes], channel: Channel) -> None:
    """Passes signals on to the job until it ends, and raises its failure if it has one."""
    received: list[int] = []

    def pass_on(number: int) -> None:
        received.append(number)
        process.send_signal(number)

    with handling(STOP_SIGNALS if threading.current_thread() is threading.main_thread() else (), pass_on):
        while not (ending := channel.receive(60)) and not channel.closed:
            pass
        status = process.wait()
    if received:
        signal.raise_signal(received[0])
    if isinstance(ending, Termination):
        raise ending.exception()
    if status != 0 and not received and status - 128 not in STOP_SIGNALS:
        raise Termination(status=status, error=f"the job's supervisor {describe_exit(status)}").exception()
