"""Runs this process's part of a job: a whole local cluster, or one rank under a launcher."""

import importlib
import os
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from ps_trainer.config import Config
from ps_trainer.errors import Failure
from ps_trainer.launch.channel import Channel, Message
from ps_trainer.launch.children import in_child, rebuild_error
from ps_trainer.launch.plan import Seat
from ps_trainer.launch.rendezvous.cores import keep_libraries_single_threaded
from ps_trainer.launch.rendezvous.group import CalledOff, Meeting
from ps_trainer.launch.rendezvous.placement import find_placement
from ps_trainer.launch.rendezvous.preflight import agree_on_seat, local_seat
from ps_trainer.launch.signals import STOP_SIGNALS, handling
from ps_trainer.launch.supervision.link import Link
from ps_trainer.launch.supervision.supervisor import Play, Supervisor

LAST_WORDS_SECONDS = 5.0


def _warm_up(config: Config) -> None:
    # Users have files named server.py and worker.py too, and their folder may come first on the path.
    sys.path.insert(0, str(Path(__file__).parents[2]))
    try:
        for package in ("server", "worker", "passes"):
            importlib.import_module(package)
    finally:
        del sys.path[0]
    from ps_trainer.launch import roles

    roles.warm_up(config)


def _play(config: Config, link: Link) -> None:
    from ps_trainer.launch import roles

    roles.play(config, link)


def run(config: Config, play: Play = _play, warm_up: Callable[[Config], None] = _warm_up) -> int:
    """Returns 0, or 130 or 143 after a signal, and raises Failure if the job fails.

    A rank that shares its console with rank 0 returns the failure's status instead, so it is printed once.
    Call it in the main thread of a process that has done no work with torch: it forks.
    """
    keep_libraries_single_threaded()
    # torch warns of every closed connection and failed name look-up; the supervisor names the real cause.
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")
    placement = find_placement(config.cluster, os.environ)
    if placement is None:
        return _conclude(_supervise(config, local_seat(config.cluster), {}, play, warm_up), quiet=False)
    meeting = Meeting(config.cluster, placement)
    try:
        with handling(STOP_SIGNALS, lambda number: sys.exit(128 + number)):
            meeting.convene()
            seat = agree_on_seat(config, meeting)
        ending = _supervise(config, seat, meeting.peers, play, warm_up)
    except CalledOff as called_off:
        ending = called_off.order
    abandoned = ending.get("without") == 0
    if not abandoned:
        _let_rank_0_leave_first(meeting)
    return _conclude(ending, quiet=placement.quiet and not abandoned)


def _supervise(
    config: Config, seat: Seat, peers: dict[int, Channel], play: Play, warm_up: Callable[[Config], None]
) -> Message:
    os.environ["TP_SOCKET_IFNAME"] = seat.interface
    cluster = config.cluster.model_copy(update={"workers": seat.workers})
    config = config.model_copy(update={"cluster": cluster})
    ending = Supervisor(config, seat, peers, play).run(warm_up)
    if seat.rank == 0 and ending["text"] is not None:

        def record() -> None:
            from ps_trainer.monitor.live.monitor import record_failure

            record_failure(config, seat.job, ending["text"])

        with suppress(Failure):  # the output may be the very thing that failed
            in_child(record, LAST_WORDS_SECONDS, "recording the failure")
    return ending


def _let_rank_0_leave_first(meeting: Meeting) -> None:
    """Launchers kill all ranks once one exits with an error, and it is rank 0 that has the message."""
    if meeting.rank == 0:
        for peer in meeting.peers.values():
            peer.socket.detach()  # open until this process ends
        return
    deadline = time.monotonic() + LAST_WORDS_SECONDS
    with handling(STOP_SIGNALS, lambda _: None):
        while meeting.peers[0].receive(deadline - time.monotonic()):
            pass


def _conclude(ending: Message, *, quiet: bool) -> int:
    if ending["text"] is not None and not quiet:
        raise rebuild_error(ending)
    return ending["status"]
