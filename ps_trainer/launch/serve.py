"""Starts and stops the processes of `ps-trainer serve`: a loader, and a scorer for each core."""

import gc
import logging
import multiprocessing
import os
import resource
import signal
import socket
import sys
import threading
from collections.abc import Callable
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

from ps_trainer.errors import Failure, UserError
from ps_trainer.launch.allocator import keep_freed_memory
from ps_trainer.launch.children import describe_exit
from ps_trainer.launch.signals import STOP_SIGNALS
from ps_trainer.serving.dumps import memory_at
from ps_trainer.serving.http import open_inference
from ps_trainer.serving.http.loader import run_loader
from ps_trainer.serving.http.metrics import ServerMetrics
from ps_trainer.serving.http.scorer import DRAIN_SECONDS, run_scorer
from ps_trainer.table.system.memory import SharedPages

log = logging.getLogger("ps_trainer")


def serve(
    output: str, host: str, port: int, name: str, token: bytes | None, scorers: int, spill_path: Path | None
) -> int:
    """Serves until a signal, and returns the exit status. If one process dies, all stop."""
    memory = memory_at(spill_path, "--spill-path", SharedPages)
    listeners, metrics = _listen(host, port, scorers), ServerMetrics(scorers)
    logging.basicConfig(format="%(asctime)s %(message)s", datefmt="%Y-%m-%d %H:%M:%S")
    log.setLevel(logging.INFO)
    host, port = listeners[0].getsockname()[:2]
    log.info("listening on http://%s:%d", f"[{host}]" if ":" in host else host, port)
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    keep_freed_memory(32)
    open_inference.warm_up()
    gc.freeze()  # or collections would pause requests, and copy the pages that the processes share

    # Only this thread takes signals, and only when it asks for them, so none is lost while it forks.
    awaited = {*STOP_SIGNALS, signal.SIGCHLD}
    signal.pthread_sigmask(signal.SIG_BLOCK, awaited)
    pipes = [multiprocessing.Pipe() for _ in listeners]
    children = [
        _fork(f"scorer {number}", listeners, run_scorer, number, listener, pipe[1], metrics, name, token)
        for number, (listener, pipe) in enumerate(zip(listeners, pipes, strict=True))
    ]
    children.append(
        _fork("the loader", listeners, run_loader, output, memory, [pipe[0] for pipe in pipes], metrics)
    )
    for listener in listeners:
        listener.close()
    while (number := signal.sigwait(awaited)) == signal.SIGCHLD:
        if ended := [child for child in children if not child.is_alive()]:
            break
    log.info("stopping")
    _stop(children)
    if number != signal.SIGCHLD:
        return 128 + number
    if ended[0].exitcode == UserError.exit_status:  # it has printed the cause
        return UserError.exit_status
    raise Failure(f"{ended[0].name} {describe_exit(ended[0].exitcode or 0)}")


def _listen(host: str, port: int, count: int) -> list[socket.socket]:
    """A socket for each scorer, over which the kernel spreads the connections."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        # Without the trial, a second server would share the port with the first unnoticed.
        with socket.create_server((host, port), family=family) as trial:
            address = trial.getsockname()
        return [socket.create_server(address, family=family, reuse_port=True) for _ in range(count)]
    except OSError as error:
        cause = (error.strerror or str(error)).partition(" (while")[0]
        raise UserError(
            f"cannot listen on {host} port {port}: {cause}. Choose a free --port, and a local --host"
        ) from None


def _fork(name: str, listeners: list[socket.socket], run: Callable[..., None], *arguments: Any) -> Any:
    def main() -> None:
        for listener in listeners:
            if listener not in arguments:  # or it would go on taking connections after its scorer closed it
                listener.close()
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_SETMASK, ())
        threading.Thread(target=_end_with_parent, daemon=True).start()
        try:
            run(*arguments)
        except Failure as failure:
            print(f"error: {failure}", file=sys.stderr)
            sys.exit(failure.exit_status)

    child = multiprocessing.get_context("fork").Process(target=main, name=name)
    child.start()
    return child


def _end_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent
    wait([parent.sentinel])
    os.kill(os.getpid(), signal.SIGTERM)


def _stop(children: list[Any]) -> None:
    for child in children:
        child.terminate()
    for child in children:
        child.join(DRAIN_SECONDS + 5)
        child.kill()
