"""What one rank has to run: the result of the rendezvous, and the input of its supervisor."""

from dataclasses import dataclass
from typing import Literal, NamedTuple


class Role(NamedTuple):
    kind: Literal["server", "worker"]
    number: int
    local_worker: int = 0
    """A worker's number among the workers of its host, which picks its GPU."""

    def __str__(self) -> str:
        return f"{self.kind} {self.number}"


@dataclass(frozen=True)
class RankPlan:
    job: str
    """An id that is unique to this launch, and the same on all ranks."""
    rank: int
    hosts: tuple[str, ...]
    """The host name of each rank."""
    workers: int
    roles: tuple[Role, ...]
    """One role under a launcher; all roles in a local cluster."""
    threads: int
    interface: str
    address: str
