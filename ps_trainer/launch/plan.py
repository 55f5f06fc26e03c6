"""What one supervisor has to run, once the ranks have agreed."""

from dataclasses import dataclass
from typing import Literal, NamedTuple


class Role(NamedTuple):
    kind: Literal["server", "worker"]
    number: int
    local_worker: int = 0

    def __str__(self) -> str:
        return f"{self.kind} {self.number}"


@dataclass(frozen=True)
class Seat:
    job: str
    """Unique to this launch, and the same on all ranks."""
    rank: int
    hosts: tuple[str, ...]
    """The host name of each rank."""
    workers: int
    roles: tuple[Role, ...]
    """One under a launcher; all of them in a local cluster."""
    threads: int
    interface: str
    address: str
