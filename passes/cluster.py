"""The other processes as the pass loop sees them: forming a generation, and asking all of them at once."""

import threading
from collections.abc import Mapping, Sequence
from queue import SimpleQueue
from typing import Any, Protocol

from ps_trainer.config.cluster import ClusterSettings
from ps_trainer.monitor.live.monitor import Monitor
from ps_trainer.wire import transport
from ps_trainer.wire.messages import Hello
from ps_trainer.wire.transport import Call, TransportError


class Supervisor(Protocol):
    """What server 0 needs of the process that started it."""

    @property
    def address(self) -> str: ...
    @property
    def stopping(self) -> threading.Event: ...
    def next_generation(self) -> tuple[int, str | None]: ...
    def announce(self, generation: int, port: int) -> None: ...
    def joined(self) -> None: ...
    def lost(self, reason: str) -> None: ...
    def committed(self) -> None: ...


class Cluster:
    """Servers are the first ranks, and this process is rank 0."""

    def __init__(self, settings: ClusterSettings, supervisor: Supervisor, monitor: Monitor) -> None:
        self.servers, self.workers = settings.servers, settings.workers
        self.supervisor, self._monitor = supervisor, monitor
        self._timeout = settings.timeout_seconds

    def form(self, after: TransportError | None = None) -> None:
        """Returns when everybody has joined a new generation. If servers are to be replaced, never."""
        while True:
            if after:
                self.supervisor.lost(str(after))
            generation, cause = self.supervisor.next_generation()
            if cause:
                self._monitor.event("restart", cause, None)
            try:
                return self._join(generation)
            except TransportError as error:
                after = error

    def ask_servers(self, request: object) -> list[Any]:
        return self.ask_each_server([request] * self.servers)

    def ask_each_server(self, requests: Sequence[object]) -> list[Any]:
        """Waits for all of them even if one fails, so that none is still busy with this when asked again."""
        calls = [Call(rank, request) for rank, request in enumerate(requests) if rank]
        try:
            own = transport.ask_self(requests[0])
        finally:
            for call in calls:
                call.wait()
        return [own, *(call.answer() for call in calls)]

    def ask_workers(self, requests: Mapping[int, object]) -> dict[int, Any]:
        """Raises the first failure at once, since the other workers may be waiting for the failed one."""
        workers = {Call(self.servers + worker, request): worker for worker, request in requests.items()}
        done: SimpleQueue[Call] = SimpleQueue()
        for call in workers:
            call.when_done(done.put)
        return {workers[call]: call.answer() for call in (done.get() for _ in workers)}

    def _join(self, generation: int) -> None:
        address, size = self.supervisor.address, self.servers + self.workers
        self._store = transport.host_store(address, self._timeout)
        self.supervisor.announce(generation, self._store.port)
        transport.join(0, size, address, self._store.port, self._timeout)
        calls = [Call(rank, Hello(), self._timeout) for rank in range(1, size)]
        identities = [transport.ask_self(Hello()), *(call.answer() for call in calls)]
        self.supervisor.joined()
        roles = [("server", n) for n in range(self.servers)] + [("worker", n) for n in range(self.workers)]
        self._monitor.processes(
            [
                {"role": role, "index": index, **identity._asdict()}
                for (role, index), identity in zip(roles, identities, strict=True)
            ]
        )
