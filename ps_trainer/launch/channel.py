"""Typed messages over a socket, one JSON object a line: how supervisors talk to each other and to roles."""

import json
import socket
import time
import traceback
from collections import deque
from collections.abc import Iterable
from contextlib import suppress
from multiprocessing.connection import wait
from typing import Self, Union

import msgspec

from ps_trainer import variables
from ps_trainer.errors import Failure, UserError
from ps_trainer.storage import mask
from ps_trainer.wire.keepalive import keep_alive

LONGEST_LINE = 1 << 22
SEND_SECONDS = 5.0


class Message(msgspec.Struct, tag=True, tag_field="kind"):
    """Each direct subclass is one kind of message. Its fields are checked against their types on arrival."""


class Done(Message):
    """The reply to a step that succeeded and has no result."""


class Termination(Message):
    """How a job or one of its steps ended. An exception reaches another process in this form."""

    status: int
    error: str | None = None
    lost_rank: int | None = None
    """The rank whose loss ended the job, if that was the cause."""

    @classmethod
    def of(cls, exception: BaseException, who: str) -> Self:
        if isinstance(exception, Failure):
            return cls(status=exception.exit_status, error=variables.hide(str(exception)))
        details = "".join(traceback.format_exception(exception)).rstrip()
        return cls(status=1, error=f"{who} failed:\n{mask(details)}")

    def exception(self) -> Failure:
        return (UserError if self.status == UserError.exit_status else Failure)(self.error)


class Channel:
    """One end of a connection. Sending never raises; a broken connection shows in `closed` after a read."""

    def __init__(self, connection: socket.socket) -> None:
        self.socket = connection
        self.inbox: deque[Message] = deque()
        self.closed = False
        self._partial_line = b""

    def fileno(self) -> int:
        return self.socket.fileno()

    def send(self, message: Message) -> None:
        broadcast([self], message)

    def write(self, lines: bytes) -> None:
        with suppress(OSError):
            self.socket.sendall(lines)

    def read(self) -> None:
        """Moves what has arrived into `inbox`. A line that is no message counts as a broken connection."""
        try:
            chunk = self.socket.recv(1 << 16)
            *lines, self._partial_line = (self._partial_line + self._unwrap(chunk)).split(b"\n")
            self.closed = not chunk or len(self._partial_line) > LONGEST_LINE
            self.inbox.extend(map(_decode, lines))
        except (OSError, ValueError, msgspec.ValidationError, RecursionError):
            self.closed = True

    def receive(self, seconds: float) -> Message | None:
        """The next message, or None if the connection broke or none came in time."""
        deadline = time.monotonic() + seconds
        while not self.inbox and not self.closed and wait([self.socket], deadline - time.monotonic()):
            self.read()
        return self.inbox.popleft() if self.inbox else None

    def close(self) -> None:
        self.closed = True
        self.socket.close()

    def _unwrap(self, chunk: bytes) -> bytes:
        """The plaintext in these bytes from the socket. A subclass decrypts them here."""
        return chunk


def between_ranks(connection: socket.socket) -> socket.socket:
    """Turns off Nagle's algorithm, and sets a timeout so that a frozen peer cannot block a send."""
    if connection.family != socket.AF_UNIX:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        keep_alive(connection)  # heartbeats begin only once all ranks have joined and loaded torch
    connection.settimeout(SEND_SECONDS)
    return connection


def broadcast(channels: Iterable[Channel], *messages: Message) -> None:
    lines = b"".join(map(_encode, messages))
    for channel in channels:
        channel.write(lines)


def _encode(message: Message) -> bytes:
    # msgspec's own JSON has no infinity, and refuses the surrogates in a file name that is not UTF-8.
    return json.dumps(msgspec.to_builtins(message)).encode() + b"\n"


def _decode(line: bytes) -> Message:
    any_message = Union[*Message.__subclasses__()]  # type: ignore[valid-type]
    return msgspec.convert(json.loads(line), any_message, str_keys=True)
