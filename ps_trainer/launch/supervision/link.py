"""A role's side of the restart protocol: its connection to its supervisor."""

import math
import os
import signal
import threading
import time

from ps_trainer.launch.channel import Channel, Message, Termination
from ps_trainer.launch.children import flush_console
from ps_trainer.launch.plan import RankPlan, Role
from ps_trainer.launch.supervision import protocol

BEATS_PER_TIMEOUT = 5


def beat_seconds(timeout_seconds: float) -> float:
    return min(1.0, timeout_seconds / BEATS_PER_TIMEOUT)


class Link:
    """Tells a role who it is and which generation to join. A thread sends heartbeats and receives orders."""

    def __init__(
        self, channel: Channel, plan: RankPlan, role: Role, start: protocol.Start, timeout: float
    ) -> None:
        self.role, self.index, self.local_worker = role
        self.address, self.job, self.threads = plan.address, plan.job, plan.threads
        self.supervisor_pid = os.getppid()
        self.stopping = threading.Event()
        if start.stopping:
            self.stopping.set()
        self._channel = channel
        self._sending = threading.Lock()
        self._order_arrived = threading.Condition()
        self._start = start  # the newest order of each kind
        self._store = protocol.StoreOpen(generation=0, host="", port=0)
        self._generation = 0  # the one that this role last set out to join
        self._forked_in = start.generation
        self._report_next_commit = True
        # Other ranks end the job if this supervisor freezes. Its roles must then die too, to free the output.
        patience = timeout if len(plan.hosts) > 1 else math.inf
        threading.Thread(
            target=self._listen, args=(beat_seconds(timeout), patience), name="link", daemon=True
        ).start()

    def next_generation(self) -> tuple[int, str | None]:
        """For server 0: waits for a new generation, and returns it and why the one before it ended."""
        with self._order_arrived:
            self._order_arrived.wait_for(lambda: self._start.generation > self._generation)
            self._generation, self._report_next_commit = self._start.generation, True
            return self._generation, self._start.cause

    def announce(self, generation: int, port: int) -> None:
        """For server 0: tells the other roles that the generation's store is open at this port."""
        self._send(protocol.StoreOpen(generation=generation, host=self.address, port=port))

    def joined(self) -> None:
        self._send(protocol.Joined(generation=self._generation))

    def next_group(self) -> tuple[int, str, int]:
        """For the other roles: waits for server 0 to announce a new generation, with its host and port."""
        with self._order_arrived:
            self._order_arrived.wait_for(lambda: self._store.generation > self._generation)
            self._generation = self._store.generation
            return self._generation, self._store.host, self._store.port

    def lost(self, reason: str) -> None:
        """Reports a transport error. That ends this role's generation, if nothing else has ended it."""
        cause = f"{self.role} {self.index} lost contact: {reason}"
        self._send(protocol.ContactLost(generation=self._generation or self._forked_in, cause=cause))

    def committed(self) -> None:
        """For server 0. After a generation's first commit, only those during a restart need reporting."""
        if self._report_next_commit:
            self._report_next_commit = self._generation != self._start.generation
            self._send(protocol.Committed())

    def finish(self) -> None:
        flush_console()
        self._send(protocol.Finished())

    def fail(self, exception: BaseException) -> None:
        """Ends the job on every rank with this exception."""
        flush_console()
        self._send(Termination.of(exception, f"{self.role} {self.index}"))

    def _send(self, report: Message) -> None:
        with self._sending:
            self._channel.send(report)

    def _listen(self, interval: float, patience: float) -> None:
        """Kills this role and all that it started once the supervisor is gone, or silent for too long."""
        unanswered = 0  # counted in beats, so that the time that this process spends frozen does not count
        while not self._channel.closed and unanswered * interval <= patience:
            self._send(protocol.Heartbeat())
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
                    self._start = order
                case protocol.StoreOpen():
                    self._store = order
                case protocol.Stop():
                    self.stopping.set()
                case _:
                    return
            self._order_arrived.notify_all()
