"""The restart protocol: the messages between roles, their supervisors and the coordinator on rank 0.

A *generation* is one attempt at running all roles together; each restart begins a new one. Reports travel
from a role to its supervisor and on to the coordinator, whose orders go to every supervisor and its roles.

    a start      Ready, from every rank -> Start -> RendezvousOpen -> Joined
    a restart    RoleDied or ContactLost -> Halt -> Start -> RendezvousOpen -> Joined
    a new host   Ready, or RankLost for one that is gone -> Halt -> Start -> RendezvousOpen -> Joined
    a stop       Signalled -> Stop -> Finished -> Termination
    a failure    Termination, from whoever raised -> Termination, to every supervisor

`Termination` is defined beside `Channel`, since the rendezvous sends it too.
"""

from ps_trainer.launch.channel import Message


class Heartbeat(Message):
    """Supervisors send it to each other. A role sends it to its supervisor, which sends one back."""


class Ready(Message):
    """Report: a supervisor has loaded torch and the kernels, and can fork the roles of these numbers."""

    rank: int
    name: str
    servers: list[int]
    workers: list[int]


class RankLost(Message):
    """Report of rank 0's supervisor in an elastic job: another supervisor is gone or silent."""

    rank: int
    cause: str


class Start(Message):
    """Order: fork those of these servers and workers that are not running."""

    generation: int
    cause: str | None  # why the generation before this one ended; further lines hold a stack
    stopping: bool
    has_committed: bool  # whether the job has committed since it was launched
    servers: list[int]
    workers: list[int]
    missing: str | None  # the absent roles that the job needs. If set, server 0 logs it, and no role joins


class RendezvousOpen(Message):
    """Report of server 0, passed on as an order to all roles: the generation's rendezvous is here."""

    generation: int
    host: str
    port: int


class Joined(Message):
    """Report of server 0: every role has joined the generation."""

    generation: int


class Committed(Message):
    """Report of server 0: the job made progress, which resets the restart budget and the back-off."""


class ContactLost(Message):
    """Report of a role: a call to another role failed."""

    generation: int
    cause: str


class Stalled(Message):
    """From a role to its supervisor, which kills it: a thread has made no progress for too long."""

    stack: str


class RoleDied(Message):
    """Report of a supervisor: one of its roles exited, or was silent or stalled and has been killed."""

    generation: int
    cause: str
    was_server: bool


class Halt(Message):
    """Order: kill the workers, and with `servers` the servers too."""

    servers: bool


class Signalled(Message):
    """Report of a supervisor: it received SIGTERM or Ctrl-C. `again` marks a second Ctrl-C."""

    number: int
    again: bool


class Stop(Message):
    """Order: finish the steps in flight, and commit."""


class Finished(Message):
    """Report of server 0: the run is over, or has stopped as ordered."""
