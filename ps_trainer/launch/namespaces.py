"""Makes the private network of a job on one host, and shares it between the job's supervisors.

Every step that changes a namespace runs in a fork. A system may refuse one halfway, and a supervisor must
then be as it was.
"""

import os
import socket
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from ps_trainer.config import Config
from ps_trainer.errors import Failure
from ps_trainer.launch.channel import Channel
from ps_trainer.launch.children import Child, in_child
from ps_trainer.strategies import STRATEGIES
from ps_trainer.wire.private_network import PrivateNetwork, inside

_SECONDS = 20.0
_LINK = "namespace-"


@contextmanager
def new_network(config: Config) -> Iterator[PrivateNetwork | None]:
    """Yields None if the job has no use for one, or the system forbids it."""
    cluster = config.cluster
    is_needed = not cluster.uses_zeromq or STRATEGIES[config.train.strategy].all_reduces
    with _if_usable(_make() if is_needed and not cluster.trusts_network else []) as network:
        yield network


def share(network: PrivateNetwork, folder: str) -> None:
    """Links this process's descriptors into the job's private folder, where `shared_network` finds them."""
    process = os.path.realpath("/proc/self")
    for number, descriptor in enumerate(network.descriptors):
        name = f"{_LINK}{number}-{os.fstat(descriptor).st_ino}"
        Path(folder, name).symlink_to(f"{process}/fd/{descriptor}")


@contextmanager
def shared_network(folder: str | None) -> Iterator[PrivateNetwork | None]:
    """Yields the network that rank 0 has shared, or None if there is none that this rank can enter."""
    links, descriptors = sorted(Path(folder).glob(f"{_LINK}*")) if folder else [], []
    with suppress(OSError):
        # In a container with process ids of its own, a link leads nowhere or to something else.
        if all(link.name.endswith(f"-{link.stat().st_ino}") for link in links):
            descriptors = [os.open(link, os.O_RDONLY) for link in links]
    with _if_usable(descriptors) as network:
        yield network


def _make() -> list[int]:
    def unshare(parent: Channel) -> None:
        with suppress(OSError):
            socket.send_fds(parent.socket, [b"!"], PrivateNetwork.unshare().descriptors)

    child = Child(unshare)
    try:
        _, descriptors, _, _ = socket.recv_fds(child.channel.socket, 1, 2)
    finally:
        child.end()
    for descriptor in descriptors:
        os.set_inheritable(descriptor, False)
    return descriptors


@contextmanager
def _if_usable(descriptors: list[int]) -> Iterator[PrivateNetwork | None]:
    if not descriptors:
        yield None
        return
    with closing(PrivateNetwork(*descriptors)) as network:
        yield network if _can_enter(network) else None


def _can_enter(network: PrivateNetwork) -> bool:
    def listen() -> None:
        network.adopt()
        inside(lambda: socket.create_server(("127.0.0.1", 0)).close())

    try:
        in_child(listen, _SECONDS, "the trial of the private network")
    except Failure:
        return False
    return True
