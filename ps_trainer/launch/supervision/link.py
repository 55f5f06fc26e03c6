"""A role's side of the restart protocol: its connection to its supervisor."""

import math
import os
import signal
import threading
import time
from collections.abc import Callable

from ps_trainer import progress
from ps_trainer.config.cluster import ClusterSettings
from ps_trainer.launch.channel import Channel, Message, Termination
from ps_trainer.launch.children import flush_console
from ps_trainer.launch.plan import RankPlan, Role
from ps_trainer.launch.supervision import protocol

MOST_CAUSES = 20
"""How many causes of restarts are kept for server 0, which cannot log them while it waits for data."""


def beat_seconds(timeout_seconds: float) -> float:
    return min(1.0, timeout_seconds / 5)


class Link:
    """Tells a role who it is and which generation to join. A thread sends heartbeats and receives orders."""

    def __init__(
        self, channel: Channel, plan: RankPlan, role: Role, start: protocol.Start, settings: ClusterSettings
    ) -> None:
        self.role, self.index, self.local_worker = role
        self.address, self.job, self.threads = plan.address, plan.job, plan.threads
        self.folder, self.secret = plan.folder, plan.secret
        self.has_private_network = plan.private_network is not None
        self.supervisor_pid = os.getppid()
        self.stopping = threading.Event()
        self.workers = start.workers
        """The numbers of the workers in the generation that this role last began to join."""
        self.follows_commit = start.has_committed
        """Whether the job had committed before this role was forked."""
        self._channel, self._sending, self._order_arrived = channel, threading.Lock(), threading.Condition()
        self._start = start  # the newest order of each kind
        self._rendezvous = protocol.RendezvousOpen(generation=0, host="", port=0)
        self._causes = [start.cause]
        self._generation = 0  # the generation that this role last began to join
        self._forked_in = start.generation
        if start.stopping:
            self.stopping.set()
        # The other ranks drop a frozen supervisor. Its roles must then die, to release the output's lease.
        max_silence = math.inf if plan.is_alone else settings.timeout_seconds
        arguments = beat_seconds(settings.timeout_seconds), max_silence, settings.stall_seconds
        threading.Thread(target=self._listen, args=arguments, name="link", daemon=True).start()

    @property
    def is_outdated(self) -> bool:
        """Whether a newer generation has been started."""
        return self._start.generation > self._generation

    def next_generation(self) -> tuple[int, list[str], str | None]:
        """For server 0: waits for a new generation.

        Returns its number, the causes of the restarts since the last call, and any roles that it lacks.
        """
        with progress.waiting(), self._order_arrived:
            self._order_arrived.wait_for(lambda: self.is_outdated)
            self._generation, self.workers = self._start.generation, self._start.workers
            causes, self._causes = self._causes, []
            return self._generation, list(filter(None, causes)), self._start.missing

    def announce(self, generation: int, port: int) -> None:
        """For server 0: tells the other roles that the generation's rendezvous is open at this port."""
        self._send(protocol.RendezvousOpen(generation=generation, host=self.address, port=port))

    def joined(self) -> None:
        self._send(protocol.Joined(generation=self._generation))

    def next_rendezvous(self) -> tuple[int, str, int]:
        """For the other roles: waits for server 0 to announce a new generation, with its host and port."""
        with progress.waiting(), self._order_arrived:
            self._order_arrived.wait_for(lambda: self._rendezvous.generation > self._generation)
            self._generation, self.workers = self._rendezvous.generation, self._start.workers
            return self._generation, self._rendezvous.host, self._rendezvous.port

    def lost(self, reason: str) -> None:
        """Reports a transport error. That ends this role's generation, if nothing else has ended it."""
        cause = f"{self.role} {self.index} lost contact: {reason}"
        self._send(protocol.ContactLost(generation=self._generation or self._forked_in, cause=cause))

    def committed(self) -> None:
        self._send(protocol.Committed())

    def run(self, play: Callable[["Link"], None]) -> None:
        """Runs the role, and reports how that ended. An exception ends the job on every rank."""
        try:
            with progress.working():
                play(self)
            report: Message = protocol.Finished()
        except BaseException as error:
            report = Termination.of(error, f"{self.role} {self.index}")
        flush_console()
        self._send(report)
        threading.Event().wait()  # the supervisor kills the role; an exit would be reported as a death

    def _send(self, report: Message) -> None:
        with self._sending:
            self._channel.send(report)

    def _listen(self, interval: float, max_silence: float, stall_seconds: float) -> None:
        """Kills this role and all that it started once the supervisor is gone, or silent for too long."""
        unanswered = 0  # counted in beats, so that the time that this process spends frozen does not count
        while not self._channel.closed and unanswered * interval <= max_silence:
            stack = progress.find_stall(interval, stall_seconds + interval)
            self._send(protocol.Stalled(stack=stack) if stack else protocol.Heartbeat())
            unanswered += 1
            next_beat = time.monotonic() + interval
            while order := self._channel.receive(next_beat - time.monotonic()):
                unanswered = 0
                self._obey(order)
        os.killpg(0, signal.SIGKILL)

    def _obey(self, order: Message) -> None:
        with self._order_arrived:
            match order:
                case protocol.Start():
                    self._start, self._causes = order, [*self._causes[-MOST_CAUSES:], order.cause]
                case protocol.RendezvousOpen():
                    self._rendezvous = order
                case protocol.Stop():
                    self.stopping.set()
            self._order_arrived.notify_all()
