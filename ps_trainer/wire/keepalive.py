"""Keeps firewalls and NATs from forgetting idle TCP connections, and ends those that they have forgotten.

Calls have no timeout, so one on a forgotten connection would wait for ever. TensorPipe, gloo and NCCL have no
keepalive option and connect whenever they like, so a thread sets it on every TCP socket of the process.
The peer's kernel answers the probes, however busy its process is.
"""

import math
import os
import socket
import threading
import time
from contextlib import suppress

_LONGEST_INTERVAL = 10  # in seconds
_MOST_SECONDS = 127 * _LONGEST_INTERVAL  # Linux sends at most 127 probes


def keep_alive(connection: socket.socket, seconds: float = _MOST_SECONDS) -> None:
    """Probes the connection while it is idle, and ends it when the probes go unanswered for `seconds`."""
    interval = _interval(seconds)
    is_on = connection.getsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE)
    if is_on and connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE) <= interval:
        return  # setting it again would send the next probe early
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPCNT, math.ceil(seconds / interval))
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, interval)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, interval)


def watch_connections(seconds: float) -> None:
    """From now on, a connection of this process ends when the other host does not answer for `seconds`."""
    threading.Thread(
        target=_watch, args=(min(seconds, _MOST_SECONDS),), name="keepalive", daemon=True
    ).start()


def _watch(seconds: float) -> None:
    while True:
        with suppress(OSError):  # the process may be out of descriptors for a moment
            for name in os.listdir("/proc/self/fd"):
                with suppress(OSError):  # it is no TCP socket, or has just been closed
                    _set_options(int(name), seconds)
        time.sleep(_interval(seconds))


def _set_options(descriptor: int, seconds: float) -> None:
    # With SOCK_NONBLOCK, Python leaves the socket's mode as it is, even if there is a default timeout.
    connection = socket.socket(type=socket.SOCK_STREAM | socket.SOCK_NONBLOCK, fileno=descriptor)
    try:
        _state, _, retransmits = connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 3)
        keep_alive(connection, seconds)
        # Linux sends no probes while data are unacknowledged, and resends those for a quarter of an hour.
        # The user timeout cuts that short. Left on, it would also drop a peer that is too busy to read.
        milliseconds = math.ceil(1000 * seconds) if retransmits else 0
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, milliseconds)
    finally:
        connection.detach()


def _interval(seconds: float) -> int:
    return min(_LONGEST_INTERVAL, math.ceil(seconds / 4))
