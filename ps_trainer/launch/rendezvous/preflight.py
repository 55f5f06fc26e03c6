"""What the ranks settle and check before any role starts. Each refusal names its fix."""

import json
import secrets
import socket
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from importlib import metadata
from typing import Any

from ps_trainer.config import Config
from ps_trainer.config.cluster import ClusterSettings
from ps_trainer.errors import Failure, UserError
from ps_trainer.launch.children import in_child
from ps_trainer.launch.plan import Role, Seat
from ps_trainer.launch.rendezvous import network
from ps_trainer.launch.rendezvous.cores import Cores, fair_share, own_cores
from ps_trainer.launch.rendezvous.group import STEP_SECONDS, Meeting

OWN_SETTINGS = {f"cluster.{key}" for key in ("rank", "address", "interface", "threads", "join_seconds")}
"""These may differ from rank to rank."""

DIAL_SECONDS = 5.0
VISIBLE_SECONDS = 5.0


def local_seat(settings: ClusterSettings) -> Seat:
    servers = [Role("server", number) for number in range(settings.servers)]
    workers = [Role("worker", number, local_worker=number) for number in range(settings.workers)]
    cores = own_cores()
    return Seat(
        job=secrets.token_hex(8),
        rank=0,
        hosts=(socket.gethostname(),),
        workers=settings.workers,
        roles=(*servers, *workers),
        threads=settings.threads or fair_share(cores, [cores] * (len(servers) + len(workers))),
        interface=network.loopback_interface(),
        address=network.LOOPBACK,
    )


def agree_on_seat(config: Config, meeting: Meeting) -> Seat:
    settings, rank = config.cluster, meeting.rank
    who = f"rank {rank} on {socket.gethostname()}"
    first = meeting.share(lambda: None if rank else {"job": secrets.token_hex(8), **_identity(config)})[0]
    meeting.share(lambda: _check_identity(_identity(config), first, who))
    meeting.share(lambda: _check_size(settings, meeting.size))
    places = meeting.share(_whereabouts)
    interface, address = _connect_hosts(settings, meeting, [place["host"] for place in places], who)
    _check_output(config, meeting, first["job"], who)

    here = places[rank]
    neighbours = [Cores(*place["cores"]) for place in places if place["machine"] == here["machine"]]
    earlier_workers_here = sum(place["host"] == here["host"] for place in places[settings.servers : rank])
    is_server = rank < settings.servers
    role = (
        Role("server", rank) if is_server else Role("worker", rank - settings.servers, earlier_workers_here)
    )
    return Seat(
        job=first["job"],
        rank=rank,
        hosts=tuple(place["name"] for place in places),
        workers=meeting.size - settings.servers,
        roles=(role,),
        threads=settings.threads or fair_share(Cores(*here["cores"]), neighbours),
        interface=interface,
        address=address,
    )


def _whereabouts() -> dict[str, Any]:
    return {
        "name": socket.gethostname(),
        "host": network.host_id(),
        "machine": network.machine_id(),
        "cores": own_cores(),
    }


def _identity(config: Config) -> dict[str, dict[str, str]]:
    """What must be the same on all ranks."""
    versions = {"Python": f"{sys.version_info.major}.{sys.version_info.minor}"}
    for package in ("ps-trainer", "torch"):
        with suppress(metadata.PackageNotFoundError):  # servers may well have torch's build without CUDA
            versions[package] = metadata.version(package).partition("+")[0]
    settings = {key: value for key, value in _flatten(config.public()) if key not in OWN_SETTINGS}
    return {"versions": versions, "settings": settings}


def _flatten(settings: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for key, value in settings.items():
        if isinstance(value, dict):
            yield from _flatten(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", json.dumps(value)


def _check_identity(own: dict[str, dict[str, str]], first: dict[str, dict[str, str]], who: str) -> None:
    fixes = {"versions": "install the same versions on every host", "settings": "give all the same config"}
    for part, fix in fixes.items():
        differences = [
            f"{key} is {own[part].get(key, 'not set')} there and {first[part].get(key, 'not set')} on rank 0"
            for key in sorted(own[part].keys() | first[part].keys())
            if own[part].get(key) != first[part].get(key)
        ]
        if differences:
            raise UserError(f"{who} differs from rank 0: {'; '.join(differences[:5])}; {fix}")


def _check_size(settings: ClusterSettings, size: int) -> None:
    if size <= settings.servers:
        raise UserError(
            f"too few ranks: the job has {size}, but cluster.servers is {settings.servers} and a worker "
            f"needs one more; start at least {settings.servers + 1} ranks"
        )


def _connect_hosts(
    settings: ClusterSettings, meeting: Meeting, hosts: list[str], who: str
) -> tuple[str, str]:
    """This rank's interface and address, once every host has reached every other at theirs."""
    if len(set(hosts)) == 1:
        return network.loopback_interface(), network.LOOPBACK
    with socket.socket() as probe:

        def listen() -> tuple[str, str, int]:
            towards_peer = next(iter(meeting.peers.values())).socket.getsockname()[0]
            interface = settings.interface or network.interface_of(towards_peer) or towards_peer
            address = network.address_of(interface)
            if network.is_loopback(address):
                raise UserError(
                    f"the job has several hosts, but {who} would listen on {interface}, which is loopback; "
                    f"set cluster.interface to one that they share (it has {', '.join(network.interfaces())})"
                )
            probe.bind((address, 0))
            probe.listen(socket.SOMAXCONN)
            return interface, address, probe.getsockname()[1]

        def dial() -> None:
            for rank in sorted({hosts.index(host) for host in hosts}):
                interface, address, port = probes[rank]
                try:
                    socket.create_connection((address, port), DIAL_SECONDS).close()
                except OSError as error:
                    raise Failure(
                        f"{who} cannot reach rank {rank} at {address} on {interface} "
                        f"({error.strerror or error}); allow TCP on all ports between the hosts, or set "
                        "cluster.interface to a network that they share"
                    ) from error

        probes = meeting.share(listen)
        meeting.share(dial)
    interface, address, _ = probes[meeting.rank]
    return interface, address


def _check_output(config: Config, meeting: Meeting, job: str, who: str) -> None:
    """Rank 0 writes a file that all must see. It is done in forks, since s3fs starts a thread."""
    from ps_trainer.store.donefile import Donefile
    from ps_trainer.store.output import Output

    name = f"logs/.preflight-{job}"

    def write(output: Output) -> None:
        Donefile(output)  # refuses another trainer's output before anything is written there
        output.write(name, b"")

    def look(output: Output) -> None:
        deadline = time.monotonic() + VISIBLE_SECONDS
        while not output.exists(name):
            if time.monotonic() > deadline:
                raise UserError(
                    f"output: {who} does not see what rank 0 wrote to {config.public()['output']}; it must "
                    "be shared by all hosts, on a network file system or in an object store"
                )
            time.sleep(0.2)

    def remove(output: Output) -> None:
        output.remove(name)

    def with_output(action: Callable[[Output], None]) -> None:
        what = f"the check of the output by {who}"
        in_child(lambda: action(Output(config.output, config.storage_options)), STEP_SECONDS - 5, what)

    try:
        meeting.share(lambda: None if meeting.rank else with_output(write))
        meeting.share(partial(with_output, look))
    finally:
        if meeting.rank == 0:
            with suppress(Failure):
                with_output(remove)
