"""The ranks of a job before it starts: each connected to rank 0, and able to share a value with all."""

import socket
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from ps_trainer.config.cluster import ClusterSettings
from ps_trainer.errors import Failure, UserError
from ps_trainer.launch.channel import Channel, Message, readable
from ps_trainer.launch.children import describe_error
from ps_trainer.launch.rendezvous import network
from ps_trainer.launch.rendezvous.address import Door, address_of_door, find_door, join_seconds
from ps_trainer.launch.rendezvous.placement import Placement

SEND_SECONDS = 5.0
STEP_SECONDS = 25.0
MOST_STRANGERS = 256


class CalledOff(Exception):
    """The job ends before it began. Every rank that could be told has the same `end` order."""

    def __init__(self, order: Message) -> None:
        self.order = order


class Meeting:
    def __init__(self, settings: ClusterSettings, placement: Placement) -> None:
        self.rank, self.size = placement.rank, placement.size
        self.peers: dict[int, Channel] = {}
        """All the other ranks on rank 0, and rank 0 on those."""
        self._settings, self._placement = settings, placement
        self._join_seconds = join_seconds(settings, placement)

    def convene(self) -> None:
        """Returns once all ranks are there. From then on no port is open."""
        with socket.socket() as listener:
            door = find_door(self._settings, self._placement, listener)
            if self.rank:
                self._knock(door)
                self._await_rank_0(self._join_seconds + STEP_SECONDS)
                return
            try:
                self._admit_all(listener, door)
            except Failure as error:
                raise self._call_off(describe_error(error, "rank 0")) from error
            self._tell_all({"kind": "complete"})

    def share(self, work: Callable[[], Any]) -> list[Any]:
        """Every rank's result of `work`, by rank. If it raises on any, the job is called off on all."""
        try:
            own: Message = {"kind": "value", "value": work()}
        except Exception as error:
            own = {"kind": "failed", **describe_error(error, f"rank {self.rank}")}
        if self.rank:
            self.peers[0].send(**own)
            return self._await_rank_0(STEP_SECONDS + 2)["values"]
        deadline = time.monotonic() + STEP_SECONDS
        values = []
        for rank in range(self.size):
            reply = self.peers[rank].receive(max(deadline - time.monotonic(), 0.1)) if rank else own
            if reply is None:
                reply = {"kind": "failed", "status": 1, "text": f"rank {rank} was lost while the job started"}
            if reply["kind"] == "failed":
                raise self._call_off(reply)
            values.append(reply["value"])
        self._tell_all({"kind": "values", "values": values})
        return values

    def _knock(self, door: Door) -> None:
        deadline = time.monotonic() + self._join_seconds
        while True:
            try:
                connection = socket.create_connection((self._route_to(door), door.port), SEND_SECONDS)
                break
            except OSError as error:  # rank 0 may not be up yet, nor its name known
                if time.monotonic() > deadline:
                    raise Failure(
                        f"rank {self.rank} on {socket.gethostname()} could not reach rank 0 at {door.host}:"
                        f"{door.port} within {self._join_seconds:g} seconds ({error.strerror or error}); "
                        + _advice(door)
                    ) from error
                time.sleep(0.1)
        self.peers[0] = _channel(connection)
        self.peers[0].send("hello", token=door.token, rank=self.rank, size=self.size)

    def _route_to(self, door: Door) -> str:
        address = socket.gethostbyname(door.host)
        if network.is_loopback(address):  # perhaps only this host's name for itself
            return address_of_door(self._settings, door.host, self._placement.one_host)
        return address

    def _admit_all(self, listener: socket.socket, door: Door) -> None:
        """Whoever connects is a stranger until it says hello, and never holds up the others."""
        deadline = time.monotonic() + self._join_seconds
        strangers: list[Channel] = []
        listener.setblocking(False)
        try:
            while len(self.peers) < self.size - 1:
                if (left := deadline - time.monotonic()) <= 0:
                    missing = [str(rank) for rank in range(1, self.size) if rank not in self.peers]
                    raise Failure(
                        f"rank {', '.join(missing)} of {self.size} did not reach rank 0 at {door.host}:"
                        f"{door.port} within {self._join_seconds:g} seconds; " + _advice(door)
                    )
                ready = readable([listener, *strangers], left)
                for stranger in [each for each in strangers if each in ready]:
                    stranger.read()
                    if stranger.inbox or stranger.closed:
                        strangers.remove(stranger)
                        self._admit(stranger, door)
                if listener in ready:
                    with suppress(OSError):
                        strangers.append(_channel(listener.accept()[0]))
                if len(strangers) > MOST_STRANGERS + self.size:
                    strangers.pop(0).close()
        finally:
            for stranger in strangers:
                stranger.close()

    def _admit(self, channel: Channel, door: Door) -> None:
        match channel.inbox.popleft() if channel.inbox else None:
            case {"kind": "hello", "token": door.token, "rank": int(rank), "size": int(size)} if rank > 0:
                if size == self.size and rank < size and rank not in self.peers:
                    self.peers[rank] = channel
                    return
                text = (
                    f"rank {rank} counts {size} ranks, but rank 0 counts {self.size}; "
                    "give all the same cluster.world_size"
                    if size != self.size
                    else f"two processes claim rank {rank}; give each its own cluster.rank"
                )
                channel.send("end", status=UserError.exit_status, text=text)
                channel.close()
                raise UserError(text)
        channel.close()

    def _await_rank_0(self, seconds: float) -> Message:
        reply = self.peers[0].receive(seconds)
        if reply is None:
            raise Failure(f"rank {self.rank} lost rank 0 while the job started; see what rank 0 printed")
        if reply["kind"] == "end":
            raise CalledOff(reply)
        return reply

    def _call_off(self, error: Message) -> CalledOff:
        order = {**error, "kind": "end"}
        self._tell_all(order)
        return CalledOff(order)

    def _tell_all(self, message: Message) -> None:
        for peer in self.peers.values():
            peer.send(**message)


def _channel(connection: socket.socket) -> Channel:
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    connection.settimeout(SEND_SECONDS)
    return Channel(connection)


def _advice(door: Door) -> str:
    advice = "check that every rank was started, or allow more time with cluster.join_seconds"
    if network.is_loopback(network.resolve(door.host) or "0.0.0.0"):
        return f"{advice}. That address is loopback: a job of several hosts needs another in cluster.address"
    return f"{advice}. If they were, check the firewall, cluster.address and cluster.interface"
