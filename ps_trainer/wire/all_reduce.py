"""Sums tensors over all workers through torch.distributed: gloo on CPUs, and NCCL on GPUs."""

from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from ps_trainer import progress
from ps_trainer.wire.addresses import listen_at_free_port
from ps_trainer.wire.private_network import inside
from ps_trainer.wire.transport import TransportError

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
            if device.type == "cuda":  # this is torch's default group, which SyncBatchNorm uses too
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
        with _waiting_for_workers():
            dist.all_reduce(tensor, group=self._gloo if tensor.is_cpu else None)

    def copy_from_first(self, tensor: torch.Tensor) -> None:
        with _waiting_for_workers():
            dist.broadcast(tensor, group=self._gloo if tensor.is_cpu else None, group_src=0)


@contextmanager
def _waiting_for_workers() -> Iterator[None]:
    try:
        with progress.waiting():
            yield
    except RuntimeError as error:
        raise TransportError(str(error).splitlines()[0]) from None
