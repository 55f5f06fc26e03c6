"""JSON lines over a socket: how supervisors talk to each other and to their roles."""

import json
import selectors
import socket
import time
from collections import deque
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

Message = dict[str, Any]
"""It has a `kind`, and whatever fields that kind needs."""

LONGEST_LINE = 1 << 22


def readable(sources: Iterable[Any], seconds: float) -> list[Any]:
    """Waits for input on anything that has a `fileno`. Unlike epoll, poll shares no state with a fork."""
    with selectors.PollSelector() as selector:
        for source in sources:
            selector.register(source, selectors.EVENT_READ)
        return [key.fileobj for key, _ in selector.select(seconds)]


class Channel:
    """One end of a connection. A broken one shows in `closed` after a read; sending never raises."""

    def __init__(self, connection: socket.socket) -> None:
        self.socket = connection
        self.inbox: deque[Message] = deque()
        self.closed = False
        self._unfinished = b""

    def fileno(self) -> int:
        return self.socket.fileno()

    def send(self, kind: str, **fields: Any) -> None:
        with suppress(OSError):
            self.socket.sendall(json.dumps({"kind": kind, **fields}).encode() + b"\n")

    def read(self) -> None:
        """Moves what has arrived into `inbox`. Anything but messages counts as a broken connection."""
        try:
            chunk = self.socket.recv(1 << 16)
        except TimeoutError:
            return
        except OSError:
            chunk = b""
        *lines, self._unfinished = (self._unfinished + chunk).split(b"\n")
        self.closed = not chunk or len(self._unfinished) > LONGEST_LINE
        for line in lines:
            try:
                message = json.loads(line)
            except (ValueError, RecursionError):
                message = None
            if not isinstance(message, dict) or "kind" not in message:
                self.closed = True
                return
            self.inbox.append(message)

    def receive(self, seconds: float) -> Message | None:
        """The next message, or None if the connection broke or none came in time."""
        deadline = time.monotonic() + seconds
        usual = self.socket.gettimeout()
        while not self.inbox and not self.closed and (left := deadline - time.monotonic()) > 0:
            self.socket.settimeout(left)
            self.read()
        self.socket.settimeout(usual)
        return self.inbox.popleft() if self.inbox else None

    def close(self) -> None:
        self.closed = True
        self.socket.close()
