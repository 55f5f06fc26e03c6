"""Finds the address at which rank 0 waits for the other ranks. MPI and torchrun only pass it on."""

import os
import secrets
import socket
import warnings
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from datetime import timedelta
from functools import partial
from typing import Any

import msgspec

from ps_trainer.config import Config
from ps_trainer.config.cluster import ClusterSettings, split_address
from ps_trainer.errors import Failure, UserError
from ps_trainer.launch.children import in_child
from ps_trainer.launch.namespaces import new_network, share
from ps_trainer.launch.private_folder import folder_path, private_folder
from ps_trainer.launch.rendezvous import network
from ps_trainer.launch.rendezvous.messages import RendezvousAddress
from ps_trainer.launch.rendezvous.placement import Placement
from ps_trainer.launch.security import require_choice
from ps_trainer.wire.addresses import family_of, with_port

Listeners = Mapping[socket.AddressFamily, socket.socket]
"""Rank 0's unbound sockets, one for each address family that it may need. Other ranks have none."""

_Choose = Callable[[str, bool], RendezvousAddress]
"""Takes rank 0's host name, and whether that is the only host."""


def open_address(
    config: Config, placement: Placement, stack: ExitStack
) -> tuple[RendezvousAddress, socket.socket]:
    """On rank 0: the address, and a socket that listens there. `stack` owns what is private to the job."""
    with ExitStack() as candidates:
        listeners = {}
        for family in (socket.AF_INET, socket.AF_INET6, socket.AF_UNIX):
            with suppress(OSError):  # a kernel may lack IPv6
                listeners[family] = candidates.enter_context(socket.socket(family))
        address = find_address(config.cluster, placement, listeners)
        if address.folder:
            stack.enter_context(private_folder(address.folder))
            if private_network := stack.enter_context(new_network(config)):
                share(private_network, address.folder)
            listeners[socket.AF_UNIX].bind(address.socket_path)
            listeners[socket.AF_UNIX].listen(socket.SOMAXCONN)
        chosen = (
            each for each in listeners.values() if each.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN)
        )
        return address, next(chosen).dup()


def find_address(settings: ClusterSettings, placement: Placement, listeners: Listeners) -> RendezvousAddress:
    """The address of rank 0. On rank 0, a TCP address is also bound to one of `listeners`."""
    if settings.address:
        host, port = split_address(settings.address)
        is_private = not settings.may_open_ports and _is_one_host(placement, host)
    elif placement.port:
        host, port = network.LOOPBACK if placement.one_host else placement.host, placement.port
        is_private = not settings.trusts_network and _is_one_host(placement, host)
    else:
        # MPI and torch start threads, so a fork makes the exchange. It inherits `listeners`.
        uses_mpi = placement.launcher == "mpirun"
        if not uses_mpi:
            if not _is_one_host(placement, placement.host):  # every rank says it, so none waits in vain
                require_choice(settings)
            import torch.distributed  # noqa: F401  (before the fork, so that it is loaded only once)
        choose = partial(_choose_address, settings, listeners)
        ask = partial(_ask_mpi if uses_mpi else _ask_torchrun, placement, choose)
        what = f"the meeting of the ranks through {placement.launcher}"
        # MPICH signs off from mpirun in an exit handler. Without that, the first rank to end kills the rest.
        return in_child(ask, placement.join_seconds, what, exit_handlers=uses_mpi)
    if is_private:  # the port only names the folder
        folder = folder_path(agreed_on=f"{network.host_id()} {port}")
        return RendezvousAddress(host=host, port=0, token=placement.token, folder=folder)
    require_choice(settings)
    if placement.rank == 0:
        _listen(listeners, network.own_address(host, settings.interface, placement.one_host), port)
    return RendezvousAddress(host=host, port=port, token=placement.token)


def too_late(who_failed: str, address: RendezvousAddress, placement: Placement, reason: str = "") -> Failure:
    advice = "If they were, check the firewall, cluster.address and cluster.interface"
    if address.folder:
        advice = (
            "Ranks that do not share that folder, as on other hosts or in containers of their own, need "
            "cluster.address and cluster.secret_file"
        )
    elif network.is_loopback(network.resolve(address.host) or "0.0.0.0"):
        advice = "That address is loopback: a job of several hosts needs another in cluster.address"
    return Failure(
        f"{who_failed} reach rank 0 at {address} within {placement.join_seconds:g} "
        f"seconds{reason}; check that every rank was started, or allow more time with "
        f"cluster.join_seconds. {advice}"
    )


def _is_one_host(placement: Placement, rank_0_host: str) -> bool:
    """Where the launcher does not say, a loopback address shows that no other host is expected."""
    return network.means_loopback(rank_0_host) if placement.one_host is None else placement.one_host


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


def _ask_mpi(placement: Placement, choose: _Choose) -> RendezvousAddress:
    mpi = _start_mpi(placement.size)
    world = mpi.COMM_WORLD
    one_host = len(set(world.allgather(network.host_id()))) == 1
    try:
        own = None if world.rank else choose(socket.gethostname(), one_host)
        result = world.bcast(own)
    except Failure as error:  # the other ranks wait in the broadcast, so they get the error instead
        result = world.bcast(error)
    mpi.Finalize()  # waiting in MPI spins a core, so supervisors use connections of their own
    if isinstance(result, Failure):
        raise result
    return result


def _ask_torchrun(placement: Placement, choose: _Choose) -> RendezvousAddress:
    from torch.distributed import TCPStore

    host = os.environ["MASTER_ADDR"]
    agent = TCPStore(host, int(os.environ["MASTER_PORT"]), timeout=timedelta(days=1))
    key = "ps-trainer/address"  # has no restart count in it, since torchrun's hosts may disagree on that
    if placement.rank == 0:
        agent.set(key, msgspec.json.encode(choose(host, _is_one_host(placement, host))).decode())
    return msgspec.json.decode(agent.get(key), type=RendezvousAddress)


def _choose_address(
    settings: ClusterSettings, listeners: Listeners, host_name: str, one_host: bool
) -> RendezvousAddress:
    if not one_host:
        require_choice(settings)
    host = network.LOOPBACK if one_host else network.outward_address(host_name, settings.interface)
    folder = folder_path() if one_host and not settings.trusts_network else None
    port = 0 if folder else _listen(listeners, host, 0)
    return RendezvousAddress(host=host, port=port, token=secrets.token_hex(8), folder=folder)


def _listen(listeners: Listeners, address: str, port: int) -> int:
    try:
        listener = listeners.get(family_of(address)) or socket.socket(family_of(address))  # raises the cause
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind((address, port))
        listener.listen(socket.SOMAXCONN)
    except OSError as error:
        raise UserError(
            f"rank 0 cannot listen on {with_port(address, port)} ({error.strerror}); "
            "set cluster.address to a free port of rank 0's host"
        ) from error
    return listener.getsockname()[1]
