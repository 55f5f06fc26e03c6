"""Works out one rank's roles, threads and address from the locations of all ranks."""

import secrets
import socket
from typing import Literal, NamedTuple

from ps_trainer.config.cluster import ClusterSettings
from ps_trainer.launch.rendezvous import network
from ps_trainer.launch.rendezvous.cores import fair_share, own_cores
from ps_trainer.launch.rendezvous.messages import Welcome
from ps_trainer.wire.private_network import PrivateNetwork
from ps_trainer.wire.secret import Secret


class Role(NamedTuple):
    kind: Literal["server", "worker"]
    number: int
    local_worker: int = 0  # a worker's number among the workers of its host, which picks its GPU

    def __str__(self) -> str:
        return f"{self.kind} {self.number}"


class RankPlan(NamedTuple):
    job: str  # an id that is unique to this launch, and the same on all ranks
    rank: int
    hosts: dict[int, str]  # the host name of each rank
    roles: list[Role]
    threads: int
    address: str = network.LOOPBACK
    is_alone: bool = True  # whether the job is a local cluster
    is_late: bool = False  # whether the job was running before this rank came
    folder: str | None = None  # if set, the job's Unix sockets lie in it, and it opens no port on the host
    secret: Secret | None = None
    private_network: PrivateNetwork | None = None  # if set, torch's ports lie in it


def local_plan(settings: ClusterSettings, folder: str | None, secret: Secret | None) -> RankPlan:
    """The plan of a local cluster, whose only rank runs every role."""
    roles = [Role("server", number) for number in range(settings.servers)]
    roles += [Role("worker", number, local_worker=number) for number in range(settings.workers)]
    threads = settings.threads or fair_share(cores := own_cores(), [cores] * len(roles))
    return RankPlan(
        secrets.token_hex(8), 0, {0: socket.gethostname()}, roles, threads, folder=folder, secret=secret
    )


def rank_plan(settings: ClusterSettings, welcome: Welcome, rank: int, secret: Secret | None) -> RankPlan:
    """The plan of one rank among several, which runs one role."""
    here, worker = welcome.locations[rank], rank - settings.servers
    neighbours = [each for each in welcome.locations.values() if each.host_id == here.host_id]
    local_worker = sum(settings.servers <= each.rank < rank for each in neighbours)
    role = Role("server", rank) if worker < 0 else Role("worker", worker, local_worker)
    machine = [each.cores for each in welcome.locations.values() if each.machine_id == here.machine_id]
    return RankPlan(
        welcome.job,
        rank,
        {each.rank: each.host_name for each in welcome.locations.values()},
        [role],
        threads=settings.threads or fair_share(here.cores, machine),
        address=network.LOOPBACK
        if welcome.on_loopback and not network.is_loopback(here.address)
        else here.address,
        is_alone=False,
        is_late=welcome.is_running,
        folder=welcome.folder,
        secret=secret,
    )
