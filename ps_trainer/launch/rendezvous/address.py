"""Finds the address at which rank 0 waits for the other ranks. MPI and torchrun's store only pass it on."""

import os
import secrets
import socket
import warnings
from datetime import timedelta
from functools import partial
from typing import Any

from ps_trainer.config.cluster import ClusterSettings
from ps_trainer.errors import Failure, UserError
from ps_trainer.launch.children import in_child
from ps_trainer.launch.rendezvous import network
from ps_trainer.launch.rendezvous.messages import RendezvousAddress
from ps_trainer.launch.rendezvous.placement import Placement


def find_address(
    settings: ClusterSettings, placement: Placement, listener: socket.socket
) -> RendezvousAddress:
    """On rank 0, this also makes `listener` listen at the address."""
    if settings.address:
        host, port = settings.address.split(":")
    elif placement.port:
        host, port = network.LOOPBACK if placement.one_host else placement.host, str(placement.port)
    else:
        # A fork asks, since both launchers' libraries start threads. It shares `listener`.
        uses_mpi = placement.launcher == "mpirun"
        if not uses_mpi:
            import torch.distributed  # noqa: F401  (before the fork, so that it is loaded only once)
        ask = partial(_ask_mpi if uses_mpi else _ask_torchrun, settings.interface, placement, listener)
        what = f"the meeting of the ranks through {placement.launcher}"
        # MPICH signs off from mpirun in an exit handler. Without that, the first rank to end kills the rest.
        return in_child(ask, placement.join_seconds, what, exit_handlers=uses_mpi)
    if placement.rank == 0:
        _listen(listener, network.own_address(host, settings.interface, placement.one_host), int(port))
    return RendezvousAddress(host=host, port=int(port), token=placement.token)


def too_late(who_failed: str, address: RendezvousAddress, placement: Placement, reason: str = "") -> Failure:
    advice = "If they were, check the firewall, cluster.address and cluster.interface"
    if network.is_loopback(network.resolve(address.host) or "0.0.0.0"):
        advice = "That address is loopback: a job of several hosts needs another in cluster.address"
    return Failure(
        f"{who_failed} reach rank 0 at {address.host}:{address.port} within {placement.join_seconds:g} "
        f"seconds{reason}; check that every rank was started, or allow more time with "
        f"cluster.join_seconds. {advice}"
    )


def _start_mpi(size: int) -> Any:
    """mpi4py's MPI module, once it is known to belong to the mpirun that started `size` ranks."""
    import mpi4py

    mpi4py.rc.initialize = False  # initializing under another vendor's mpirun may abort the process
    try:
        with warnings.catch_warnings(action="ignore"):
            from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        raise UserError(
            f"mpi4py cannot load an MPI library ({str(error).splitlines()[0]}); put that of your mpirun on "
            'LD_LIBRARY_PATH, or install "ps-trainer[mpich]" and use the mpirun that comes with it'
        ) from error
    vendor = MPI.get_vendor()[0]
    if (vendor == "Open MPI") == ("OMPI_COMM_WORLD_SIZE" in os.environ):
        MPI.Init()
        if MPI.COMM_WORLD.size == size:
            return MPI
    raise UserError(
        f"mpirun started {size} ranks, but mpi4py's library ({vendor}) cannot see them: they are different "
        "MPI builds. Use the mpirun that belongs to that library, or set MPI4PY_LIBMPI to the libmpi of "
        "this mpirun"
    )


def _ask_mpi(interface: str | None, placement: Placement, listener: socket.socket) -> RendezvousAddress:
    mpi = _start_mpi(placement.size)
    world = mpi.COMM_WORLD
    one_host = len(set(world.allgather(network.host_id()))) == 1
    try:
        own = None if world.rank else _take_free_port(listener, socket.gethostname(), interface, one_host)
        result = world.bcast(own)
    except Failure as error:  # the other ranks wait in the broadcast, so they get the error instead
        result = world.bcast(error)
    mpi.Finalize()  # waiting in MPI spins a core, so supervisors use connections of their own
    if isinstance(result, Failure):
        raise result
    return result


def _ask_torchrun(interface: str | None, placement: Placement, listener: socket.socket) -> RendezvousAddress:
    from torch.distributed import TCPStore

    host = os.environ["MASTER_ADDR"]
    store = TCPStore(host, int(os.environ["MASTER_PORT"]), timeout=timedelta(days=1))
    key = "ps-trainer/address"  # the same in all attempts, since each host counts torchrun's restarts itself
    if placement.rank == 0:
        store.set(key, _take_free_port(listener, host, interface, bool(placement.one_host)).model_dump_json())
    return RendezvousAddress.model_validate_json(store.get(key))


def _take_free_port(
    listener: socket.socket, host_name: str, interface: str | None, one_host: bool
) -> RendezvousAddress:
    _listen(listener, network.LOOPBACK if one_host else network.outward_address(host_name, interface), 0)
    host, port = listener.getsockname()
    return RendezvousAddress(host=host, port=port, token=secrets.token_hex(8))


def _listen(listener: socket.socket, address: str, port: int) -> None:
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        listener.bind((address, port))
        listener.listen(socket.SOMAXCONN)
    except OSError as error:
        raise UserError(
            f"rank 0 cannot listen on {address}:{port} ({error.strerror}); "
            "set cluster.address to a free port of rank 0's host"
        ) from error
