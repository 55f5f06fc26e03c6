"""Accepts connections on rank 0's listening socket, and reads each one's request to join."""

import socket
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from ps_trainer.launch.channel import Channel, between_ranks
from ps_trainer.launch.rendezvous import tls
from ps_trainer.launch.rendezvous.messages import JoinRequest
from ps_trainer.wire.secret import Secret

MOST_UNKNOWN_CONNECTIONS = 256


class Acceptor:
    """Never blocks: anything may connect to the port, and a silent client must not hold up the ranks."""

    def __init__(self, listener: socket.socket, token: str, secret: Secret | None, size: int) -> None:
        listener.setblocking(False)
        self._token, self._secret, self._most_sources = token, secret, size + MOST_UNKNOWN_CONNECTIONS
        self.sources: list[Any] = [listener]
        """The listener, then each unidentified connection: a socket until its first byte, then a Channel."""

    def arrivals(self, ready: list[Any]) -> Iterator[tuple[JoinRequest, Channel]]:
        """Reads those of `sources` that are ready, and yields the ranks of this job that ask to join."""
        listener, *unknown = self.sources or [None]
        for source in filter(ready.__contains__, unknown):
            channel = source if isinstance(source, Channel) else self._channel_for(source)
            self.sources[self.sources.index(source)] = channel
            if (request := channel.receive(0)) or channel.closed:
                self.sources.remove(channel)
                if isinstance(request, JoinRequest) and self._admits(request, channel):
                    yield request, channel
                else:
                    channel.close()
        if listener in ready:
            with suppress(OSError):
                self.sources.append(between_ranks(listener.accept()[0]))
        if len(self.sources) > self._most_sources:
            self.sources.pop(1).close()

    def close(self) -> None:
        for source in self.sources:
            source.close()
        self.sources.clear()

    def _channel_for(self, connection: socket.socket) -> Channel:
        """Uses TLS only if the client does, so that a rank that lacks the secret can read its refusal."""
        with suppress(OSError):
            if connection.recv(1, socket.MSG_PEEK) == tls.FIRST_BYTE:
                if self._secret:
                    return tls.TlsChannel(connection, self._secret, accepted=True)
                channel = Channel(connection)
                channel.read()  # closing a socket with unread bytes would reset it, and lose the answer
                channel.send(tls.RANK_0_HAS_NO_SECRET)
                channel.closed = True
                return channel
        return Channel(connection)

    def _admits(self, request: JoinRequest, channel: Channel) -> bool:
        if self._secret and not isinstance(channel, tls.TlsChannel):
            channel.send(tls.ONLY_RANK_0_HAS_A_SECRET)
            return False
        return request.token == self._token
