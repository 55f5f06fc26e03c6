"""Rank 0's decisions: reports and the time go in, orders for every supervisor come out.

The orders are `start` (fork the roles that are missing), `group` (where to join), `halt` (kill the workers,
and perhaps the servers), `stop` (save and finish) and `end`. Nothing here touches a process or a clock.
"""

import math
from typing import NamedTuple

from ps_trainer.config.cluster import ClusterSettings
from ps_trainer.launch.channel import Message

SYMPTOM_SECONDS = 0.5
"""How long a transport error waits for news of the death that probably caused it."""

LONGEST_BACK_OFF = 8.0
SHORTEST_JOIN_TIMEOUT = 30.0


class Restart(NamedTuple):
    keep_servers: bool
    delay: float


def plan_restart(
    *, strategy: str, server_failed: bool, joining: bool, in_a_row: int, budget: int
) -> Restart | None:
    """How to go on after a fault, given the restarts since the last commit. None: not at all."""
    if in_a_row >= budget:
        return None
    delay = min(0.25 * 2 ** min(in_a_row, 16), LONGEST_BACK_OFF) if in_a_row else 0.0
    return Restart(keep_servers=strategy == "async" and not server_failed and not joining, delay=delay)


class Coordinator:
    def __init__(self, settings: ClusterSettings, strategy: str, ranks: int) -> None:
        self._strategy = strategy
        self._budget = settings.max_restarts
        self._join_timeout = max(2 * settings.timeout_seconds, SHORTEST_JOIN_TIMEOUT)
        self._unready = ranks
        self._generation = 1
        self._servers_since = 1  # the generation in which the present servers were, or will be, started
        self._running = False  # whether the present generation has been started
        self._cause: str | None = None
        self._restarts = 0
        self._in_a_row = 0
        self._stop_status = 0
        self._symptom = ""
        self._start_at = self._symptom_at = self._join_by = math.inf

    @property
    def next_deadline(self) -> float:
        return min(self._start_at, self._symptom_at, self._join_by)

    def tick(self, now: float) -> list[Message]:
        """The orders that are due."""
        if now >= self._symptom_at:
            return self._restart(self._symptom, now, server_failed=False)
        if now >= self._join_by:
            cause = f"the processes did not all join within {self._join_timeout:g} seconds"
            return self._restart(cause, now, server_failed=False)
        if now >= self._start_at:
            self._start_at, self._running = math.inf, True
            return [
                {
                    "kind": "start",
                    "generation": self._generation,
                    "cause": self._cause,
                    "restarts": self._restarts,
                    "stopping": bool(self._stop_status),
                }
            ]
        return []

    def hear(self, report: Message, now: float) -> list[Message]:
        """The orders that follow from a report. One about a past generation is mostly old news."""
        current = report.get("generation") == self._generation
        match report["kind"]:
            case "ready":
                self._unready -= 1
                if not self._unready:
                    self._start_at = now
            case "announce" if current:
                self._join_by = now + self._join_timeout
                return [{**report, "kind": "group"}]
            case "announce":  # server 0 now waits for workers that have been killed
                return self._replace_servers_too(now)
            case "joined" if current:
                self._join_by = math.inf
            case "committed":
                self._in_a_row = 0
            case "lost" if current and self._symptom_at == math.inf:
                self._symptom, self._symptom_at = report["cause"], now + SYMPTOM_SECONDS
            case "died" if current:
                return self._restart(report["cause"], now, server_failed=report["server"])
            case "died" if report["server"] and report["generation"] >= self._servers_since:
                self._cause = report["cause"]
                return self._replace_servers_too(now)
            case "signal":
                return self._stop(128 + report["number"], at_once=report["again"])
            case "finished":
                return [_end(self._stop_status)]
            case "failed":
                return [_end(report["status"], report["text"])]
        return []

    def _restart(self, cause: str, now: float, *, server_failed: bool) -> list[Message]:
        plan = plan_restart(
            strategy=self._strategy,
            server_failed=server_failed,
            joining=self._join_by < math.inf,
            in_a_row=self._in_a_row,
            budget=self._budget,
        )
        if plan is None:
            spent = f"{self._in_a_row} restarts without a commit are all that cluster.max_restarts allows"
            return [_end(1, f"{cause}; {spent}")]
        self._cause = cause
        self._restarts += 1
        self._in_a_row += 1
        return self._halt(servers=not plan.keep_servers, start_at=now + plan.delay)

    def _replace_servers_too(self, now: float) -> list[Message]:
        """Widens the restart that is under way. It is still one fault, so it is not counted again."""
        return self._halt(servers=True, start_at=now if self._running else self._start_at)

    def _halt(self, *, servers: bool, start_at: float) -> list[Message]:
        if servers and self._stop_status:  # what there was to save is lost, and the last commit stands
            return [_end(self._stop_status)]
        self._generation += 1
        if servers:
            self._servers_since = self._generation
        self._running = False
        self._start_at, self._symptom_at, self._join_by = start_at, math.inf, math.inf
        return [{"kind": "halt", "servers": servers}]

    def _stop(self, status: int, *, at_once: bool) -> list[Message]:
        self._stop_status = self._stop_status or status
        no_servers = not self._running and self._servers_since == self._generation
        return [_end(self._stop_status)] if at_once or no_servers else [{"kind": "stop"}]


def _end(status: int, text: str | None = None) -> Message:
    return {"kind": "end", "status": status, "text": text}
