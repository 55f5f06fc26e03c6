"""A role's line to its supervisor."""

import os
import signal
import threading
import time
from typing import Any

from ps_trainer.launch.channel import Channel, Message, readable
from ps_trainer.launch.children import describe_error, flush_console
from ps_trainer.launch.plan import Role, Seat

BEATS_PER_TIMEOUT = 5


def beat_seconds(timeout_seconds: float) -> float:
    return min(1.0, timeout_seconds / BEATS_PER_TIMEOUT)


class Link:
    """Tells a role who it is and which generation to join. A thread sends heartbeats and listens."""

    def __init__(self, channel: Channel, seat: Seat, role: Role, start: Message, timeout: float) -> None:
        self.role = role.kind
        self.index = role.number
        self.local_worker = role.local_worker
        self.address = seat.address
        self.job = seat.job
        self.threads = seat.threads
        self.supervisor_pid = os.getppid()
        self.restarts: int = start["restarts"]
        self.stopping = threading.Event()
        if start["stopping"]:
            self.stopping.set()
        self._channel = channel
        self._sending = threading.Lock()
        self._news = threading.Condition()
        self._newest = {"start": start, "group": {"generation": 0}}
        self._generation = 0  # the one this role last set out to join
        self._born_in: int = start["generation"]
        self._commit_matters = True
        # Other ranks give up on a frozen supervisor, and its roles must then let go of the output too.
        patience = timeout if len(seat.hosts) > 1 else float("inf")
        threading.Thread(
            target=self._listen, args=(beat_seconds(timeout), patience), name="link", daemon=True
        ).start()

    def next_generation(self) -> tuple[int, str | None]:
        """Server 0: waits for a generation newer than the last returned; and why the one before ended."""
        start = self._wait_for("start")
        self._commit_matters = True
        return start["generation"], start["cause"]

    def announce(self, generation: int, port: int) -> None:
        """Server 0: the generation's store is open at this port."""
        self._send("announce", generation=generation, host=self.address, port=port)

    def joined(self) -> None:
        """Server 0: everybody has joined."""
        self._send("joined", generation=self._generation)

    def next_group(self) -> tuple[int, str, int]:
        """The others: waits for the next announcement, and gives its generation, host and port."""
        group = self._wait_for("group")
        return group["generation"], group["host"], group["port"]

    def lost(self, reason: str) -> None:
        """A transport error was seen. It ends the generation that this role is in, if nothing else has."""
        cause = f"{self.role} {self.index} lost contact: {reason}"
        self._send("lost", generation=self._generation or self._born_in, cause=cause)

    def committed(self) -> None:
        """Server 0: progress was committed, which resets the restart budget and the back-off."""
        if self._commit_matters:
            self._commit_matters = self._generation != self._newest["start"]["generation"]
            self._send("committed")

    def finish(self) -> None:
        """Server 0: the run is over, or has stopped as it was asked to."""
        flush_console()
        self._send("finished")

    def fail(self, exception: BaseException) -> None:
        """Ends the job everywhere with this exception."""
        flush_console()
        self._send("failed", **describe_error(exception, f"{self.role} {self.index}"))

    def _send(self, kind: str, **fields: Any) -> None:
        with self._sending:
            self._channel.send(kind, **fields)

    def _wait_for(self, kind: str) -> Message:
        with self._news:
            self._news.wait_for(lambda: self._newest[kind]["generation"] > self._generation)
            self._generation = self._newest[kind]["generation"]
            return self._newest[kind]

    def _listen(self, interval: float, patience: float) -> None:
        unanswered = 0  # counted in beats, not seconds, so that time spent frozen is not held against anyone
        while not self._channel.closed and unanswered * interval <= patience:
            self._send("beat")
            unanswered += 1
            next_beat = time.monotonic() + interval
            while not self._channel.closed and readable([self._channel], next_beat - time.monotonic()):
                unanswered = 0
                self._channel.read()
                while self._channel.inbox:
                    self._hear(self._channel.inbox.popleft())
        os.killpg(0, signal.SIGKILL)

    def _hear(self, message: Message) -> None:
        if message["kind"] == "stop":
            self.stopping.set()
        elif message["kind"] in self._newest:
            with self._news:
                self.restarts = message.get("restarts", self.restarts)
                self._newest[message["kind"]] = message
                self._news.notify_all()
