"""Connects every rank to rank 0, and lets the ranks run a step together and share its results."""

import socket
import time
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import wait
from typing import Any, NoReturn, TypeVar, cast

from ps_trainer.config.cluster import ClusterSettings
from ps_trainer.errors import Failure, UserError
from ps_trainer.launch.channel import Channel, Done, Message, Termination, broadcast
from ps_trainer.launch.rendezvous import network
from ps_trainer.launch.rendezvous.address import find_address
from ps_trainer.launch.rendezvous.messages import JoinRequest, RendezvousAddress
from ps_trainer.launch.rendezvous.placement import Placement

SEND_SECONDS = 5.0
STEP_SECONDS = 25.0
MOST_UNKNOWN_CONNECTIONS = 256

Result = TypeVar("Result", bound=Message)


class StartRefused(Exception):
    """The job ends before any role has started. Every rank that could be told has the same `ending`."""

    def __init__(self, ending: Termination) -> None:
        self.ending = ending


class RankGroup:
    def __init__(self, settings: ClusterSettings, placement: Placement) -> None:
        self.rank, self.size = placement.rank, placement.size
        self.peers: dict[int, Channel] = {}
        """Rank 0 has a channel to every other rank, and each of those has one to rank 0."""
        self._settings, self._placement = settings, placement
        self._join_seconds = settings.join_seconds or (120 if placement.launcher == "explicit" else 25)

    def connect(self) -> None:
        """Returns once all ranks are connected. From then on no port is open."""
        with socket.socket() as listener:
            address = find_address(self._settings, self._placement, listener, self._join_seconds)
            if self.rank:
                self.peers[0] = self._connect_to_rank_0(address)
                self.peers[0].send(JoinRequest(token=address.token, rank=self.rank, size=self.size))
                self._hear_rank_0(self._join_seconds + STEP_SECONDS)
                return
            try:
                self._admit_all(listener, address)
            except Failure as error:
                self._refuse(Termination.of(error, "rank 0"))
            broadcast(self.peers.values(), Done())

    def share(self, step: Callable[[], Result | None]) -> list[Result]:
        """Runs `step` on every rank, and returns the results that are not None, in the order of the ranks.

        If the step fails on any rank, this raises StartRefused on all of them.
        """
        try:
            own: Message = step() or Done()
        except Exception as error:
            own = Termination.of(error, f"rank {self.rank}")
        if self.rank:
            self.peers[0].send(own)
            results = list(iter(lambda: self._hear_rank_0(STEP_SECONDS + 2), Done()))
        else:
            results = self._collect(own)
            broadcast(self.peers.values(), *results, Done())
        return cast(list[Result], results)

    def _collect(self, own: Message) -> list[Message]:
        deadline, results = time.monotonic() + STEP_SECONDS, []
        for rank in range(self.size):
            reply = self.peers[rank].receive(deadline - time.monotonic()) if rank else own
            reply = reply or Termination(status=1, error=f"rank {rank} was lost while the job started")
            if isinstance(reply, Termination):
                self._refuse(reply)
            if reply != Done():
                results.append(reply)
        return results

    def _connect_to_rank_0(self, address: RendezvousAddress) -> Channel:
        deadline = time.monotonic() + self._join_seconds
        interface, one_host = self._settings.interface, self._placement.one_host
        while True:
            try:
                host = socket.gethostbyname(address.host)
                if network.is_loopback(host):  # rank 0 is on this host, but may listen on another interface
                    host = network.own_address(address.host, interface, one_host)
                return _channel(socket.create_connection((host, address.port), SEND_SECONDS))
            except OSError as error:  # rank 0 may not be up yet, nor its name known
                if time.monotonic() > deadline:
                    who_failed = f"rank {self.rank} on {socket.gethostname()} could not"
                    raise self._too_late(who_failed, address, f" ({error.strerror or error})") from error
                time.sleep(0.1)

    def _admit_all(self, listener: socket.socket, address: RendezvousAddress) -> None:
        """Anything may connect to the port, so a connection that stays silent must not hold up the others."""
        deadline = time.monotonic() + self._join_seconds
        unknown: list[Channel] = []
        listener.setblocking(False)
        try:
            while len(self.peers) < self.size - 1:
                if (left := deadline - time.monotonic()) <= 0:
                    missing = [str(rank) for rank in range(1, self.size) if rank not in self.peers]
                    raise self._too_late(f"rank {', '.join(missing)} of {self.size} did not", address)
                ready: list[Any] = wait([listener, *(each.socket for each in unknown)], left)
                for channel in [each for each in unknown if each.socket in ready]:
                    channel.read()
                    if channel.inbox or channel.closed:
                        unknown.remove(channel)
                        self._admit(channel, address.token)
                if listener in ready:
                    with suppress(OSError):
                        unknown.append(_channel(listener.accept()[0]))
                if len(unknown) > MOST_UNKNOWN_CONNECTIONS + self.size:
                    unknown.pop(0).close()
        finally:
            for channel in unknown:
                channel.close()

    def _admit(self, channel: Channel, token: str) -> None:
        request = channel.receive(0)
        if not isinstance(request, JoinRequest) or request.token != token or request.rank <= 0:
            return channel.close()
        rank = request.rank
        if request.size != self.size:
            counts = f"rank {rank} counts {request.size} ranks, but rank 0 counts {self.size}"
            error = UserError(f"{counts}; give all the same cluster.world_size")
        elif rank in self.peers or rank >= self.size:
            error = UserError(f"two processes claim rank {rank}; give each its own cluster.rank")
        else:
            self.peers[rank] = channel
            return None
        channel.send(Termination.of(error, "rank 0"))
        channel.close()
        raise error

    def _hear_rank_0(self, seconds: float) -> Message:
        reply = self.peers[0].receive(seconds)
        if reply is None:
            raise Failure(f"rank {self.rank} lost rank 0 while the job started; see what rank 0 printed")
        if isinstance(reply, Termination):
            raise StartRefused(reply)
        return reply

    def _refuse(self, ending: Termination) -> NoReturn:
        broadcast(self.peers.values(), ending)
        raise StartRefused(ending)

    def _too_late(self, who_failed: str, address: RendezvousAddress, reason: str = "") -> Failure:
        advice = "If they were, check the firewall, cluster.address and cluster.interface"
        if network.is_loopback(network.resolve(address.host) or "0.0.0.0"):
            advice = "That address is loopback: a job of several hosts needs another in cluster.address"
        return Failure(
            f"{who_failed} reach rank 0 at {address.host}:{address.port} within {self._join_seconds:g} "
            f"seconds{reason}; check that every rank was started, or allow more time with "
            f"cluster.join_seconds. {advice}"
        )


def _channel(connection: socket.socket) -> Channel:
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    connection.settimeout(SEND_SECONDS)
    return Channel(connection)
