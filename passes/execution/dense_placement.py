"""What the pass loop does differently if the dense net is stepped on the servers or on the workers."""

from concurrent.futures import as_completed
from functools import cached_property

import numpy as np
from torch.distributed import TCPStore

from ps_trainer import progress
from ps_trainer.wire.all_reduce import open_rendezvous
from ps_trainer.wire.messages import Assignment, DenseSlice, Replicate
from ps_trainer.wire.routing import dense_slices
from ps_trainer.wire.transport import Call, Transport

Shares = dict[int, list[Assignment]]  # by worker


def cut(whole: DenseSlice, servers: int) -> list[DenseSlice]:
    weights, buffers, state, steps, average = whole
    return [
        DenseSlice(weights[own], buffers[:0] if server else buffers, state[:, own], steps, average[own])
        for server, own in enumerate(dense_slices(len(weights), servers))
    ]


def joined(slices: list[DenseSlice]) -> DenseSlice:
    weights, buffers, state, steps, average = zip(*slices, strict=True)
    return DenseSlice(np.hstack(weights), buffers[0], np.hstack(state), steps[0], np.hstack(average))


class OnServers:
    """Each server holds a slice of the dense net. This class is also the interface of a placement."""

    def __init__(self, transport: Transport, servers: int, host: str) -> None:
        self._transport, self._first_worker, self._host = transport, servers, host

    def load(
        self, net: DenseSlice, offsets: np.ndarray, steps: int, workers: int
    ) -> tuple[DenseSlice, np.ndarray]:
        """Loads the workers' part of the whole net. Returns the servers' part, with its parameter offsets."""
        return net, offsets

    def ask_workers(self, request: object) -> list[Call]:
        """Sends a request about the dense weights to as many workers as it takes to cover their part."""
        return []

    def training_shares(self, shares: Shares, workers: int) -> Shares:
        """Adds the workers that must take part in training although they have no split."""
        return shares


class OnWorkers(OnServers):
    """Each worker holds a replica of the whole dense net, and the servers hold none of it."""

    def load(
        self, net: DenseSlice, offsets: np.ndarray, steps: int, workers: int
    ) -> tuple[DenseSlice, np.ndarray]:
        request = Replicate(None, steps, workers, self._host, self._rendezvous.port)
        requests = [request._replace(dense=net), *[request] * (workers - 1)]
        calls = [self._transport.call(rank, each) for rank, each in enumerate(requests, self._first_worker)]
        with progress.waiting():  # the first failure must raise at once, since the other workers wait for it
            for reply in as_completed(by_reply := {call.reply: call for call in calls}):
                by_reply[reply].answer()
        return DenseSlice(*(array[..., :0] for array in net)), offsets[:1]

    def ask_workers(self, request: object) -> list[Call]:
        return [self._transport.call(self._first_worker, request)]

    def training_shares(self, shares: Shares, workers: int) -> Shares:
        return {worker: shares.get(worker, []) for worker in range(workers)}

    @cached_property
    def _rendezvous(self) -> TCPStore:
        """One rendezvous is enough, since this process is replaced whenever the workers are."""
        return open_rendezvous(self._host)
