"""Checks that the ranks fit together, and works out each one's plan. Each refusal names its fix."""

import json
import secrets
import socket
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from importlib import metadata
from typing import Any

from ps_trainer.config import Config
from ps_trainer.config.cluster import ClusterSettings
from ps_trainer.errors import Failure, UserError
from ps_trainer.launch.children import in_child
from ps_trainer.launch.plan import RankPlan, Role
from ps_trainer.launch.rendezvous import network
from ps_trainer.launch.rendezvous.cores import fair_share, own_cores
from ps_trainer.launch.rendezvous.group import STEP_SECONDS, RankGroup
from ps_trainer.launch.rendezvous.messages import JobIdentity, RankLocation, TrialPort

OWN_SETTINGS = {f"cluster.{key}" for key in ("rank", "address", "interface", "threads", "join_seconds")}
"""These may differ from rank to rank."""

CONNECT_SECONDS = 5.0
VISIBLE_SECONDS = 5.0


def local_plan(settings: ClusterSettings) -> RankPlan:
    """The plan of a local cluster, whose only rank runs every role."""
    servers = [Role("server", number) for number in range(settings.servers)]
    workers = [Role("worker", number, local_worker=number) for number in range(settings.workers)]
    cores = own_cores()
    return RankPlan(
        job=secrets.token_hex(8),
        rank=0,
        hosts=(socket.gethostname(),),
        workers=settings.workers,
        roles=(*servers, *workers),
        threads=settings.threads or fair_share(cores, [cores] * (len(servers) + len(workers))),
        interface=network.loopback_interface(),
        address=network.LOOPBACK,
    )


def agree_on_plan(config: Config, group: RankGroup) -> RankPlan:
    """The plan of one rank among several. Every rank calls this, and all go through its steps together."""
    settings, rank = config.cluster, group.rank
    who = f"rank {rank} on {socket.gethostname()}"
    [identity] = group.share(lambda: None if rank else _identity(config))
    group.share(lambda: _check_identity(_identity(config), identity, who))
    group.share(lambda: _check_size(settings.servers, group.size))
    locations = group.share(_location)
    interface, address = _connect_hosts(settings.interface, group, [each.host_id for each in locations], who)
    _check_output(config, group, identity.job, who)

    here = locations[rank]
    machine = [each.cores for each in locations if each.machine_id == here.machine_id]
    local_worker = sum(each.host_id == here.host_id for each in locations[settings.servers : rank])
    worker = rank - settings.servers
    return RankPlan(
        job=identity.job,
        rank=rank,
        hosts=tuple(each.host_name for each in locations),
        workers=group.size - settings.servers,
        roles=(Role("server", rank) if worker < 0 else Role("worker", worker, local_worker),),
        threads=settings.threads or fair_share(here.cores, machine),
        interface=interface,
        address=address,
    )


def _location() -> RankLocation:
    name, host, machine = socket.gethostname(), network.host_id(), network.machine_id()
    return RankLocation(host_name=name, host_id=host, machine_id=machine, cores=own_cores())


def _identity(config: Config) -> JobIdentity:
    versions = {"Python": f"{sys.version_info.major}.{sys.version_info.minor}"}
    for package in ("ps-trainer", "torch"):
        with suppress(metadata.PackageNotFoundError):
            # A suffix such as +cpu is dropped, since servers may well have torch's build without CUDA.
            versions[package] = metadata.version(package).partition("+")[0]
    settings = {key: value for key, value in _flatten(config.public()) if key not in OWN_SETTINGS}
    return JobIdentity(job=secrets.token_hex(8), versions=versions, settings=settings)


def _flatten(settings: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for key, value in settings.items():
        if isinstance(value, dict):
            yield from _flatten(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", json.dumps(value)


def _check_identity(own: JobIdentity, rank_0: JobIdentity, who: str) -> None:
    for found, wanted, fix in (
        (own.versions, rank_0.versions, "install the same versions on every host"),
        (own.settings, rank_0.settings, "give all the same config"),
    ):
        differences = [
            f"{key} is {found.get(key, 'not set')} there and {wanted.get(key, 'not set')} on rank 0"
            for key in sorted(found.keys() | wanted.keys())
            if found.get(key) != wanted.get(key)
        ]
        if differences:
            raise UserError(f"{who} differs from rank 0: {'; '.join(differences[:5])}; {fix}")


def _check_size(servers: int, size: int) -> None:
    if size <= servers:
        raise UserError(
            f"too few ranks: the job has {size}, but cluster.servers is {servers} and a worker "
            f"needs one more; start at least {servers + 1} ranks"
        )


def _connect_hosts(chosen: str | None, group: RankGroup, hosts: list[str], who: str) -> tuple[str, str]:
    """Checks that every host can reach every other, and returns this rank's interface and address."""
    if len(set(hosts)) == 1:
        return network.loopback_interface(), network.LOOPBACK

    def listen() -> TrialPort:
        towards_peer = next(iter(group.peers.values())).socket.getsockname()[0]
        interface = chosen or network.interface_of(towards_peer) or towards_peer
        address = network.address_of(interface)
        if network.is_loopback(address):
            raise UserError(
                f"the job has several hosts, but {who} would listen on {interface}, which is loopback; "
                f"set cluster.interface to one that they share (it has {', '.join(network.interfaces())})"
            )
        listener.bind((address, 0))
        listener.listen(socket.SOMAXCONN)
        return TrialPort(interface=interface, address=address, port=listener.getsockname()[1])

    def connect_to_each_host() -> None:
        for rank in sorted({hosts.index(host) for host in hosts}):
            try:
                socket.create_connection((ports[rank].address, ports[rank].port), CONNECT_SECONDS).close()
            except OSError as error:
                raise Failure(
                    f"{who} cannot reach rank {rank} at {ports[rank].address} on {ports[rank].interface} "
                    f"({error.strerror or error}); allow TCP on all ports between the hosts, or set "
                    "cluster.interface to a network that they share"
                ) from error

    with socket.socket() as listener:
        ports = group.share(listen)
        group.share(connect_to_each_host)
    return ports[group.rank].interface, ports[group.rank].address


def _check_output(config: Config, group: RankGroup, job: str, who: str) -> None:
    """Rank 0 writes a file that every rank must see. Each step runs in a fork, since s3fs starts a thread."""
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

    def in_fork(step: Callable[[Output], None]) -> None:
        what = f"the check of the output by {who}"
        in_child(lambda: step(Output(config.output, config.storage_options)), STEP_SECONDS - 5, what)

    try:
        group.share(lambda: None if group.rank else in_fork(write))
        group.share(lambda: in_fork(look))
    finally:
        if group.rank == 0:
            with suppress(Failure):
                in_fork(lambda output: output.remove(name))
