"""The loop of one rank: forks its roles, watches them and the other ranks, and obeys rank 0.

A fork shares the supervisor's loaded torch and kernels, so a replacement starts in milliseconds. That is
safe only while this process has one thread and never touches RPC, CUDA, OpenMP or MPI.
"""

import gc
import os
import signal
import threading
import time
from collections.abc import Callable
from functools import partial

from ps_trainer.config import Config
from ps_trainer.launch.channel import Channel, Message, readable
from ps_trainer.launch.children import Child, describe_error
from ps_trainer.launch.plan import Role, Seat
from ps_trainer.launch.signals import STOP_SIGNALS, SignalQueue, handling
from ps_trainer.launch.supervision.coordinator import Coordinator
from ps_trainer.launch.supervision.link import Link, beat_seconds

Play = Callable[[Config, Link], None]

LOADING_SECONDS = 600.0
"""How long another rank may take to import torch and compile kernels, during which it is silent."""


class Supervisor:
    def __init__(self, config: Config, seat: Seat, peers: dict[int, Channel], play: Play) -> None:
        """`peers` are all the other ranks on rank 0, and rank 0 on those."""
        self._config, self._seat, self._peers, self._play = config, seat, peers, play
        self._timeout = config.cluster.timeout_seconds
        self._interval = beat_seconds(self._timeout)
        self._coordinator = (
            Coordinator(config.cluster, config.train.strategy, len(seat.hosts)) if seat.rank == 0 else None
        )
        self._children: dict[Role, Child] = {}
        self._signals = SignalQueue()
        self._interrupted = False
        self._generation = 0
        self._ending: Message | None = None
        self._now = self._next_beat = 0.0
        self._silent_at = dict.fromkeys(peers.values(), LOADING_SECONDS)

    def run(self, warm_up: Callable[[Config], None]) -> Message:
        """Runs the job to its `end` order, which it returns. No role is left alive."""
        try:
            # Nothing needs saving yet, and an exception in the middle of an import may be swallowed.
            with handling(STOP_SIGNALS, lambda number: os._exit(128 + number)):
                warm_up(self._config)
            first: Message = {"kind": "ready"}
        except Exception as error:
            first = {"kind": "failed", **describe_error(error, self._name(self._seat.rank))}
        gc.freeze()  # or each fork's collector would copy every page of what is loaded
        try:
            with self._signals.collecting():
                self._report(first)
                while self._ending is None:
                    self._wait()
                    self._check_roles()
                    self._check_peers()
                    if self._coordinator:
                        self._command(self._coordinator.tick(self._now))
                return self._ending
        finally:
            self._halt(servers=True)
            self._signals.close()

    def _wait(self) -> None:
        """Sleeps until something arrives or is due, and reads what has arrived."""
        if self._now >= self._next_beat:
            self._next_beat = self._now + self._interval
            for peer in self._peers.values():
                peer.send("beat")
        due = min(self._next_beat, self._coordinator.next_deadline if self._coordinator else self._next_beat)
        began = time.monotonic()
        ready = readable([self._signals, *self._silent_at], due - self._now)
        # This clock stands still while the supervisor is frozen, so that it never takes its own sleep for
        # the silence of others.
        self._now += min(time.monotonic() - began, self._interval)
        for channel in ready:
            if isinstance(channel, Channel):
                channel.read()
                self._silent_at[channel] = self._now + self._timeout
        if self._signals in ready:
            for number in self._signals.take():
                self._on_signal(number)

    def _check_roles(self) -> None:
        for role, child in list(self._children.items()):
            channel = child.channel
            while channel.inbox and role in self._children:
                message = channel.inbox.popleft()
                if message["kind"] == "beat":
                    channel.send("beat")
                else:
                    self._report(message)
            if role not in self._children:  # halted over a report of this round
                continue
            silent = self._now > self._silent_at[channel]
            if channel.closed or silent or child.has_ended():
                how = self._end_role(role)
                if silent:
                    how = f"was silent for {self._timeout:g} seconds"
                cause = f"{role} (pid {child.pid} on {self._seat.hosts[self._seat.rank]}) {how}"
                server = role.kind == "server"
                self._report(
                    {"kind": "died", "generation": self._generation, "server": server, "cause": cause}
                )

    def _check_peers(self) -> None:
        for rank, peer in self._peers.items():
            while peer.inbox:
                (self._report if self._coordinator else self._obey)(peer.inbox.popleft())
            if peer.closed or self._now > self._silent_at[peer]:
                how = "is gone" if peer.closed else "has stopped answering"
                text = f"{self._name(rank)} {how}, so the job ends; launch it again to resume"
                self._command([{"kind": "end", "status": 1, "text": text, "without": rank}])

    def _on_signal(self, number: int) -> None:
        if number == signal.SIGTSTP:  # the terminal reaches only this process group
            self._signal_roles(signal.SIGSTOP)
            os.kill(os.getpid(), signal.SIGSTOP)
            self._signal_roles(signal.SIGCONT)
        elif number in STOP_SIGNALS:
            # Counted by each rank for itself, since a launcher passes one Ctrl-C on to all of them.
            again = self._interrupted and number == signal.SIGINT
            self._interrupted |= number == signal.SIGINT
            self._report({"kind": "signal", "number": number, "again": again})

    def _report(self, report: Message) -> None:
        if self._coordinator:
            self._command(self._coordinator.hear(report, self._now))
        else:
            self._peers[0].send(**report)

    def _command(self, orders: list[Message]) -> None:
        for order in orders:
            if self._coordinator and self._ending is None:
                for peer in self._peers.values():
                    peer.send(**order)
            self._obey(order)

    def _obey(self, order: Message) -> None:
        if self._ending is not None:
            return
        match order["kind"]:
            case "start":
                self._generation = order["generation"]
                self._tell_roles(order)
                for role in self._seat.roles:
                    if role not in self._children:
                        child = self._children[role] = Child(partial(self._become, role, order))
                        self._silent_at[child.channel] = self._now + self._timeout
            case "group" | "stop":
                self._tell_roles(order)
            case "halt":
                self._halt(servers=order["servers"])
            case "end":
                self._ending = order
                self._halt(servers=True)

    def _become(self, role: Role, start: Message, channel: Channel) -> None:
        """The life of a fork."""
        for sibling in self._children.values():
            sibling.disown()
        for peer in self._peers.values():
            peer.close()
        self._signals.close()
        link = Link(channel, self._seat, role, start, self._timeout)
        try:
            self._play(self._config, link)
        except BaseException as error:
            link.fail(error)
        else:
            if role == Role("server", 0):
                link.finish()
        threading.Event().wait()  # to be killed: an exit would look like a fault to the others

    def _tell_roles(self, order: Message) -> None:
        for child in self._children.values():
            child.channel.send(**order)

    def _signal_roles(self, number: int) -> None:
        for child in self._children.values():
            child.signal(number)

    def _halt(self, *, servers: bool) -> None:
        doomed = [role for role in self._children if servers or role.kind == "worker"]
        for role in doomed:  # all at once, so that none lives to complain of another
            self._children[role].signal(signal.SIGKILL)
        for role in doomed:
            self._end_role(role)

    def _end_role(self, role: Role) -> str:
        child = self._children.pop(role)
        del self._silent_at[child.channel]
        return child.end()

    def _name(self, rank: int) -> str:
        return f"rank {rank} on {self._seat.hosts[rank]}"
