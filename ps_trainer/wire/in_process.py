"""A transport between objects of one process, for `check` and tests. Handlers run in the caller's thread."""

from concurrent.futures import Future

import numpy as np

from ps_trainer.wire.transport import Transport


class InProcess(Transport):
    def __init__(self, rank: int, peers: dict[int, Transport]) -> None:
        """All ranks of a job are given the same `peers`, and add themselves to it."""
        super().__init__(rank)
        self._peers = peers
        peers[rank] = self

    def listen(self, host: str) -> int:
        return 0

    def _connect(self, host: str, port: int, size: int) -> None:
        """The peers can be called from the start."""

    def _send(self, peer: int, packet: np.ndarray, timeout: float | None, reply: Future) -> None:
        self._peers[peer].receive(packet, reply.set_result)
