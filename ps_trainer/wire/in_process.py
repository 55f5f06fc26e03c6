"""A transport between objects of one process, for `check` and tests. Handlers run in the caller's thread."""

from collections.abc import Callable
from concurrent.futures import Future

import numpy as np

from ps_trainer.wire.transport import Call, Transport


class InProcess(Transport):
    def __init__(self, rank: int, peers: dict[int, Transport]) -> None:
        """All ranks of a job are given the same `peers`, and add themselves to it."""
        super().__init__(rank)
        self._peers = peers
        peers[rank] = self

    def listen(self, host: str) -> int:
        return 0

    def _connect(self, host: str, port: int) -> None:
        """The peers can be called from the start."""

    def _send(self, peer: int, packet: np.ndarray, timeout: float | None) -> "LocalCall":
        call = LocalCall(packet)
        self._peers[peer].receive(packet, call.future.set_result)
        return call


class LocalCall(Call):
    def __init__(self, request: np.ndarray) -> None:
        super().__init__(request)
        self.future: Future[np.ndarray] = Future()

    def when_done(self, callback: Callable[[Call], None]) -> None:
        self.future.add_done_callback(lambda _: callback(self))

    def wait(self) -> np.ndarray:
        return self.future.result()
