"""One ROUTER socket, on which any thread may send, and from which a few threads receive.

A ZeroMQ socket is not thread-safe, so a lock guards it, and nothing waits under that lock. A packet
is sent by the thread that has it and handled by the thread that reads it, so no packet changes threads.
"""

import os
import select
import threading
import weakref
from collections.abc import Callable

import numpy as np
import zmq
from zmq.utils.monitor import recv_monitor_message

from ps_trainer.wire.zeromq.curve import Curve

_THREADS = 4
_COPIED_BYTES = 256 << 10  # smaller packets are copied, which is cheaper than zero-copy's bookkeeping
_EVENTS, _READABLE, _MORE = int(zmq.EVENTS), int(zmq.POLLIN), int(zmq.SNDMORE)  # enums are slow


class Router:
    """A peer is named by its endpoint if this socket connects to it, and otherwise by ZeroMQ."""

    def __init__(self, context: zmq.Context, endpoint: str, curve: Curve | None) -> None:
        """Listens at `endpoint`, but reads nothing before `start`."""
        self._lock, self._connected = threading.Lock(), set[bytes]()
        socket = self._socket = context.socket(zmq.ROUTER, copy_threshold=_COPIED_BYTES)
        socket.sndhwm = socket.rcvhwm = 0  # a full queue would drop packets, and callers bound it anyway
        socket.linger, socket.backlog = 0, 4096
        socket.reconnect_ivl = -1  # never reconnect: a broken connection has lost calls
        socket.ipv6 = "[" in endpoint
        socket.zap_domain = b"ps-trainer"  # also turns off ZMTP 1.0, which accepts almost any bytes
        self._monitor = socket.get_monitor_socket(
            zmq.EVENT_DISCONNECTED | zmq.EVENT_CLOSED | zmq.EVENT_MONITOR_STOPPED,
            f"inproc://monitor-{os.urandom(8).hex()}",
        )
        if curve:
            curve.prepare_to_listen(socket)
        socket.bind(endpoint)
        self.endpoint = socket.get_string(zmq.LAST_ENDPOINT)
        if curve:
            curve.prepare_to_connect(socket)
        # Edge-triggered polling wakes only one of the waiting threads.
        self._alarm, self._epoll = os.eventfd(0), select.epoll()
        weakref.finalize(self, os.close, self._alarm).atexit = False
        for descriptor in (socket.fileno(), self._alarm):
            self._epoll.register(descriptor, select.EPOLLIN | select.EPOLLET)

    def start(self, on_packet: Callable[[bytes, np.ndarray], None], on_loss: Callable[[bytes], None]) -> None:
        """Both get a peer's name. `on_loss` is called when a connection to it has broken or was refused."""
        threading.Thread(target=self._watch, args=(on_loss,), name="zmq monitor", daemon=True).start()
        for _ in range(_THREADS):
            threading.Thread(target=self._receive, args=(on_packet,), name="zmq", daemon=True).start()
        os.eventfd_write(self._alarm, 1)

    def has_connected_to(self, peer: bytes) -> bool:
        return peer in self._connected

    def send(self, peer: bytes, packet: np.ndarray, *, connect: bool = False) -> None:
        """Never waits. The packet must not change any more, and is dropped if the peer is gone."""
        with self._lock:
            socket = self._socket
            if socket.closed:
                return
            if connect and peer not in self._connected:
                self._connected.add(peer)
                socket.connect_routing_id, socket.ipv6 = peer, b"[" in peer
                socket.connect(os.fsdecode(peer))
            socket.send(peer, _MORE)
            socket.send(packet, copy=False)
            self._wake_if_readable()

    def close(self) -> None:
        with self._lock:
            self._socket.close()
        os.eventfd_write(self._alarm, 1)

    def _wake_if_readable(self) -> None:
        """Must follow each use of the socket, which may have consumed the signal on its descriptor."""
        if self._is_readable():
            os.eventfd_write(self._alarm, 1)

    def _is_readable(self) -> bool:
        return bool(self._socket.get(_EVENTS) & _READABLE)

    def _receive(self, on_packet: Callable[[bytes, np.ndarray], None]) -> None:
        socket = self._socket
        while True:
            self._epoll.poll()
            with self._lock:
                if socket.closed:
                    return os.eventfd_write(self._alarm, 1)  # wakes the next thread, so that it ends too
                if not self._is_readable():
                    continue
                peer, frame = socket.recv(), socket.recv(copy=False)
                while frame.more:  # no process of ours sends more frames
                    frame = socket.recv(copy=False)
                self._wake_if_readable()
            on_packet(peer, np.frombuffer(frame, np.uint8))
            del frame  # frees a possibly large buffer before the next wait

    def _watch(self, on_loss: Callable[[bytes], None]) -> None:
        with self._monitor:
            while (event := recv_monitor_message(self._monitor))["event"] != zmq.EVENT_MONITOR_STOPPED:
                if event["endpoint"] in self._connected:
                    on_loss(event["endpoint"])
