"""How rank 0 receives the other ranks: all together at the start, and one by one while the job runs."""

import logging
import secrets
import time
from collections.abc import Iterator
from contextlib import ExitStack
from multiprocessing.connection import wait
from typing import Any

from ps_trainer.config import Config
from ps_trainer.errors import Failure, UserError
from ps_trainer.launch.channel import Channel, Done, Termination, broadcast
from ps_trainer.launch.rendezvous import network, preflight
from ps_trainer.launch.rendezvous.acceptor import Acceptor
from ps_trainer.launch.rendezvous.address import open_address, too_late
from ps_trainer.launch.rendezvous.messages import JoinRequest, Location, RankTaken, Welcome
from ps_trainer.launch.rendezvous.placement import Placement
from ps_trainer.launch.security import refuse_open_all_reduce

log = logging.getLogger("ps_trainer")

RETURN_SECONDS = 0.5
"""How long a rank 0 that replaces another waits for more ranks, once the first of them has returned."""


class RendezvousServer:
    def __init__(self, config: Config, placement: Placement, stack: ExitStack) -> None:
        """Opens rank 0's address. `stack` must last for the whole job, since it owns the sockets' folder."""
        self._config, self._placement, self._job = config, placement, secrets.token_hex(8)
        self.peers: dict[int, Channel] = {}
        """The connection to each other rank. The supervisor removes the ranks that it loses."""
        self._address, self._listener = open_address(config, placement, stack)
        self.acceptor = Acceptor(self._listener, self._address.token, placement.secret, placement.size)
        self._requests: dict[int, JoinRequest] = {}
        self._on_loopback = self._has_private_network = False

    def start(self) -> Welcome | Termination:
        """Gathers and checks the ranks, and sends all the outcome. Only an elastic job keeps listening."""
        config = self._config
        try:
            with preflight.introducing(config, self._placement, self._address, self._listener) as own:
                self._requests[0] = own
                self._gather()
                self._check_fit()
                with preflight.marking_output(config, self._job):
                    self._try_out()
        except Failure as error:
            ending = Termination.of(error, "rank 0")
            broadcast(self.peers.values(), ending)
            return ending
        finally:
            if not config.cluster.is_elastic:
                self.acceptor.close()
        broadcast(self.peers.values(), Done())
        return self._welcome(is_running=False)

    def admit(self, ready: list[Any]) -> Iterator[Location]:
        """Answers requests to join the running job, and yields the ranks that it has added to `peers`."""
        for request, channel in self.acceptor.arrivals(ready):
            rank = request.location.rank
            try:
                preflight.check_fit(request, self._requests[0], self._on_loopback)
            except UserError as error:
                channel.send(Termination.of(error, "rank 0"))
                channel.close()
                continue
            if rank == 0 or rank in self.peers:
                channel.send(RankTaken(host_name=self._requests[rank].location.host_name))
                channel.close()
                continue
            self._requests[rank], self.peers[rank] = request, channel
            channel.send(self._welcome(is_running=True))
            yield request.location

    def _gather(self) -> None:
        """Waits for all ranks. At the deadline, an elastic job starts if it has the ranks that it needs."""
        cluster, size = self._config.cluster, self._placement.size
        deadline, replaces = time.monotonic() + self._placement.join_seconds, False
        while missing := [rank for rank in range(1, size) if rank not in self.peers]:
            if (left := deadline - time.monotonic()) <= 0:
                who_failed = f"rank {', '.join(map(str, missing))} of {size} did not"
                workers = sum(rank >= cluster.servers for rank in self.peers)
                enough = missing[0] >= cluster.servers and workers >= cluster.min_workers
                if not (replaces or (enough and cluster.is_elastic)):
                    raise too_late(who_failed, self._address, self._placement)
                log.warning("%s arrive in time, and may join later", who_failed)
                return
            for request, channel in self.acceptor.arrivals(wait(self.acceptor.sources, left)):
                self._enter(request, channel)
                if request.returning and not replaces:
                    deadline, replaces = time.monotonic() + RETURN_SECONDS, True

    def _enter(self, request: JoinRequest, channel: Channel) -> None:
        rank, size = request.location.rank, self._placement.size
        if earlier := self.peers.get(rank):
            earlier.receive(0)  # finds out whether that process has ended since
        if request.size != size and not request.returning and rank < size:
            counts = f"rank {rank} counts {request.size} ranks, but rank 0 counts {size}"
            error = UserError(f"{counts}; give all the same cluster.world_size")
        elif rank == 0 or (earlier and not earlier.closed):
            error = UserError(f"two processes claim rank {rank}; give each its own cluster.rank")
        else:
            self._requests[rank], self.peers[rank] = request, channel
            return
        channel.send(Termination.of(error, "rank 0"))
        raise error

    def _check_fit(self) -> None:
        cluster, own = self._config.cluster, self._requests[0]
        # An elastic job on one host keeps its outward address, since other hosts may join later.
        is_private = any(map(network.is_loopback, (network.address_of(self._listener), own.location.address)))
        one_host = len({each.location.host_id for each in self._requests.values()}) == 1
        self._on_loopback = one_host and (is_private or not cluster.is_elastic)
        for _, request in sorted(self._requests.items()):
            preflight.check_fit(request, own, self._on_loopback)
        preflight.check_size(cluster, own.size)
        self._has_private_network = all(each.has_private_network for each in self._requests.values())
        if self._address.folder and not self._has_private_network:
            refuse_open_all_reduce(self._config)

    def _try_out(self) -> None:
        welcome = self._welcome(is_running=False)
        broadcast(self.peers.values(), welcome)
        preflight.try_out(self._config, welcome, 0)
        for rank, peer in sorted(self.peers.items()):
            reply = preflight.hear(peer, rank, preflight.CHECK_SECONDS)
            if isinstance(reply, Termination) and not (peer.closed and self._config.cluster.is_elastic):
                raise reply.exception()

    def _welcome(self, *, is_running: bool) -> Welcome:
        locations = {rank: self._requests[rank].location for rank in sorted([0, *self.peers])}
        return Welcome(
            job=self._job,
            locations=locations,
            on_loopback=self._on_loopback,
            folder=self._address.folder,
            has_private_network=self._has_private_network,
            is_running=is_running,
        )
