"""Sums tensors over all workers through torch.distributed: NCCL if all have GPUs, and otherwise gloo."""

import logging
import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from ps_trainer import progress
from ps_trainer.errors import UserError
from ps_trainer.wire.addresses import listen_at_free_port
from ps_trainer.wire.private_network import inside
from ps_trainer.wire.transport import TransportError

log = logging.getLogger("ps_trainer")

# A worker may rightly wait for hours, such as through another's storage outage. Heartbeats find dead ones.
_NO_TIMEOUT = timedelta(days=20)


def open_rendezvous(host: str, timeout: timedelta = _NO_TIMEOUT) -> dist.TCPStore:
    """Opens a rendezvous that listens only on `host`. By itself, torch would bind all addresses."""
    return inside(lambda: _open_store(host, timeout))


def _open_store(host: str, timeout: timedelta) -> dist.TCPStore:
    listener = listen_at_free_port(host)
    port = listener.getsockname()[1]
    return dist.TCPStore(
        host,
        port,
        is_master=True,
        wait_for_workers=False,
        master_listen_fd=listener.detach(),
        timeout=timeout,
    )


class WorkerGroup:
    """All workers must make the same calls in the same order. Each call waits for the others."""

    def __init__(self, host: str, port: int, rank: int, size: int, device: torch.device) -> None:
        def connect() -> None:
            rendezvous = dist.TCPStore(host, port)  # gives up after five minutes if it cannot connect
            rendezvous.set_timeout(_NO_TIMEOUT)
            self._gloo: Any = dist.ProcessGroupGloo(rendezvous, rank, size, _NO_TIMEOUT)
            self._uses_nccl = _all_have_gpus(rendezvous, rank, size, device)
            if self._uses_nccl:  # this is torch's default group, which SyncBatchNorm uses too
                dist.init_process_group(
                    "nccl",
                    store=rendezvous,
                    rank=rank,
                    world_size=size,
                    timeout=_NO_TIMEOUT,
                    device_id=device,
                )

        with _waiting_for_workers():
            inside(connect)

    def add_up(self, tensor: torch.Tensor) -> None:
        self._run(dist.all_reduce, tensor)

    def copy_from_first(self, tensor: torch.Tensor) -> None:
        self._run(partial(dist.broadcast, group_src=0), tensor)

    def _run(self, collective: Callable[..., object], tensor: torch.Tensor) -> None:
        with _waiting_for_workers():
            if tensor.is_cpu:
                collective(tensor, group=self._gloo)
            elif self._uses_nccl:
                collective(tensor)
            else:
                collective(on_cpu := tensor.cpu(), group=self._gloo)
                tensor.copy_(on_cpu)


def _all_have_gpus(rendezvous: dist.Store, rank: int, size: int, device: torch.device) -> bool:
    """The workers tell each other their devices, so that all give the same answer, or the same refusal.

    GPUs are compared by UUID, since a launcher may show each worker a different one as number 0.
    """
    own = str(torch.cuda.get_device_properties(device).uuid) if device.type == "cuda" else ""
    rendezvous.set(f"device/{rank}", f"{own} {socket.gethostname()}")
    gpus, hosts_without = set[str](), set[str]()
    for told in rendezvous.multi_get([f"device/{each}" for each in range(size)]):
        gpu, _, host = told.decode().partition(" ")
        if not gpu:
            hosts_without.add(host)
        elif gpu in gpus:
            raise UserError(
                f"train.strategy: under collective each worker needs a GPU of its own, but two on {host} "
                f"have GPU-{gpu}; run fewer workers there, or show each a different GPU"
            )
        else:
            gpus.add(gpu)
    if gpus and hosts_without:
        names = ", ".join(sorted(hosts_without))
        log.warning("a worker has no GPU on %s, so the all-reduce uses gloo and not NCCL", names)
    return not hosts_without


@contextmanager
def _waiting_for_workers() -> Iterator[None]:
    try:
        with progress.waiting():
            yield
    except RuntimeError as error:
        raise TransportError(str(error).splitlines()[0]) from None
