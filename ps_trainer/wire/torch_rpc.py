"""Calls over torch RPC, the default transport. This is the only module that imports torch.distributed.rpc."""

import pickle
from concurrent.futures import Future
from datetime import timedelta
from typing import Any, ClassVar

import numpy as np
import torch
import torch.distributed as dist
from torch.distributed import rpc

from ps_trainer.wire.all_reduce import open_rendezvous
from ps_trainer.wire.private_network import inside
from ps_trainer.wire.transport import Transport, TransportError

_THREADS = 4
_SMALL_BYTES = 128 << 10
_NO_TIMEOUT = 0.0


class TorchRpc(Transport):
    """torch allows one RPC agent in a process, so a process has one of these."""

    current: ClassVar["TorchRpc"]

    def __init__(self, rank: int, timeout: float) -> None:
        super().__init__(rank)
        self._timeout = timedelta(seconds=timeout)
        TorchRpc.current = self
        dist.autograd._init(rank)
        _restrict_unpickling()

    def listen(self, host: str) -> int:
        self._rendezvous = open_rendezvous(host, self._timeout)
        return self._rendezvous.port

    def _connect(self, host: str, port: int, size: int) -> None:
        if rpc.api._is_current_rpc_agent_set():
            rpc.shutdown(graceful=False)  # a graceful shutdown hangs after a peer's death
        # TCP only, since the default shared-memory transport spins a core while it is idle.
        options = rpc.TensorPipeRpcBackendOptions(
            num_worker_threads=_THREADS, _transports=["uv"], _channels=["basic"]
        )
        try:
            rendezvous = inside(lambda: dist.TCPStore(host, port, timeout=self._timeout))
            # The constructor starts the handlers' threads, which need the host's network to reach stores.
            # The agent's sockets and their thread come only with the next line.
            agent = rpc.TensorPipeAgent(rendezvous, f"rank{self.rank}", self.rank, size, options, {}, [])
            inside(lambda: rpc.api._init_rpc_states(agent))
        except RuntimeError as error:
            raise _lost(error) from None

    def _send(self, peer: int, packet: np.ndarray, timeout: float | None, reply: Future) -> None:
        def complete(done: torch.futures.Future) -> None:
            try:
                reply.set_result(_unwrap(done.wait()))
            except RuntimeError as error:
                reply.set_exception(_lost(error))

        try:
            sent = rpc.rpc_async(peer, _deliver, (_wrap(packet),), timeout=timeout or _NO_TIMEOUT)
        except RuntimeError as error:
            raise _lost(error) from None
        sent.add_done_callback(complete)


@rpc.functions.async_execution
def _deliver(request: torch.Tensor | bytes) -> torch.futures.Future:
    reply: torch.futures.Future = torch.futures.Future()
    TorchRpc.current.receive(_unwrap(request), lambda packet: reply.set_result(_wrap(packet)))
    return reply


def _wrap(packet: np.ndarray) -> torch.Tensor | bytes:
    """A tensor travels without a copy but on a second connection, which only pays for a large packet."""
    return packet.tobytes() if len(packet) < _SMALL_BYTES else torch.from_numpy(packet)


def _unwrap(wrapped: torch.Tensor | bytes) -> np.ndarray:
    return np.frombuffer(bytearray(wrapped), np.uint8) if isinstance(wrapped, bytes) else wrapped.numpy()


def _lost(error: RuntimeError) -> TransportError:
    return TransportError(str(error).splitlines()[0])


def _receive_tensor(index: int) -> torch.Tensor:
    return rpc.internal._InternalRPCPickler._tensor_receiver(index)


def _restrict_unpickling() -> None:
    """torch unpickles whatever arrives, so this allows only what `TorchRpc` sends.

    torch's own way to pickle a tensor needs `getattr`, which would allow anything, so it is replaced too.
    """
    pickler = rpc.internal._internal_rpc_pickler
    pickler._dispatch_table[torch.Tensor] = lambda each: (_receive_tensor, pickler._tensor_reducer(each)[1])
    callables: list[Any] = [rpc.internal.PythonUDF, _deliver, _receive_tensor]
    allowed = {(each.__module__, each.__qualname__): each for each in callables}

    class Unpickler(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            if (module, name) not in allowed:
                raise pickle.UnpicklingError(f"{module}.{name} is not allowed in a message")
            return allowed[module, name]

    rpc.internal._unpickler = Unpickler
