"""The loop of one rank: forks its roles, watches them and the other ranks, and obeys the coordinator.

A fork shares the supervisor's loaded torch and kernels, so a replacement starts in milliseconds. That is
safe only while this process has one thread and never touches RPC, CUDA, OpenMP or MPI.
"""

import gc
import os
import signal
import time
from collections.abc import Callable
from functools import partial

from ps_trainer.config import Config
from ps_trainer.launch.allocator import keep_freed_memory
from ps_trainer.launch.channel import Channel, Message, Termination, broadcast
from ps_trainer.launch.children import Children
from ps_trainer.launch.plan import RankPlan, Role
from ps_trainer.launch.private_folder import remove_folder
from ps_trainer.launch.rendezvous.server import RendezvousServer
from ps_trainer.launch.signals import STOP_SIGNALS, handling
from ps_trainer.launch.supervision import protocol
from ps_trainer.launch.supervision.coordinator import Coordinator
from ps_trainer.launch.supervision.link import Link, beat_seconds
from ps_trainer.strategies import STRATEGIES

LOADING_SECONDS = 600.0
"""How long another rank may take to import torch and compile kernels, during which it is silent."""

Play = Callable[[Config, Link], None]
Load = Callable[[Config], Play]
"""Imports and compiles what all roles share, and returns the function that runs one."""


