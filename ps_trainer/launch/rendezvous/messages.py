"""What ranks tell each other before any role starts, in the order in which they do."""

from typing import NamedTuple

from ps_trainer.launch.channel import Message
from ps_trainer.launch.rendezvous.cores import Cores
from ps_trainer.wire.addresses import with_port


class RendezvousAddress(Message):
    """Where rank 0 listens. The token tells this job's ranks from those of another job."""

    host: str
    port: int
    token: str
    folder: str | None = None
    """If it is set, the whole job has Unix sockets in it, and no port."""

    @property
    def socket_path(self) -> str:
        return f"{self.folder}/join"

    def __str__(self) -> str:
        return self.socket_path if self.folder else with_port(self.host, self.port)


class Location(NamedTuple):
    """Where a rank runs. Ranks with one `host_id` share loopback, and those with one `machine_id` cores."""

    rank: int
    host_name: str
    host_id: str
    machine_id: str
    cores: Cores
    interfaces: list[str]
    interface: str  # the one that its role uses in a job of several hosts
    address: str  # on that interface
    port: int  # open at that address, for the other hosts to try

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


class RankTaken(Message):
    """Rank 0's answer if the running job has a process of that rank."""

    host_name: str


class Welcome(Message):
    """Rank 0's answer. `job` is an id that is unique to this launch."""

    job: str
    locations: dict[int, Location]  # by rank
    on_loopback: bool  # whether the roles listen there, and not at their locations' addresses
    folder: str | None  # where they have Unix sockets instead
    is_running: bool  # whether the job has started without this rank
