"""Runs this process's part of a job: a whole local cluster, or one rank under a launcher."""

import importlib
import os
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

from ps_trainer.config import Config
from ps_trainer.errors import Failure
from ps_trainer.launch.channel import Channel, Termination
from ps_trainer.launch.children import in_child
from ps_trainer.launch.plan import RankPlan
from ps_trainer.launch.rendezvous.cores import keep_libraries_single_threaded
from ps_trainer.launch.rendezvous.group import RankGroup, StartRefused
from ps_trainer.launch.rendezvous.placement import find_placement
from ps_trainer.launch.rendezvous.preflight import agree_on_plan, local_plan
from ps_trainer.launch.signals import STOP_SIGNALS, handling
from ps_trainer.launch.supervision.coordinator import Coordinator
from ps_trainer.launch.supervision.link import Link
from ps_trainer.launch.supervision.supervisor import Supervisor

EXIT_SECONDS = 5.0
"""How long rank 0 may take to record why the job failed, and how long the others wait for it to exit."""

Play = Callable[[Config, Link], None]
WarmUp = Callable[[Config], None]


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


def run(config: Config, play: Play = _play, warm_up: WarmUp = _warm_up) -> int:
    """Returns 0, or 130 or 143 after a signal, and raises Failure if the job fails.

    A rank that shares its console with rank 0 returns the failure's status instead, so it is printed once.
    Call it in the main thread of a process that has done no work with torch: it forks.
    """
    keep_libraries_single_threaded()
    # torch warns of every closed connection and failed name look-up; the supervisor names the real cause.
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")
    placement = find_placement(config.cluster, os.environ)
    if placement is None:
        return _conclude(_supervise(config, local_plan(config.cluster), {}, play, warm_up), quiet=False)
    group = RankGroup(config.cluster, placement)
    try:
        with handling(STOP_SIGNALS, lambda number: sys.exit(128 + number)):
            group.connect()
            plan = agree_on_plan(config, group)
        ending = _supervise(config, plan, group.peers, play, warm_up)
    except StartRefused as refusal:
        ending = refusal.ending
    if ending.lost_rank == 0:
        return _conclude(ending, quiet=False)
    _let_rank_0_exit_first(group)
    return _conclude(ending, quiet=placement.quiet)


def _supervise(
    config: Config, plan: RankPlan, peers: dict[int, Channel], play: Play, warm_up: WarmUp
) -> Termination:
    os.environ["TP_SOCKET_IFNAME"] = plan.interface
    cluster = config.cluster.model_copy(update={"workers": plan.workers})
    config = config.model_copy(update={"cluster": cluster})
    survives_worker_loss = config.train.strategy == "async"
    coordinator = None if plan.rank else Coordinator(cluster, len(plan.hosts), survives_worker_loss)
    supervisor = Supervisor(plan, peers, coordinator, partial(play, config), cluster.timeout_seconds)
    ending = supervisor.run(partial(warm_up, config))
    if plan.rank == 0 and ending.error is not None:
        with suppress(Failure):  # the output may be the very thing that failed
            record = partial(_record_failure, config, plan.job, ending.error)
            in_child(record, EXIT_SECONDS, "recording the failure")
    return ending


def _record_failure(config: Config, job: str, error: str) -> None:
    from ps_trainer.monitor.live.monitor import record_failure

    record_failure(config, job, error)


def _let_rank_0_exit_first(group: RankGroup) -> None:
    """Launchers kill all ranks once one exits with an error, and only rank 0 prints the message."""
    if group.rank == 0:
        for peer in group.peers.values():
            peer.socket.detach()  # the connection now closes only when this process exits
        return
    deadline = time.monotonic() + EXIT_SECONDS
    with handling(STOP_SIGNALS, lambda _: None):
        while group.peers[0].receive(deadline - time.monotonic()):
            pass


def _conclude(ending: Termination, *, quiet: bool) -> int:
    if ending.error is not None and not quiet:
        raise ending.exception()
    return ending.status
