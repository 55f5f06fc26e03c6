"""Starts and stops the processes of `ps-trainer serve`: a loader, and a scorer for each core."""

import gc
import logging
import multiprocessing
import resource
import signal
import socket
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from ps_trainer.errors import Failure, UserError
from ps_trainer.launch.allocator import keep_freed_memory
from ps_trainer.launch.channel import Channel, Termination
from ps_trainer.launch.children import Children
from ps_trainer.serving.dumps import memory_at
from ps_trainer.serving.http import open_inference
from ps_trainer.serving.http.app import ServeOptions
from ps_trainer.serving.http.connections import DRAIN_SECONDS
from ps_trainer.serving.http.loader import run_loader
from ps_trainer.serving.http.metrics import ServerMetrics
from ps_trainer.serving.http.scorer import run_scorer
from ps_trainer.table.system.memory import SharedPages

log = logging.getLogger("ps_trainer")


def serve(
    output: str, host: str, port: int, options: ServeOptions, scorers: int, spill_path: Path | None
) -> int:
    """Serves until a signal, and returns the exit status. Raises if one of the processes dies."""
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
    gc.freeze()  # otherwise garbage collection would pause requests, and copy the shared pages

    pipes = [multiprocessing.Pipe() for _ in listeners]
    with Children[str]() as children:
        for number, (listener, (_, loader)) in enumerate(zip(listeners, pipes, strict=True)):
            scorer = partial(run_scorer, number, listener, loader, metrics, options)
            _start(children, f"scorer {number}", scorer, unused=listeners[number + 1 :])
            listener.close()
        _start(
            children,
            "the loader",
            partial(run_loader, output, options.items, memory, [end for end, _ in pipes], metrics),
        )
        try:
            return 128 + _wait_for_stop_signal(children)
        finally:
            log.info("stopping")
            _drain(children)


def _listen(host: str, port: int, count: int) -> list[socket.socket]:
    """A socket for each scorer, over which the kernel spreads the connections."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        # A first bind without SO_REUSEPORT fails if another server has the port, instead of sharing it.
        with socket.create_server((host, port), family=family) as trial:
            address = trial.getsockname()
        return [socket.create_server(address, family=family, reuse_port=True) for _ in range(count)]
    except OSError as error:
        cause = (error.strerror or str(error)).partition(" (while")[0]
        raise UserError(
            f"cannot listen on {host} port {port}: {cause}. Choose a free --port, and a local --host"
        ) from None


def _start(
    children: Children[str], name: str, run: Callable[[], None], unused: Sequence[socket.socket] = ()
) -> None:
    def main(parent: Channel) -> None:
        for listener in unused:  # an inherited copy would keep accepting after its scorer has closed it
            listener.close()
        try:
            run()
        except Exception as error:
            parent.send(Termination.of(error, name))

    children.start(name, main, ignores_sigterm=False)


def _wait_for_stop_signal(children: Children[str]) -> int:
    """Returns the signal's number, or raises the failure of the first child that ends."""
    while not (stop_signals := children.wait(1.0)[1]):
        for name, child in children.items():
            if child.has_ended():
                if isinstance(ending := child.channel.receive(0), Termination):
                    raise ending.exception()
                raise Failure(f"{name} {children.pop(name).end()}")
    return stop_signals[0]


def _drain(children: Children[str]) -> None:
    """Gives the scorers time to answer the requests in flight."""
    children.signal(signal.SIGTERM)
    deadline = time.monotonic() + DRAIN_SECONDS + 5
    for child in children.values():
        while child.channel.receive(deadline - time.monotonic()):  # None once the child has exited
            pass
