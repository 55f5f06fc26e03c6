"""The other processes as the pass loop sees them: it forms each generation, and sends them requests."""

import logging
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from contextlib import ExitStack
from pkgutil import resolve_name
from typing import Any, Protocol

import numpy as np

from passes.execution.dense_placement import OnServers, cut
from ps_trainer import progress
from ps_trainer.config import Config
from ps_trainer.monitor.live.monitor import Monitor
from ps_trainer.strategies import STRATEGIES
from ps_trainer.wire.messages import DenseSlice, Hello, Rehearse, ReplaceDense, Work
from ps_trainer.wire.transport import Call, Transport, TransportError

log = logging.getLogger("ps_trainer")


class SupervisorLink(Protocol):
    """What server 0 needs of the process that started it."""

    @property
    def address(self) -> str: ...
    @property
    def stopping(self) -> threading.Event: ...
    @property
    def workers(self) -> list[int]: ...
    @property
    def is_outdated(self) -> bool: ...
    def next_generation(self) -> tuple[int, list[str], str | None]: ...
    def announce(self, generation: int, port: int) -> None: ...
    def joined(self) -> None: ...
    def lost(self, reason: str) -> None: ...
    def committed(self) -> None: ...


class Cluster:
    """This process is rank 0, which is server 0. The number of `workers` may change with each generation."""

    def __init__(
        self, config: Config, transport: Transport, supervisor: SupervisorLink, monitor: Monitor
    ) -> None:
        settings, self.strategy = config.cluster, STRATEGIES[config.train.strategy]
        self.servers, self.workers = settings.servers, settings.workers
        self.supervisor, self._transport, self._monitor = supervisor, transport, monitor
        placement: type[OnServers] = resolve_name(self.strategy.dense.placement)
        self.dense = placement(transport, self.servers, supervisor.address)
        self._timeout = settings.timeout_seconds
        self._started: list[Future] = []

    def form(self, after: TransportError | None = None) -> None:
        """Returns when all processes have joined a new generation.

        If the supervisor decides to replace the servers too, it kills this process while it waits here.
        """
        while True:
            if after:
                self.supervisor.lost(str(after))
            with progress.waiting():  # joining closes the connections, which would lose these pending answers
                wait(self._started)
            try:
                return self._join(self._next_generation())
            except TransportError as error:
                after = error

    def _next_generation(self) -> int:
        """Waits for a generation that has all the hosts that it needs, and returns its number."""
        with ExitStack() as waits:
            while True:
                generation, causes, missing = self.supervisor.next_generation()
                for cause in causes:
                    headline, _, stack = cause.partition("\n")
                    self._monitor.event("restart", headline, None)
                    if stack:
                        log.warning("it was here:\n%s", stack)
                waits.close()
                if not missing:
                    return generation
                waits.enter_context(self._monitor.interrupted(missing))

    def ask_servers(self, request: object) -> list[Any]:
        return self.ask_each_server([request] * self.servers)

    def ask_each_server(self, requests: Sequence[object]) -> list[Any]:
        """Waits for all servers even if one fails, so that none is still busy when it is next asked."""
        calls = [self._transport.call(rank, request) for rank, request in enumerate(requests) if rank]
        try:
            own = self._transport.ask_self(requests[0])
        finally:
            with progress.waiting():
                wait([call.reply for call in calls])
        return [own, *(call.answer() for call in calls)]

    def start_on_servers(self, request: object) -> Callable[[], list[Any]]:
        """Sends a request whose handler returns a Future. Returns a function that awaits the answers.

        Any thread may call that function.
        """
        calls = [self._transport.call(rank, request) for rank in range(1, self.servers)]
        own = self._transport.ask_self(request)
        self._started = replies = [call.reply for call in calls]

        def answers() -> list[Any]:
            with progress.waiting():
                wait([own, *replies])
            return [own.result(), *(call.answer() for call in calls)]

        return answers

    def ask_holders(self, request: object) -> list[Any]:
        """Asks every holder of weights. The answers start with those of the dense net's holders."""
        calls = self.dense.ask_workers(request)
        from_servers = self.ask_servers(request)
        return [*(call.answer() for call in calls), *from_servers]

    def replace_dense(self, whole: DenseSlice, offsets: np.ndarray, steps: int) -> None:
        of_servers, _ = self.dense.load(whole, offsets, steps, self.workers)
        self.ask_each_server([ReplaceDense(each) for each in cut(of_servers, self.servers)])

    def start_work(self, worker: int, work: Work | Rehearse) -> Call:
        return self._transport.call(self.servers + worker, work)

    def _join(self, generation: int) -> None:
        transport, address = self._transport, self.supervisor.address
        port = transport.listen(address)
        self.supervisor.announce(generation, port)
        roles = [("server", n) for n in range(self.servers)]
        roles += [("worker", n) for n in self.supervisor.workers]
        self.workers = len(roles) - self.servers
        transport.join(generation, address, port, len(roles))
        calls = [transport.call(rank, Hello(), self._timeout) for rank in range(1, len(roles))]
        identities = [transport.ask_self(Hello()), *(call.answer() for call in calls)]
        self.supervisor.joined()
        self._monitor.processes(
            [
                {"role": role, "index": index, "host": host, "pid": pid}
                for (role, index), (host, pid) in zip(roles, identities, strict=True)
            ]
        )
