"""Calls over ZeroMQ: how the ranks of a generation find each other, and how an answer finds its call."""

import os
import threading
from concurrent.futures import Future
from functools import partial
from itertools import count

import numpy as np
import zmq

from ps_trainer.errors import Failure
from ps_trainer.wire.addresses import with_port
from ps_trainer.wire.codec import TAG
from ps_trainer.wire.messages import Arrive
from ps_trainer.wire.secret import Secret
from ps_trainer.wire.transport import Transport, TransportError
from ps_trainer.wire.zeromq.curve import Curve
from ps_trainer.wire.zeromq.router import Router


class ZeroMq(Transport):
    """Each generation has a new socket. A rank connects to another when it first calls it."""

    _calls: "_Calls"

    def __init__(
        self, rank: int, timeout: float, address: str, folder: str | None = None, secret: Secret | None = None
    ) -> None:
        """With a `folder`, the ranks use Unix sockets in it, and ignore addresses and ports."""
        super().__init__(rank)
        self._timeout, self._address, self._folder = timeout, address, folder
        self._context = zmq.Context()
        self._curve = Curve(self._context, secret) if secret else None
        self._endpoints: list[str] = []  # by rank

    def listen(self, host: str) -> int:
        endpoint = self._open(host)
        return 0 if self._folder else int(endpoint.rpartition(":")[2])

    def _connect(self, host: str, port: int, size: int) -> None:
        if self.rank == 0:
            self._endpoints = self._gather(size)
            return
        self._endpoints, own = [self._endpoint(0, host, port)], self._open(self._address)
        self._calls.start()
        self._endpoints = self.call(0, Arrive(self.rank, own), self._timeout).answer()

    def _send(self, peer: int, packet: np.ndarray, timeout: float | None, reply: Future) -> None:
        if peer >= len(self._endpoints):
            raise TransportError(f"rank {peer} has not joined")
        self._calls.send(os.fsencode(self._endpoints[peer]), packet, timeout, reply)

    def _endpoint(self, rank: int, host: str, port: int | str) -> str:
        return f"ipc://{self._folder}/{rank}" if self._folder else f"tcp://{with_port(host, port)}"

    def _open(self, host: str) -> str:
        if hasattr(self, "_calls"):
            self._calls.close()
        endpoint = self._endpoint(self.rank, host, "*")
        try:
            router = Router(self._context, endpoint, self._curve)
        except zmq.ZMQError as error:
            raise Failure(f"cannot listen at {endpoint} ({os.strerror(error.errno or 0)})") from None
        self._calls = _Calls(router, self)
        return router.endpoint

    def _gather(self, size: int) -> list[str]:
        """Answers each rank's `Arrive` once all have sent one."""
        arrived, everyone, lock = {0: self._calls.router.endpoint}, Future[list[str]](), threading.Lock()

        def on_arrival(arrival: Arrive) -> Future:
            with lock:
                arrived.setdefault(arrival.rank, arrival.endpoint)
                if len(arrived) == size and not everyone.done():
                    everyone.set_result([arrived[rank] for rank in range(size)])
            return everyone

        self.serve({Arrive: on_arrival})
        on_arrival(Arrive(0, arrived[0]))
        self._calls.start()
        try:
            return everyone.result(self._timeout)
        except TimeoutError:
            missing = f"{size - len(arrived)} of {size} processes"
            raise TransportError(f"{missing} did not join within {self._timeout:g} seconds") from None


class _Calls:
    """The calls of one generation, in both directions. A request and its answer have the same tag."""

    def __init__(self, router: Router, transport: Transport) -> None:
        self.router, self._transport, self._tags = router, transport, count()
        self._awaited: dict[int, tuple[bytes, Future]] = {}  # by tag; whoever removes one completes it
        self._lost, self._is_closed = set[bytes](), False

    def start(self) -> None:
        self.router.start(self._on_packet, self._on_loss)

    def send(self, peer: bytes, packet: np.ndarray, timeout: float | None, reply: Future) -> None:
        tag = next(self._tags)
        self._awaited[tag] = peer, reply
        if self._is_closed or peer in self._lost:
            self._fail(tag, "is not connected")
            return
        if timeout:
            timer = threading.Timer(timeout, self._fail, (tag, f"did not answer within {timeout:g} seconds"))
            timer.daemon = True
            timer.start()
            reply.add_done_callback(lambda _: timer.cancel())
        TAG.pack_into(packet.data, 0, tag)
        self.router.send(peer, packet, connect=True)

    def close(self) -> None:
        self._is_closed = True
        self.router.close()
        for tag in self._awaited.copy():
            self._fail(tag, "did not answer before the generation ended")

    def _on_packet(self, peer: bytes, packet: np.ndarray) -> None:
        """An answer comes on a connection that this process made, and a request on any other."""
        if len(packet) < TAG.size:
            return
        (tag,) = TAG.unpack_from(packet.data)
        if not self.router.has_connected_to(peer):
            self._transport.receive(packet, partial(self._answer, peer, tag))
        elif awaited := self._awaited.pop(tag, None):
            awaited[1].set_result(packet)

    def _answer(self, peer: bytes, tag: int, packet: np.ndarray) -> None:
        TAG.pack_into(packet.data, 0, tag)
        self.router.send(peer, packet)

    def _on_loss(self, peer: bytes) -> None:
        self._lost.add(peer)
        for tag, (called, _) in self._awaited.copy().items():
            if called == peer:
                self._fail(tag, "closed or refused the connection, or was cut off")

    def _fail(self, tag: int, reason: str) -> None:
        if awaited := self._awaited.pop(tag, None):
            peer, reply = awaited
            reply.set_exception(TransportError(f"the process at {os.fsdecode(peer)} {reason}"))
