"""Checks that the ranks fit together, and reach each other and the output. Each refusal names its fix."""

import json
import socket
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from importlib import metadata
from typing import Any

from ps_trainer.config import Config
from ps_trainer.config.cluster import ClusterSettings
from ps_trainer.errors import Failure, UserError
from ps_trainer.launch.channel import Channel, Message, Termination
from ps_trainer.launch.children import in_child
from ps_trainer.launch.namespaces import shared_network
from ps_trainer.launch.rendezvous import network
from ps_trainer.launch.rendezvous.cores import own_cores
from ps_trainer.launch.rendezvous.messages import JoinRequest, Location, RendezvousAddress, Welcome
from ps_trainer.launch.rendezvous.placement import Placement
from ps_trainer.store.donefile import Donefile
from ps_trainer.store.output import Output
from ps_trainer.wire.addresses import listen_at_free_port

OWN_SETTINGS = {
    f"cluster.{key}"
    for key in "rank world_size workers address interface threads join_seconds secret_file".split()  # noqa: SIM905
}
"""The settings that may differ between ranks. `world_size` is compared separately, at the job's start."""

CONNECT_SECONDS = 5.0
VISIBLE_SECONDS = 5.0
STORE_SECONDS = 20.0
CHECK_SECONDS = 30.0
"""The time limit for the whole of `try_out`."""

_MARK = "logs/.preflight-"


@contextmanager
def introducing(
    config: Config, placement: Placement, rank_0: RendezvousAddress, to_others: socket.socket
) -> Iterator[JoinRequest]:
    """Yields this rank's request to join, and keeps a port open with which other hosts test the route."""
    interfaces, own_address = network.interfaces(), network.address_of(to_others)
    interface = config.cluster.interface or network.interface_of(own_address) or own_address
    addresses = interfaces.get(interface, [network.LOOPBACK])
    # torch always binds an interface's first address, even if another one leads to rank 0.
    address = own_address if config.cluster.uses_zeromq and own_address in addresses else addresses[0]
    host = socket.gethostname(), network.host_id(), network.machine_id(), own_cores()
    with nullcontext() if to_others.family == socket.AF_UNIX else listen_at_free_port(address) as trial:
        port = trial.getsockname()[1] if trial else 0
        location = Location(placement.rank, *host, list(interfaces), interface, address, port)
        request = _request(config, placement.size, rank_0.token, location)
        with shared_network(rank_0.folder) as private_network:
            request.has_private_network = private_network is not None
        yield request


def _request(config: Config, size: int, token: str, location: Location) -> JoinRequest:
    versions = {"Python": f"{sys.version_info.major}.{sys.version_info.minor}"}
    for package in ("ps-trainer", "torch"):
        with suppress(metadata.PackageNotFoundError):
            # A suffix such as +cpu is dropped, since servers may well have torch's build without CUDA.
            versions[package] = metadata.version(package).partition("+")[0]
    settings = {key: value for key, value in _flatten(config.public()) if key not in OWN_SETTINGS}
    return JoinRequest(token=token, size=size, versions=versions, settings=settings, location=location)


def _flatten(settings: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for key, value in settings.items():
        if isinstance(value, dict) and key != "towers":  # the order of the towers must agree too
            yield from _flatten(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", json.dumps(value)


def check_size(settings: ClusterSettings, size: int) -> None:
    least = settings.min_workers if settings.is_elastic else 1
    if size < settings.servers + least:
        need = "a worker needs one more" if least == 1 else f"cluster.min_workers is {least}"
        raise UserError(
            f"too few ranks: the job has {size}, but cluster.servers is {settings.servers} and {need}; "
            f"start at least {settings.servers + least} ranks"
        )


def check_fit(request: JoinRequest, rank_0: JoinRequest, on_loopback: bool) -> None:
    _check_identity(request, rank_0)
    if not on_loopback:
        _check_interface(request.location)
    elif request.location.host_id != rank_0.location.host_id:
        raise UserError(
            f"{request.location} cannot join, since the job listens on loopback only; launch it with a "
            "cluster.address and a cluster.interface that other hosts can reach"
        )


def _check_identity(request: JoinRequest, rank_0: JoinRequest) -> None:
    for found, wanted, fix in (
        (request.versions, rank_0.versions, "install the same versions on every host"),
        (request.settings, rank_0.settings, "give all the same config"),
    ):
        differences = [
            f"{key} is {found.get(key, 'not set')} there and {wanted.get(key, 'not set')} on rank 0"
            for key in sorted(found.keys() | wanted.keys())
            if found.get(key) != wanted.get(key)
        ]
        if differences:
            raise UserError(f"{request.location} differs from rank 0: {'; '.join(differences[:5])}; {fix}")


def _check_interface(rank: Location) -> None:
    if rank.interface not in rank.interfaces:
        raise network.no_such_interface(rank.host_name, rank.interface, rank.interfaces)
    if network.is_loopback(rank.address):
        raise UserError(
            f"the job has several hosts, but {rank} would listen on {rank.interface}, which is loopback; "
            f"set cluster.interface to one that they share (it has {', '.join(rank.interfaces)})"
        )


def try_out(config: Config, welcome: Welcome, rank: int) -> None:
    """On every rank: checks that it reaches each other host, and sees what rank 0 wrote to the output."""
    here = welcome.locations[rank]
    others = {each.host_id: each for each in welcome.locations.values() if each.host_id != here.host_id}
    # A running job has closed its test ports, but a refused connection shows that the host is reachable.
    harmless = [ConnectionRefusedError] if welcome.is_running else []
    for other in others.values():
        try:
            with suppress(*harmless):
                socket.create_connection((other.address, other.port), CONNECT_SECONDS).close()
        except OSError as error:
            raise Failure(
                f"{here} cannot reach rank {other.rank} at {other.address} on {other.interface} "
                f"({error.strerror or error}); allow TCP on all ports between the hosts, or set "
                "cluster.interface to a network that they share"
            ) from error

    def look(output: Output) -> None:
        deadline = time.monotonic() + VISIBLE_SECONDS
        while not (output.list("lease") if welcome.is_running else output.exists(_MARK + welcome.job)):
            if time.monotonic() > deadline:
                raise UserError(
                    f"output: {here} does not see what rank 0 wrote to {config.public()['output']}; it must "
                    "be shared by all hosts, on a network file system or in an object store"
                )
            time.sleep(0.2)

    _with_output(config, look)


def hear(peer: Channel, rank: int, seconds: float) -> Message:
    error = f"rank {rank} was lost while the job started; see what it printed"
    return peer.receive(seconds) or Termination(status=1, error=error, lost_rank=rank)


@contextmanager
def marking_output(config: Config, job: str) -> Iterator[None]:
    """On rank 0: keeps the file in the output that `try_out` looks for."""

    def write(output: Output) -> None:
        Donefile(output)  # refuses another trainer's output before anything is written there
        output.write(_MARK + job, b"")

    _with_output(config, write)
    try:
        yield
    finally:
        with suppress(Failure):
            _with_output(config, lambda output: output.remove(_MARK + job))


def _with_output(config: Config, step: Callable[[Output], None]) -> None:
    """Runs the step in a fork, since the clients of object stores start threads."""
    what = f"the check of the output on {socket.gethostname()}"
    in_child(lambda: step(Output(config.output, config.storage_options)), STORE_SECONDS, what)
