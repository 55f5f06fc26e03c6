"""How a rank other than rank 0 joins a job: at its start, while it runs, or again after losing rank 0."""

import logging
import socket
import time
from contextlib import suppress
from typing import Any

from ps_trainer.config import Config
from ps_trainer.errors import Failure
from ps_trainer.launch.channel import Channel, Done, Message, Termination, between_ranks
from ps_trainer.launch.private_folder import check_private
from ps_trainer.launch.rendezvous import network, preflight
from ps_trainer.launch.rendezvous.address import find_address, too_late
from ps_trainer.launch.rendezvous.messages import RankTaken, RendezvousAddress, Welcome
from ps_trainer.launch.rendezvous.placement import Placement
from ps_trainer.launch.rendezvous.tls import TlsChannel

log = logging.getLogger("ps_trainer")

RETRY_SECONDS = 0.1
CONNECT_SECONDS = 5.0

JoinReply = tuple[Welcome | Termination, Channel]
"""Rank 0's reply to a request to join, and the connection to rank 0."""


def join(config: Config, placement: Placement) -> JoinReply:
    deadline, warned = time.monotonic() + placement.join_seconds, False
    while True:
        answer, rank_0 = _ask(config, placement, deadline, returning=False)
        if not isinstance(answer, RankTaken):
            return answer, rank_0
        # The other process may be on a lost host, which rank 0 notices only after cluster.timeout_seconds.
        rank_0.close()
        taken = f"rank {placement.rank} is taken by a process on {answer.host_name}"
        if time.monotonic() > deadline:
            raise Failure(f"{taken}; give each process its own cluster.rank")
        if not warned:
            log.warning("%s; waiting up to %g seconds for it to go", taken, placement.join_seconds)
        warned = True
        time.sleep(RETRY_SECONDS)


def rejoin(config: Config, placement: Placement, loss: str) -> JoinReply:
    """Waits for rank 0 or its replacement. A permanent refusal, such as a wrong secret, ends the wait."""
    minutes = config.cluster.outage_minutes
    log.warning("%s; waiting up to %g minutes for it or its replacement", loss, minutes)
    deadline = time.monotonic() + 60 * minutes
    while time.monotonic() < deadline:
        with suppress(Failure):
            answer, rank_0 = _ask(config, placement, deadline, returning=True)
            if isinstance(answer, Welcome) or (isinstance(answer, Termination) and answer.status != 1):
                return answer, rank_0
            rank_0.close()
        time.sleep(RETRY_SECONDS)
    raise Failure(f"{loss}, and was not back within {minutes:g} minutes (cluster.outage_minutes)")


def _ask(config: Config, placement: Placement, deadline: float, *, returning: bool) -> tuple[Any, Channel]:
    address, rank_0 = _connect(config, placement, deadline)
    with preflight.introducing(config, placement, address, rank_0.socket) as request:
        request.returning = returning
        rank_0.send(request)
        seconds = placement.join_seconds + preflight.CHECK_SECONDS
        answer = preflight.hear(rank_0, 0, config.cluster.timeout_seconds if returning else seconds)
        if not isinstance(answer, Welcome):
            return answer, rank_0
        try:
            preflight.try_out(config, answer, placement.rank)
            result: Message = Done()
        except Failure as error:
            if answer.is_running:  # the job goes on without this rank
                rank_0.close()
                return Termination.of(error, f"rank {placement.rank}"), rank_0
            result = Termination.of(error, f"rank {placement.rank}")
        if answer.is_running:
            return answer, rank_0
        rank_0.send(result)
        verdict = preflight.hear(rank_0, 0, 2 * preflight.CHECK_SECONDS)
        return verdict if isinstance(verdict, Termination) else answer, rank_0


def _connect(config: Config, placement: Placement, deadline: float) -> tuple[RendezvousAddress, Channel]:
    address = None
    while True:
        # torchrun keeps the old address across a restart, until the new rank 0 replaces it.
        if address is None or placement.launcher == "torchrun":
            address = find_address(config.cluster, placement, {})
        try:
            connection, secret = between_ranks(_dial(config, placement, address)), placement.secret
            return address, TlsChannel(connection, secret, accepted=False) if secret else Channel(connection)
        except OSError as error:  # rank 0 may not be listening yet, or not be in DNS
            if time.monotonic() > deadline:
                who_failed = f"rank {placement.rank} on {socket.gethostname()} could not"
                raise too_late(who_failed, address, placement, f" ({error.strerror or error})") from error
            time.sleep(RETRY_SECONDS)


def _dial(config: Config, placement: Placement, address: RendezvousAddress) -> socket.socket:
    if address.folder:
        check_private(address.folder)
        with socket.socket(socket.AF_UNIX) as connection:
            connection.connect(address.socket_path)
            return connection.dup()
    host = network.look_up(address.host)
    if network.is_loopback(host):  # rank 0 is on this host, but may listen on another interface
        host = network.own_address(address.host, config.cluster.interface, placement.one_host)
    return socket.create_connection((host, address.port), CONNECT_SECONDS)
