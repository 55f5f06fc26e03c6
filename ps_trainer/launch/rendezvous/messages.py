"""The messages between ranks before any role starts, in the order in which they are sent."""

from typing import NamedTuple

from ps_trainer.launch.channel import Message
from ps_trainer.launch.rendezvous.cores import Cores
from ps_trainer.wire.addresses import with_port


class RendezvousAddress(Message):
    """Where rank 0 listens. The token distinguishes this job's ranks from those of another job."""

    host: str
    port: int
    token: str
    folder: str | None = None
    """If set, the ranks meet at a Unix socket in this folder, and the job opens no port on the host."""

    @property
    def socket_path(self) -> str:
        return f"{self.folder}/join"

    def __str__(self) -> str:
        return self.socket_path if self.folder else with_port(self.host, self.port)


class Location(NamedTuple):
    """Where a rank runs. Equal `host_id`s mean a shared loopback, and equal `machine_id`s shared cores."""

    rank: int
    host_name: str
    host_id: str
    machine_id: str
    cores: Cores
    interfaces: list[str]
    interface: str  # the interface that its role uses in a job of several hosts
    address: str  # its IP address on that interface
    port: int  # a temporary port at that address, with which other hosts test the connection

    def __str__(self) -> str:
        return f"rank {self.rank} on {self.host_name}"


class JoinRequest(Message):
    """A rank's first message to rank 0. Its size, versions and settings must match those of rank 0."""

    token: str
    size: int
    versions: dict[str, str]
    settings: dict[str, str]
    location: Location
    returning: bool = False  # whether this rank was in the job before, and has lost rank 0
    has_private_network: bool = False  # whether it can enter the one that rank 0 shares


class RankTaken(Message):
    """Rank 0's reply if the running job already has a process with the requested rank."""

    host_name: str


class Welcome(Message):
    """Rank 0's reply to a rank that it accepts. `job` is an id that is unique to this launch."""

    job: str
    locations: dict[int, Location]  # by rank
    on_loopback: bool  # whether the roles listen on loopback, and not at their locations' addresses
    folder: str | None  # if set, the job's Unix sockets lie in it, and it opens no port on the host
    has_private_network: bool  # whether the roles use the one that rank 0 shares in that folder
    is_running: bool  # whether the job has started without this rank
