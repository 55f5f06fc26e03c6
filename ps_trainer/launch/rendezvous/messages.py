"""What ranks tell each other before any role starts, in the order in which they do."""

from ps_trainer.launch.channel import Message
from ps_trainer.launch.rendezvous.cores import Cores


class RendezvousAddress(Message):
    """Where rank 0 listens. The token tells this job's ranks from those of another job."""

    host: str
    port: int
    token: str


class JoinRequest(Message):
    """A rank's first message to rank 0."""

    token: str
    rank: int
    size: int


class JobIdentity(Message):
    """Rank 0's id for this launch, and the versions and settings that every rank must match."""

    job: str
    versions: dict[str, str]
    settings: dict[str, str]


class RankLocation(Message):
    """Where a rank runs. Ranks with one `host_id` share loopback, and those with one `machine_id` cores."""

    host_name: str
    host_id: str
    machine_id: str
    cores: Cores


class TrialPort(Message):
    """A port on the interface that a rank's role will use, opened for the other hosts to try."""

    interface: str
    address: str
    port: int
