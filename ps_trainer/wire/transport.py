"""Requests and answers between processes. The only module that imports torch.distributed.rpc."""

import contextlib
import os
import socket
import traceback
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from datetime import timedelta
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch.distributed import rpc

from ps_trainer.errors import DamageError, Failure, OutageError, UserError
from ps_trainer.wire.codec import allowing, decode, encode
from ps_trainer.wire.messages import Hello, Identity, Refusal

# A handler returns the answer, or a Future of it. It must not block for long: there are few threads.
Handlers = Mapping[type, Callable[[Any], Any]]

NO_TIMEOUT = 0.0
_THREADS = 4
_SMALL_BYTES = 128 << 10
_FAILURES = {kind.__name__: kind for kind in (Failure, UserError, DamageError, OutageError)}
_handlers: dict[type, Callable[[Any], Any]] = {}


class TransportError(Exception):
    """A peer did not answer. The generation is over."""


class Call:
    """A request under way."""

    def __init__(self, peer: int, request: object, timeout: float = NO_TIMEOUT) -> None:
        packet = _pack(request)
        self.bytes = len(packet)  # of the request, and once it was read of the answer too
        try:
            self._future = rpc.rpc_async(peer, _deliver, (packet,), timeout=timeout)
        except RuntimeError as error:
            raise TransportError(str(error)) from None

    def when_done(self, callback: Callable[["Call"], None]) -> None:
        self._future.add_done_callback(lambda _: callback(self))

    def wait(self) -> None:
        with contextlib.suppress(RuntimeError):
            self._future.wait()

    def answer(self) -> Any:
        """Waits. A failure of the handler is raised here."""
        try:
            packet = self._future.wait()
        except RuntimeError as error:
            raise TransportError(str(error).splitlines()[0]) from None
        self.bytes += len(packet)
        answer = _unpack(packet)
        if isinstance(answer, Refusal):
            raise _FAILURES[answer.kind](answer.message)
        return answer


def serve(handlers: Handlers) -> None:
    """Adds handlers by the type of their request. They outlast a generation."""
    _handlers.update(handlers)


def ask_self(request: object) -> Any:
    """Runs this process's own handler, which must answer at once."""
    return _handlers[type(request)](request)


def host_store(address: str, timeout: float) -> dist.TCPStore:
    """Opens the store through which a generation's processes find each other, on `address` only."""
    listener = socket.create_server((address, 0), backlog=socket.SOMAXCONN)
    port = listener.getsockname()[1]
    return dist.TCPStore(
        address,
        port,
        is_master=True,
        wait_for_workers=False,
        master_listen_fd=listener.detach(),
        timeout=timedelta(seconds=timeout),
    )


def join(rank: int, size: int, host: str, port: int, timeout: float) -> None:
    """Leaves the last generation, if any, and returns when all `size` ranks have joined this one."""
    if rpc.api._is_current_rpc_agent_set():
        rpc.shutdown(graceful=False)  # a graceful one hangs after a death
    else:
        dist.autograd._init(rank)
        _restrict_unpickling()
        serve({Hello: lambda _: Identity(socket.gethostname(), os.getpid())})
    # The default shared-memory transport spins a core while it is idle.
    options = rpc.TensorPipeRpcBackendOptions(
        num_worker_threads=_THREADS, _transports=["uv"], _channels=["basic"]
    )
    try:
        store = dist.TCPStore(host, port, timeout=timedelta(seconds=timeout))
        rpc.api._init_rpc_states(rpc.TensorPipeAgent(store, f"rank{rank}", rank, size, options, {}, []))
    except RuntimeError as error:
        raise TransportError(str(error).splitlines()[0]) from None


def _pack(message: object) -> torch.Tensor | bytes:
    """A tensor is not copied on its way, but takes a second connection, which costs more for a small one."""
    packet = encode(message)
    return packet.tobytes() if len(packet) < _SMALL_BYTES else torch.from_numpy(packet)


def _unpack(packet: torch.Tensor | bytes) -> Any:
    return decode(np.frombuffer(bytearray(packet), np.uint8) if isinstance(packet, bytes) else packet.numpy())


@rpc.functions.async_execution
def _deliver(packet: torch.Tensor | bytes) -> torch.futures.Future:
    reply: torch.futures.Future = torch.futures.Future()
    try:
        request = _unpack(packet)
        answer = _handlers[type(request)](request)
    except Exception as error:
        answer = _refusal(error)
    if isinstance(answer, Future):
        answer.add_done_callback(partial(_send_later, reply))
    else:
        _send(reply, answer)
    return reply


def _send(reply: torch.futures.Future, answer: object) -> None:
    reply.set_result(_pack(answer))


def _send_later(reply: torch.futures.Future, answer: Future) -> None:
    error = answer.exception()
    _send(reply, _refusal(error) if error else answer.result())


def _refusal(error: BaseException) -> Refusal:
    if type(error).__name__ in _FAILURES:
        return Refusal(type(error).__name__, str(error))
    return Refusal(Failure.__name__, "".join(traceback.format_exception(error)).rstrip())


def _receive_tensor(index: int) -> torch.Tensor:
    return rpc.internal._InternalRPCPickler._tensor_receiver(index)


def _restrict_unpickling() -> None:
    """torch unpickles whatever arrives. Its own tensor reducer needs `getattr`, which no list may allow."""
    pickler = rpc.internal._internal_rpc_pickler
    pickler._dispatch_table[torch.Tensor] = lambda each: (_receive_tensor, pickler._tensor_reducer(each)[1])
    rpc.internal._unpickler = allowing([rpc.internal.PythonUDF, _deliver, _receive_tensor])