class Supervisor:
    def __init__(
        self, config: Config, plan: RankPlan, peers: dict[int, Channel], rendezvous: RendezvousServer | None
    ) -> None:
        """Rank 0 has the coordinator, and every other rank as a peer. The others have only rank 0 as one."""
        self._config, self._plan, self._peers, self._rendezvous = config, plan, peers, rendezvous
        survives = STRATEGIES[config.train.strategy].survives_worker_loss
        self._coordinator = None if plan.rank else Coordinator(config.cluster, plan.hosts, survives)
        self._timeout = config.cluster.timeout_seconds
        self._interval = beat_seconds(self._timeout)
        self._children = Children[Role]()
        self._interrupted = False
        self._stop_status = 0
        self._generation = 0
        self._ending: Termination | None = None
        self._now = self._next_beat = 0.0
        self._silent_at: dict[Role | int, float] = dict.fromkeys(peers, LOADING_SECONDS)
        """For each role and each peer's rank: the time by which it must next be heard from."""

    def run(self, load: Load) -> Termination:
        """Runs the job until it ends. No role is left alive."""
        try:
            # A signal exits at once: nothing needs saving yet, and an import might swallow an exception.
            with handling(STOP_SIGNALS, self._exit_at_once):
                self._play = load(self._config)
            first_report: Message = self._ready()
        except Exception as error:
            first_report = Termination.of(error, self._name(self._plan.rank))
            if self._plan.is_late:  # the job goes on without this rank
                return first_report
        gc.freeze()  # otherwise garbage collection in each fork would copy the shared pages
        with self._children:
            self._report(first_report)
            while self._ending is None:
                self._wait()
                self._check_roles()
                self._check_peers()
                if self._coordinator:
                    self._obey(self._coordinator.tick(self._now))
            return self._ending

    def _exit_at_once(self, number: int) -> None:
        if self._plan.folder and self._coordinator:
            remove_folder(self._plan.folder)
        os._exit(128 + number)

    def _ready(self) -> protocol.Ready:
        rank, roles = self._plan.rank, self._plan.roles
        servers, workers = (
            [each.number for each in roles if each.kind == kind] for kind in ("server", "worker")
        )
        return protocol.Ready(rank=rank, name=self._name(rank), servers=servers, workers=workers)

    def _wait(self) -> None:
        """Sleeps until something arrives or is due, and reads what has arrived."""
        if self._now >= self._next_beat:
            self._next_beat = self._now + self._interval
            broadcast(self._peers.values(), protocol.Heartbeat())
        due = min(self._next_beat, self._coordinator.next_deadline if self._coordinator else self._next_beat)
        # Late ranks are admitted only after the start, since they look for server 0's lease in the output.
        rendezvous = self._rendezvous if self._generation else None
        sources = [*self._peers.values(), *(rendezvous.acceptor.sources if rendezvous else ())]
        began = time.monotonic()
        ready, stop_signals = self._children.wait(due - self._now, sources)
        # The clock advances by one interval at most, so a supervisor that was frozen itself does not take
        # that time for the silence of others.
        self._now += min(time.monotonic() - began, self._interval)
        heard: list[Role | int] = [role for role, child in self._children.items() if child.channel in ready]
        heard += [rank for rank, peer in self._peers.items() if peer in ready]
        self._silent_at.update(dict.fromkeys(heard, self._now + self._timeout))
        for arrival in rendezvous.admit(ready) if rendezvous else ():
            self._plan.hosts[arrival.rank] = arrival.host_name
            self._silent_at[arrival.rank] = self._now + LOADING_SECONDS
        for number in stop_signals:
            self._on_stop_signal(number)

    def _check_roles(self) -> None:
        for role, child in list(self._children.items()):
            channel = child.channel
            while channel.inbox and role in self._children:
                message = channel.inbox.popleft()
                if isinstance(message, protocol.Heartbeat):
                    channel.send(message)
                elif isinstance(message, protocol.Stalled):
                    limit = f"{self._config.cluster.stall_seconds:g} seconds (cluster.stall_seconds)"
                    self._replace(role, f"made no progress for {limit}\n{message.stack}")
                else:
                    self._report(message)
            if role not in self._children:  # a report above led to a Halt, which killed this role
                continue
            if self._now > self._silent_at[role]:
                self._replace(role, f"was silent for {self._timeout:g} seconds")
            elif child.has_ended():
                self._replace(role)

    def _replace(self, role: Role, why: str | None = None) -> None:
        pid, how = self._children[role].pid, self._children.pop(role).end()
        cause = f"{role} (pid {pid} on {self._plan.hosts[self._plan.rank]}) {why or how}"
        self._report(
            protocol.RoleDied(generation=self._generation, cause=cause, was_server=role.kind == "server")
        )

    def _check_peers(self) -> None:
        for rank, peer in list(self._peers.items()):
            while peer.inbox:
                (self._report if self._coordinator else self._obey)(peer.inbox.popleft())
            if peer.closed or self._now > self._silent_at[rank]:
                self._lose(
                    rank, f"{self._name(rank)} {'is gone' if peer.closed else 'has stopped answering'}"
                )

    def _lose(self, rank: int, cause: str) -> None:
        if not self._config.cluster.is_elastic:
            error = f"{cause}, so the job ends; launch it again to resume"
            self._obey(Termination(status=1, error=error, lost_rank=rank))
        elif rank:
            self._peers.pop(rank).close()
            self._report(protocol.RankLost(rank=rank, cause=cause))
        elif self._stop_status:
            self._obey(Termination(status=self._stop_status))
        else:
            self._obey(Termination(status=1, error=cause, lost_rank=0))

    def _on_stop_signal(self, number: int) -> None:
        # Each rank counts its own Ctrl-Cs, since a launcher passes a single one on to every rank.
        again = self._interrupted and number == signal.SIGINT
        self._interrupted |= number == signal.SIGINT
        self._stop_status = 128 + number
        self._report(protocol.Signalled(number=number, again=again))

    def _report(self, report: Message) -> None:
        if self._coordinator:
            self._obey(self._coordinator.hear(report, self._now))
        else:
            self._peers[0].send(report)

    def _obey(self, order: Message | None) -> None:
        """Carries out an order on this rank. Rank 0 first passes it on to the other ranks."""
        if order is None or self._ending is not None:
            return
        if self._coordinator:
            broadcast(self._peers.values(), order)
        if isinstance(order, protocol.Start | protocol.RendezvousOpen | protocol.Stop):
            broadcast([child.channel for child in self._children.values()], order)
        match order:
            case protocol.Start():
                self._generation = order.generation
                for role in self._plan.roles:
                    numbers = order.servers if role.kind == "server" else order.workers
                    if role.number in numbers and role not in self._children:
                        self._children.start(role, partial(self._run_role, role, order))
                        self._silent_at[role] = self._now + self._timeout
            case protocol.Halt():
                self._children.end(role for role in self._children if order.servers or role.kind == "worker")
            case Termination():
                self._ending = order
                self._children.end(self._children)

    def _run_role(self, role: Role, start: protocol.Start, channel: Channel) -> None:
        """Runs in the fork, and never returns."""
        for peer in self._peers.values():
            peer.close()
        if self._rendezvous:
            self._rendezvous.acceptor.close()
        if self._plan.private_network:
            self._plan.private_network.adopt()
        keep_freed_memory(128 if role.kind == "worker" else 16)
        Link(channel, self._plan, role, start, self._config.cluster).run(partial(self._play, self._config))

    def _name(self, rank: int) -> str:
        return f"rank {rank} on {self._plan.hosts[rank]}"
