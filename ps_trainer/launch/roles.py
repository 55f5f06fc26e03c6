"""Assembles a server or a worker in its own process, and plays that role."""

import sys
from typing import NoReturn

import torch

from passes import run
from passes.cluster import Cluster
from passes.dispatch import Dispatcher
from passes.job import Job
from passes.net import Net
from ps_trainer.config import Config
from ps_trainer.errors import Failure
from ps_trainer.launch.allocator import keep_freed_memory
from ps_trainer.launch.kernels import warm_up
from ps_trainer.launch.supervision.link import Link
from ps_trainer.monitor.live.logs import start_logging
from ps_trainer.monitor.live.monitor import Monitor
from ps_trainer.store.donefile import Donefile
from ps_trainer.store.history import History
from ps_trainer.store.lease import Lease
from ps_trainer.store.output import Output
from ps_trainer.wire import transport
from ps_trainer.wire.messages import Hello
from ps_trainer.wire.transport import Call, TransportError
from server.service import Server
from server.sweep import Observer
from worker.loop import Worker

__all__ = ["play", "warm_up"]


def play(config: Config, link: Link) -> None:
    """Returns only in server 0, when the run is over."""
    sys.setswitchinterval(0.0005)  # or a busy Python thread keeps the RPC threads waiting for 5 ms
    keep_freed_memory(128 if link.role == "worker" else 16)
    torch.set_num_threads(link.threads)
    torch.set_flush_denormal(True)
    if link.role == "worker":
        _work(config, link)
    elif link.index:
        _serve(config, link)
    else:
        _lead(config, link)


def _lead(config: Config, link: Link) -> None:
    output, net = Output(config.output, config.storage_options), Net(config)
    with Lease(output, link.job, link.supervisor_pid) as lease:
        donefile = Donefile(output)
        start_logging(config, "server-0", console=True)
        monitor = Monitor(config, output, link.job)
        cluster = Cluster(config.cluster, link, monitor)
        dispatcher = Dispatcher(cluster, fixed_order=config.train.strategy == "sync")
        transport.serve(dispatcher.handlers())
        transport.serve(Server(config, 0, Observer(dispatcher.count, link.stopping)).handlers())
        job = Job(config, output, lease, donefile, History(output), monitor, cluster, dispatcher, net)
        try:
            net.trace_if_in_doubt()
            state = run.run(job)
        except Exception as error:
            monitor.close("failed", str(error) if isinstance(error, Failure) else repr(error))
            raise
        monitor.close(state, None)


def _serve(config: Config, link: Link) -> NoReturn:
    transport.serve(Server(config, link.index, None).handlers())
    logging_started = False
    while True:
        _, host, port = link.next_group()
        if not logging_started:  # only now is the output known to be this job's
            start_logging(config, f"server-{link.index}", console=False)
            logging_started = True
        try:
            _join(config, link.index, host, port)
        except TransportError as error:
            link.lost(str(error))


def _work(config: Config, link: Link) -> NoReturn:
    worker = Worker(config, link.index, link.local_worker)
    transport.serve(worker.handlers())
    _, host, port = link.next_group()
    start_logging(config, f"worker-{link.index}", console=False)
    try:
        _join(config, config.cluster.servers + link.index, host, port)
        for call in [Call(n, Hello(), config.cluster.timeout_seconds) for n in range(config.cluster.servers)]:
            call.answer()
        worker.run()
    except TransportError as error:
        link.lost(str(error))
    while True:  # until the supervisor replaces this process
        link.next_group()


def _join(config: Config, rank: int, host: str, port: int) -> None:
    cluster = config.cluster
    transport.join(rank, cluster.servers + cluster.workers, host, port, cluster.timeout_seconds)
