"""The interface for requests and answers between processes. An implementation only moves packets."""

import os
import socket
import traceback
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from typing import Any

import numpy as np

from ps_trainer import errors, progress
from ps_trainer.wire.codec import decode, encode
from ps_trainer.wire.messages import Hello, Identity, Refusal

# A handler returns the answer, or a Future of it. It must not block for long, since there are few threads.
Handlers = Mapping[type, Callable[[Any], Any]]


class TransportError(Exception):
    """A peer did not answer, which ends the generation."""


class Call:
    """A request under way. Its transport gives `reply` the answer's packet, or a TransportError."""

    def __init__(self, request: np.ndarray) -> None:
        self.bytes = len(request)  # `answer` adds the size of the answer
        self.reply: Future[np.ndarray] = Future()

    def when_done(self, callback: Callable[["Call"], None]) -> None:
        self.reply.add_done_callback(lambda _: callback(self))

    def answer(self) -> Any:
        """Waits for the answer. If the peer's handler failed, its error is raised here."""
        with progress.waiting():
            packet = self.reply.result()
        self.bytes += len(packet)
        answer, _ = decode(packet)
        if isinstance(answer, Refusal):
            raise getattr(errors, answer.kind, TransportError)(answer.message)
        return answer


class Transport(ABC):
    """One process's connections to all the others. The servers are the first ranks, and the workers follow.

    The processes connect anew after each fault, which makes a new generation. A request is only handled in
    the generation in which it was sent.
    """

    def __init__(self, rank: int) -> None:
        self.rank = rank
        self._generation = 0
        self._handlers: dict[type, Callable[[Any], Any]] = {Hello: _identify}

    @abstractmethod
    def listen(self, host: str) -> int:
        """On rank 0: opens the next generation's rendezvous, and returns its port."""

    @abstractmethod
    def _connect(self, host: str, port: int, size: int) -> None:
        """Drops the old connections, and returns when all ranks can be called."""

    @abstractmethod
    def _send(self, peer: int, packet: np.ndarray, timeout: float | None, reply: Future) -> None:
        """Has the peer's `receive` called with the packet, and completes `reply` with its answer."""

    def join(self, generation: int, host: str, port: int, size: int) -> None:
        self._generation = generation
        with progress.waiting():
            self._connect(host, port, size)

    def serve(self, handlers: Handlers) -> None:
        """Adds handlers by the type of their request. They stay from one generation to the next."""
        self._handlers.update(handlers)

    def call(self, peer: int, request: object, timeout: float | None = None) -> Call:
        packet = encode(request, self._generation)
        call = Call(packet)
        self._send(peer, packet, timeout, call.reply)
        return call

    def ask_self(self, request: object) -> Any:
        """Runs this process's own handler. If that returns a Future, so does this."""
        return self._handlers[type(request)](request)

    def receive(self, packet: np.ndarray, reply: Callable[[np.ndarray], None]) -> None:
        """Handles a request, and calls `reply` with the answer's packet, now or from a later handler."""

        def reply_later(future: Future) -> None:
            error = future.exception()
            reply(_packet_of(_refusal(error) if error else future.result()))

        try:
            request, generation = decode(packet)
            if generation == self._generation:
                with progress.working():
                    answer = self.ask_self(request)
            else:
                answer = Refusal(TransportError.__name__, f"generation {generation} is over")
        except Exception as error:
            answer = _refusal(error)
        if isinstance(answer, Future):
            answer.add_done_callback(reply_later)
        else:
            reply(_packet_of(answer))


def _packet_of(answer: object) -> np.ndarray:
    try:
        return encode(answer)
    except Exception as error:  # without a reply, the caller would wait for ever
        return encode(_refusal(error))


def _identify(_: Hello) -> Identity:
    return Identity(socket.gethostname(), os.getpid())


def _refusal(error: BaseException) -> Refusal:
    """The errors that are meant for users keep their type. Any other is a bug, and needs its traceback."""
    if type(error).__module__ == errors.__name__:
        return Refusal(type(error).__name__, str(error))
    return Refusal(errors.Failure.__name__, "".join(traceback.format_exception(error)).rstrip())
