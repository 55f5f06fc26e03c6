"""Where the ranks meet. MPI and torchrun's store serve only to pass on the address of rank 0."""

import os
import secrets
import socket
import warnings
from datetime import timedelta
from functools import partial
from typing import Any, NamedTuple

from ps_trainer.config.cluster import ClusterSettings
from ps_trainer.errors import Failure, UserError
from ps_trainer.launch.children import in_child
from ps_trainer.launch.rendezvous import network
from ps_trainer.launch.rendezvous.placement import Placement


class Door(NamedTuple):
    host: str
    port: int
    token: str


def join_seconds(settings: ClusterSettings, placement: Placement) -> float:
    return settings.join_seconds or (120 if placement.launcher == "explicit" else 25)


def find_door(settings: ClusterSettings, placement: Placement, listener: socket.socket) -> Door:
    """Where rank 0 listens. On rank 0, `listener` does so from now on, also if a fork has bound it."""
    seconds = join_seconds(settings, placement)
    what = f"the meeting of the ranks through {placement.launcher}"
    if settings.address:
        host, port = settings.address.split(":")
        door = Door(host, int(port), placement.token)
    elif placement.port:
        host = network.LOOPBACK if placement.one_host else placement.host or ""
        door = Door(host, placement.port, placement.token)
    elif placement.launcher == "mpirun":
        # MPICH signs off from its mpirun only at exit. Without that, the first rank to end kills the rest.
        return Door(
            *in_child(partial(_ask_mpi, settings, placement, listener), seconds, what, exit_handlers=True)
        )
    else:
        import torch.distributed  # noqa: F401  (before the fork, so that it is loaded only once)

        return Door(*in_child(partial(_ask_torchrun, settings, placement, listener), seconds, what))
    if placement.rank == 0:
        _listen(listener, address_of_door(settings, door.host, placement.one_host), door.port)
    return door


def _start_mpi(size: int) -> Any:
    """mpi4py's MPI module, once it is known to belong to the mpirun that started `size` ranks."""
    import mpi4py

    mpi4py.rc.initialize = False  # under another vendor's mpirun, that may abort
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


def _ask_mpi(settings: ClusterSettings, placement: Placement, listener: socket.socket) -> Door:
    mpi = _start_mpi(placement.size)
    world = mpi.COMM_WORLD
    one_host = len(set(world.allgather(network.host_id()))) == 1
    door: Door | Failure | None = None
    if world.rank == 0:
        try:
            door = _open_door(settings, socket.gethostname(), one_host, listener)
        except Failure as error:  # the others wait in the broadcast
            door = error
    door = world.bcast(door)
    mpi.Finalize()  # waiting in MPI spins a core, so supervisors have connections of their own
    if not isinstance(door, Door):
        raise door or Failure("rank 0 sent no address")
    return door


def _ask_torchrun(settings: ClusterSettings, placement: Placement, listener: socket.socket) -> Door:
    from torch.distributed import TCPStore

    host = os.environ["MASTER_ADDR"]
    store = TCPStore(host, int(os.environ["MASTER_PORT"]), timeout=timedelta(days=1))
    # The store outlives a restart by torchrun, and still holds the old address then.
    key = f"ps-trainer/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}"
    if placement.rank == 0:
        store.set(key, " ".join(map(str, _open_door(settings, host, bool(placement.one_host), listener))))
    address, port, token = store.get(key).decode().split()
    return Door(address, int(port), token)


def _open_door(settings: ClusterSettings, name: str, one_host: bool, listener: socket.socket) -> Door:
    _listen(listener, network.LOOPBACK if one_host else _outward(settings, name), 0)
    address, port = listener.getsockname()
    return Door(address, port, secrets.token_hex(8))


def address_of_door(settings: ClusterSettings, name: str, one_host: bool | None) -> str:
    """The address of rank 0's host that the other hosts mean by `name`, as seen on that host."""
    if name == "localhost" or name.startswith("127."):
        if one_host is False:
            raise UserError(
                f"the job has several hosts, but rank 0's address is {name}, which is loopback; "
                "set cluster.address to one that the other hosts can reach"
            )
        return network.resolve(name) or network.LOOPBACK
    address = network.resolve(name)
    if address and network.is_loopback(address):
        if one_host is None and len(network.interfaces()) == 1:
            return address
    elif address and network.interface_of(address):
        return address
    return _outward(settings, name)


def _outward(settings: ClusterSettings, name: str) -> str:
    if settings.interface is None:
        return network.outward_address(name)
    address = network.address_of(settings.interface)
    if network.is_loopback(address):
        raise UserError(
            f"cluster.interface: {settings.interface} is loopback, where other hosts cannot reach rank 0; "
            f"choose from {', '.join(network.interfaces())}"
        )
    return address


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
