"""The start of a job of several ranks: all connect to rank 0, which has them checked and lets them begin."""

import secrets
import socket
import time
from contextlib import closing
from multiprocessing.connection import wait
from typing import Any

from ps_trainer.config import Config
from ps_trainer.errors import Failure, UserError
from ps_trainer.launch.channel import Channel, Done, Termination, broadcast
from ps_trainer.launch.rendezvous import network, preflight
from ps_trainer.launch.rendezvous.address import find_address
from ps_trainer.launch.rendezvous.door import Door
from ps_trainer.launch.rendezvous.messages import JoinRequest, RendezvousAddress, Welcome
from ps_trainer.launch.rendezvous.placement import Placement

CHECK_SECONDS = 30.0


class Meeting:
    def __init__(self, config: Config, placement: Placement) -> None:
        self.peers: dict[int, Channel] = {}
        """Rank 0 has a channel to every other rank, and each of those has one to rank 0."""
        self._config, self._placement = config, placement
        self._seconds = config.cluster.join_seconds or (120 if placement.launcher == "explicit" else 25)

    def attend(self) -> Welcome | Termination:
        """Returns a Welcome, or the Termination that all ranks have been sent. No port is left open."""
        with socket.socket() as listener, socket.socket() as trial:
            address = find_address(self._config.cluster, self._placement, listener, self._seconds)
            if self._placement.rank:
                return self._join(address, trial)
            try:
                return self._receive_all(listener, address, trial)
            except Failure as error:
                ending = Termination.of(error, "rank 0")
                broadcast(self.peers.values(), ending)
                return ending

    def _join(self, address: RendezvousAddress, trial: socket.socket) -> Welcome | Termination:
        rank_0 = self.peers[0] = self._connect(address)
        rank_0.send(preflight.introduce(self._config, self._placement, address.token, rank_0.socket, trial))
        welcome = self._hear(0, self._seconds + CHECK_SECONDS)
        if isinstance(welcome, Termination):
            return welcome
        try:
            preflight.try_out(self._config, welcome, self._placement.rank)
            rank_0.send(Done())
        except Failure as error:
            rank_0.send(Termination.of(error, f"rank {self._placement.rank}"))
        verdict = self._hear(0, 2 * CHECK_SECONDS)
        return verdict if isinstance(verdict, Termination) else welcome

    def _receive_all(
        self, listener: socket.socket, address: RendezvousAddress, trial: socket.socket
    ) -> Welcome:
        own = preflight.introduce(self._config, self._placement, address.token, listener, trial)
        with closing(Door(listener, address.token, own.size)) as door:
            requests = self._gather(door, address, own)
        preflight.check_fit(requests, self._config.cluster.servers)
        welcome = Welcome(job=secrets.token_hex(8), locations=[each.location for each in requests])
        with preflight.marking_output(self._config, welcome.job):
            broadcast(self.peers.values(), welcome)
            preflight.try_out(self._config, welcome, 0)
            for rank in sorted(self.peers):
                if isinstance(reply := self._hear(rank, CHECK_SECONDS), Termination):
                    raise reply.exception()
        broadcast(self.peers.values(), Done())
        return welcome

    def _gather(self, door: Door, address: RendezvousAddress, own: JoinRequest) -> list[JoinRequest]:
        """Waits for all ranks, and returns their requests in order."""
        deadline, requests = time.monotonic() + self._seconds, {0: own}
        while missing := [str(rank) for rank in range(own.size) if rank not in requests]:
            if (left := deadline - time.monotonic()) <= 0:
                raise self._too_late(f"rank {', '.join(missing)} of {own.size} did not", address)
            for request, channel in door.arrivals(wait(door.sources, left)):
                rank = request.location.rank
                if request.size != own.size:
                    counts = f"rank {rank} counts {request.size} ranks, but rank 0 counts {own.size}"
                    error = UserError(f"{counts}; give all the same cluster.world_size")
                elif rank in requests:
                    error = UserError(f"two processes claim rank {rank}; give each its own cluster.rank")
                else:
                    requests[rank], self.peers[rank] = request, channel
                    continue
                channel.send(Termination.of(error, "rank 0"))
                raise error
        return [requests[rank] for rank in sorted(requests)]

    def _connect(self, address: RendezvousAddress) -> Channel:
        deadline, cluster = time.monotonic() + self._seconds, self._config.cluster
        while True:
            try:
                host = socket.gethostbyname(address.host)
                if network.is_loopback(host):  # rank 0 is on this host, but may listen on another interface
                    host = network.own_address(address.host, cluster.interface, self._placement.one_host)
                return Channel.over_tcp(socket.create_connection((host, address.port), 5))
            except OSError as error:  # rank 0 may not be up yet, nor its name known
                if time.monotonic() > deadline:
                    who_failed = f"rank {self._placement.rank} on {socket.gethostname()} could not"
                    raise self._too_late(who_failed, address, f" ({error.strerror or error})") from error
                time.sleep(0.1)

    def _hear(self, rank: int, seconds: float) -> Any:
        error = f"rank {rank} was lost while the job started; see what it printed"
        return self.peers[rank].receive(seconds) or Termination(status=1, error=error, lost_rank=rank)

    def _too_late(self, who_failed: str, address: RendezvousAddress, reason: str = "") -> Failure:
        advice = "If they were, check the firewall, cluster.address and cluster.interface"
        if network.is_loopback(network.resolve(address.host) or "0.0.0.0"):
            advice = "That address is loopback: a job of several hosts needs another in cluster.address"
        return Failure(
            f"{who_failed} reach rank 0 at {address.host}:{address.port} within {self._seconds:g} "
            f"seconds{reason}; check that every rank was started, or allow more time with "
            f"cluster.join_seconds. {advice}"
        )
