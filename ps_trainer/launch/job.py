"""Runs this process's part of a job: a whole local cluster, or one rank under a launcher."""

import importlib
import logging
import os
import sys
import time
from contextlib import AbstractContextManager, ExitStack, suppress
from functools import partial
from pathlib import Path

from ps_trainer.config import Config
from ps_trainer.errors import Failure
from ps_trainer.launch.channel import Channel, Termination
from ps_trainer.launch.children import in_child
from ps_trainer.launch.namespaces import new_network, shared_network
from ps_trainer.launch.plan import RankPlan, local_plan, rank_plan
from ps_trainer.launch.private_folder import folder_path, private_folder
from ps_trainer.launch.rendezvous import network
from ps_trainer.launch.rendezvous.cores import keep_libraries_single_threaded
from ps_trainer.launch.rendezvous.joining import join, rejoin
from ps_trainer.launch.rendezvous.messages import Welcome
from ps_trainer.launch.rendezvous.placement import Placement, find_placement
from ps_trainer.launch.rendezvous.server import RendezvousServer
from ps_trainer.launch.security import prepare_transport, refuse_open_all_reduce, what_stays_open
from ps_trainer.launch.signals import STOP_SIGNALS, handling
from ps_trainer.launch.supervision.supervisor import Load, Play, Supervisor
from ps_trainer.wire.secret import Secret

log = logging.getLogger("ps_trainer")

EXIT_SECONDS = 5.0
"""How long rank 0 may take to record why the job failed, and how long the others wait for it to exit."""


def _load_roles(config: Config) -> Play:
    # A user's own server.py or worker.py may come earlier on the path than our packages of those names.
    sys.path.insert(0, str(Path(__file__).parents[2]))
    try:
        for package in ("server", "worker", "passes"):
            importlib.import_module(package)
    finally:
        del sys.path[0]
    from ps_trainer.launch import kernels, roles

    kernels.warm_up(config)
    return roles.play


def run(config: Config, load: Load = _load_roles) -> int:
    """Returns 0, or 130 or 143 after a signal, and raises Failure if the job fails.

    A rank that shares its console with rank 0 returns the failure's status instead, so it is printed once.
    This function forks, so call it in the main thread of a process that has done no work with torch.
    """
    keep_libraries_single_threaded()
    # torch warns of every closed connection and failed name look-up; the supervisor names the real cause.
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")
    # Otherwise `torch.cuda.is_available()` in the file of `data.reader` would break CUDA for every fork.
    os.environ.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")
    secret = prepare_transport(config.cluster)
    if placement := find_placement(config.cluster, os.environ):
        placement = placement._replace(secret=secret)
        workers = max(1, placement.size - config.cluster.servers)
        config = config.model_copy(update={"cluster": config.cluster.model_copy(update={"workers": workers})})
        ending = (_run_other_rank if placement.rank else _run_rank_0)(config, placement, load)
    else:
        ending = _run_alone(config, secret, load)
    if ending.error is not None and not (placement and placement.quiet and ending.lost_rank != 0):
        raise ending.exception()
    return ending.status


def _run_alone(config: Config, secret: Secret | None, load: Load) -> Termination:
    cluster = config.cluster
    with ExitStack() as stack:
        if not (private_network := stack.enter_context(new_network(config))):
            refuse_open_all_reduce(config)
        needs_folder = cluster.uses_zeromq or not (cluster.trusts_network or private_network)
        folder = stack.enter_context(private_folder(folder_path())) if needs_folder else None
        plan = local_plan(cluster, folder, secret)._replace(private_network=private_network)
        return _supervise(config, plan, {}, load)


def _run_rank_0(config: Config, placement: Placement, load: Load) -> Termination:
    with ExitStack() as stack:
        with _exiting_on_signals():
            rendezvous = RendezvousServer(config, placement, stack)
            outcome = rendezvous.start()
        if isinstance(outcome, Welcome):
            outcome = _supervise_rank(config, placement, outcome, rendezvous.peers, load, rendezvous)
    # Launchers kill all ranks once one exits with an error, so rank 0, which prints it, must exit first.
    for peer in rendezvous.peers.values():
        peer.socket.detach()  # the connection now closes only when this process exits
    return outcome


def _run_other_rank(config: Config, placement: Placement, load: Load) -> Termination:
    with _exiting_on_signals():
        outcome, rank_0 = join(config, placement)
    while isinstance(outcome, Welcome):
        outcome = _supervise_rank(config, placement, outcome, {0: rank_0}, load)
        if outcome.lost_rank == 0 and config.cluster.is_elastic:
            rank_0.close()
            with _exiting_on_signals():
                outcome, rank_0 = rejoin(config, placement, str(outcome.error))
    if outcome.lost_rank != 0 and not config.cluster.is_elastic:
        deadline = time.monotonic() + EXIT_SECONDS
        with handling(STOP_SIGNALS, lambda _: None):
            while rank_0.receive(deadline - time.monotonic()):
                pass
    return outcome


def _exiting_on_signals() -> AbstractContextManager[None]:
    return handling(STOP_SIGNALS, lambda number: sys.exit(128 + number))


def _supervise_rank(
    config: Config,
    placement: Placement,
    welcome: Welcome,
    peers: dict[int, Channel],
    load: Load,
    rendezvous: RendezvousServer | None = None,
) -> Termination:
    plan = rank_plan(config.cluster, welcome, placement.rank, placement.secret)
    with shared_network(welcome.folder if welcome.has_private_network else None) as private_network:
        if welcome.has_private_network and not private_network:
            error = f"rank {plan.rank} cannot enter the job's private network; if rank 0 still runs, "
            return Termination(status=1, error=f"{error}set cluster.transport to zmq on all ranks")
        return _supervise(config, plan._replace(private_network=private_network), peers, load, rendezvous)


def _supervise(
    config: Config,
    plan: RankPlan,
    peers: dict[int, Channel],
    load: Load,
    rendezvous: RendezvousServer | None = None,
) -> Termination:
    if plan.rank == 0:
        for warning in what_stays_open(config, plan.secret, over_tcp=not plan.folder):
            log.warning("warning: %s", warning)
    interface = network.interface_of(plan.address) or "lo"
    os.environ.update(TP_SOCKET_IFNAME=interface, GLOO_SOCKET_IFNAME=interface)
    os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={interface}")
    if plan.private_network:  # a connection that is made later, by another thread, would be on the host
        os.environ.update(NCCL_SOCKET_IFNAME="=lo", NCCL_RUNTIME_CONNECT="0", TORCH_GLOO_LAZY_INIT="0")
    ending = Supervisor(config, plan, peers, rendezvous).run(load)
    if plan.rank == 0 and ending.error is not None:
        from ps_trainer.monitor.live.monitor import record_failure

        with suppress(Failure):  # the failure may be that the output cannot be written
            in_child(partial(record_failure, config, plan.job, ending.error), EXIT_SECONDS, "the last record")
    return ending
