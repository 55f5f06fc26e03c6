"""The port at which rank 0 receives the other ranks."""

import socket
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from ps_trainer.launch.channel import Channel
from ps_trainer.launch.rendezvous.messages import JoinRequest

MOST_UNKNOWN_CONNECTIONS = 256


class Door:
    """Anything may connect to the port, so a connection that stays silent must not hold up the others."""

    def __init__(self, listener: socket.socket, token: str, size: int) -> None:
        listener.setblocking(False)
        self._token, self._most_sources = token, size + MOST_UNKNOWN_CONNECTIONS
        self.sources: list[Any] = [listener]  # followed by the connections that have not said who they are

    def arrivals(self, ready: list[Any]) -> Iterator[tuple[JoinRequest, Channel]]:
        """Reads those of `sources` that are ready, and yields the ranks of this job that ask to join."""
        listener, *unknown = self.sources or [None]
        for channel in unknown:
            request = channel.receive(0) if channel in ready else None
            if request or channel.closed:
                self.sources.remove(channel)
                if isinstance(request, JoinRequest) and request.token == self._token:
                    yield request, channel
                else:
                    channel.close()
        if listener in ready:
            with suppress(OSError):
                self.sources.append(Channel.over_tcp(listener.accept()[0]))
        if len(self.sources) > self._most_sources:
            self.sources.pop(1).close()

    def close(self) -> None:
        for source in self.sources:
            source.close()
        self.sources.clear()
