"""Assembles a server or a worker from its parts, and runs it in this process."""

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from functools import partial
from typing import NoReturn

import torch

from passes.commit.committer import Committer
from passes.commit.dense_net import DenseNet
from passes.execution.cluster import Cluster
from passes.execution.dispatch import Dispatcher
from passes.requests import RequestWatcher
from passes.run import run
from ps_trainer.config import Config
from ps_trainer.config.cluster import ClusterSettings
from ps_trainer.errors import Failure
from ps_trainer.launch.rendezvous.network import is_loopback
from ps_trainer.launch.supervision.link import Link
from ps_trainer.monitor.live.logs import start_logging
from ps_trainer.monitor.live.monitor import Monitor
from ps_trainer.outages import OutagePolicy, log_outage, waiting_for_outages
from ps_trainer.store.donefile import Donefile
from ps_trainer.store.lease import Lease
from ps_trainer.store.output import Output
from ps_trainer.wire.keepalive import watch_connections
from ps_trainer.wire.messages import Hello, Outage
from ps_trainer.wire.transport import Transport, TransportError
from server.policies.base import Observer
from server.service import Server
from worker.loop import Worker


def play(config: Config, link: Link) -> None:
    """Returns only in server 0, when the run is over."""
    sys.setswitchinterval(0.0005)  # by default a busy Python thread keeps the others waiting for 5 ms
    torch.set_num_threads(link.threads)
    torch.set_flush_denormal(True)
    if not is_loopback(link.address):
        # The supervisors find a lost host in half that time, and so name it as the cause.
        watch_connections(2 * config.cluster.timeout_seconds)
    # Lost hosts leave gaps in the workers' numbers, but the transport's ranks must be consecutive.
    rank = config.cluster.servers + link.workers.index(link.index) if link.role == "worker" else link.index
    transport = _transport(config.cluster, link, rank)
    role = _work if link.role == "worker" else _serve if rank else lead
    with _outage_policy(config, link, partial(_tell_server_0, transport) if rank else log_outage):
        role(config, link, transport)


def _transport(settings: ClusterSettings, link: Link, rank: int) -> Transport:
    """Imports only the transport in use, so that ZeroMQ works with a torch that has no RPC."""
    if settings.uses_zeromq or not (settings.trusts_network or link.has_private_network):
        from ps_trainer.wire.zeromq.transport import ZeroMq

        return ZeroMq(rank, settings.timeout_seconds, link.address, link.folder, link.secret)
    from ps_trainer.wire.torch_rpc import TorchRpc

    return TorchRpc(rank, settings.timeout_seconds)


def _outage_policy(
    config: Config, link: Link, report: Callable[[str | None], None]
) -> AbstractContextManager:
    seconds = 60 * config.cluster.outage_minutes
    return waiting_for_outages(OutagePolicy(seconds, link.stopping, report, link.follows_commit))


def _tell_server_0(transport: Transport, awaited: str | None) -> None:
    with suppress(Exception):  # this process may not have joined yet, and only `status` depends on it
        transport.call(0, Outage(transport.rank, awaited))


def lead(config: Config, link: Link, transport: Transport) -> None:
    """Server 0 holds a shard like any server, and also runs the pass loop."""
    output = Output(config.output, config.storage_options)
    with Lease(output, link.job, link.supervisor_pid) as lease:
        donefile = Donefile(output)
        net = DenseNet(config)
        start_logging(config, "server-0", console=True)
        monitor = Monitor(config, output, link.job)
        cluster = Cluster(config, transport, link, monitor)
        dispatcher = Dispatcher(cluster)
        committer = Committer(config, output, lease, donefile, cluster, net, dispatcher.fail)
        requests = RequestWatcher(output)
        observer = Observer(dispatcher.on_applied, lambda: link.stopping.is_set() or requests.has_arrived)
        transport.serve(dispatcher.handlers())
        transport.serve(Server(config, 0, observer).handlers())
        transport.serve({Outage: lambda outage: monitor.outage(outage.rank, outage.awaited)})
        try:
            with (
                _outage_policy(config, link, partial(monitor.outage, 0)),
                committer.checker.running(monitor.damage),
                requests.running(),
            ):
                ending = run(config, net, cluster, dispatcher, committer, requests, monitor)
        except Exception as error:
            monitor.close("failed", str(error) if isinstance(error, Failure) else repr(error))
            raise
        monitor.close(ending, None)


def _serve(config: Config, link: Link, transport: Transport) -> NoReturn:
    transport.serve(Server(config, link.index).handlers())
    rendezvous = link.next_rendezvous()
    start_logging(config, f"server-{link.index}", console=False)  # by now server 0 holds the output's lease
    while True:
        try:
            transport.join(*rendezvous, config.cluster.servers + len(link.workers))
        except TransportError as error:
            link.lost(str(error))
        rendezvous = link.next_rendezvous()


def _work(config: Config, link: Link, transport: Transport) -> NoReturn:
    worker = Worker(config, transport, transport.rank - config.cluster.servers, link.local_worker)
    transport.serve(worker.handlers())
    rendezvous = link.next_rendezvous()
    start_logging(config, f"worker-{link.index}", console=False)
    try:
        transport.join(*rendezvous, config.cluster.servers + len(link.workers))
        servers, timeout = range(config.cluster.servers), config.cluster.timeout_seconds
        for call in [transport.call(server, Hello(), timeout) for server in servers]:
            call.answer()
        worker.run()
    except TransportError as error:
        link.lost(str(error))
    while True:  # a worker is never reused: the supervisor replaces this process
        link.next_rendezvous()
