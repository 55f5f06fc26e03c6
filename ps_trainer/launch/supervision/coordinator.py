"""Rank 0's decisions on restarts: reports and the time go in, and orders for every supervisor come out.

The reports and orders are those of protocol.py. Nothing here touches a process or a clock.
"""

import math
from collections.abc import Iterable

from ps_trainer.config.cluster import ClusterSettings
from ps_trainer.launch.channel import Message, Termination
from ps_trainer.launch.supervision import protocol

DEATH_REPORT_SECONDS = 0.5
"""How long a restart after a lost contact waits for a report of the death that probably caused it."""

LONGEST_BACK_OFF = 8.0
SHORTEST_JOIN_TIMEOUT = 30.0


class Coordinator:
    def __init__(self, settings: ClusterSettings, ranks: Iterable[int], survives_worker_loss: bool) -> None:
        """The job starts with `ranks`. With `survives_worker_loss`, servers run on while workers change."""
        self._settings, self._survives_worker_loss = settings, survives_worker_loss
        self._join_timeout = max(2 * settings.timeout_seconds, SHORTEST_JOIN_TIMEOUT)
        self._loading = set(ranks)
        self._members: dict[int, protocol.Ready] = {}  # by rank
        self._generation = 1
        self._servers_since = 1  # the generation in which the present servers were, or will be, started
        self._running = False  # whether the present generation has been started
        self._forming = False  # whether all its roles have been started, and have not yet joined
        self._newcomer: str | None = None  # the cause of a restart that is put off until they have joined
        self._cause: str | None = None
        self._restarts = 0  # since the last commit
        self._has_committed = False
        self._stop_status = 0  # the exit status that a signal asked for
        self._lost_contact = ""
        self._start_at = self._restart_at = self._join_by = self._give_up_at = math.inf

    @property
    def next_deadline(self) -> float:
        return min(self._start_at, self._restart_at, self._join_by, self._give_up_at)

    def tick(self, now: float) -> Message | None:
        """The order that is due, if any."""
        if now >= self._restart_at:
            return self._restart(self._lost_contact, now)
        if now >= self._join_by:
            return self._restart(f"the processes did not all join within {self._join_timeout:g} seconds", now)
        if now >= self._start_at:
            return self._start(now)
        if now >= self._give_up_at:
            waited = f"{self._settings.outage_minutes:g} minutes (cluster.outage_minutes)"
            return Termination(status=1, error=f"the job has waited {waited} for {self._missing()}")
        return None

    def hear(self, report: Message, now: float) -> Message | None:
        """The order that follows from a report, if any. Most reports on a past generation are ignored."""
        match report:
            case protocol.Ready() | protocol.RankLost():
                return self._change_members(report, now)
            case protocol.RendezvousOpen(generation=self._generation):
                self._join_by = now + self._join_timeout
                return report
            case protocol.RendezvousOpen():  # server 0 now waits for workers that have been killed
                return self._replace_servers_too(now)
            case protocol.Joined(generation=self._generation):
                self._join_by, self._forming = math.inf, False
                if self._newcomer and not self._stop_status:
                    return self._next_generation(self._newcomer, now, server_died=False)
            case protocol.Committed():
                self._restarts, self._has_committed = 0, True
            case protocol.ContactLost(generation=self._generation) if self._restart_at == math.inf:
                self._lost_contact, self._restart_at = report.cause, now + DEATH_REPORT_SECONDS
            case protocol.RoleDied(generation=self._generation):
                return self._restart(report.cause, now, server_died=report.was_server)
            case protocol.RoleDied(was_server=True) if report.generation >= self._servers_since:
                self._cause = report.cause
                return self._replace_servers_too(now)
            case protocol.Signalled():
                self._stop_status = self._stop_status or 128 + report.number
                no_servers = not self._running and self._servers_since == self._generation
                at_once = report.again or no_servers or self._missing()
                return Termination(status=self._stop_status) if at_once else protocol.Stop()
            case protocol.Finished():
                return Termination(status=self._stop_status)
            case Termination():
                return report
        return None

    def _change_members(self, report: protocol.Ready | protocol.RankLost, now: float) -> Message | None:
        """A host that comes or goes is no fault of the job's, so it does not count as a restart."""
        if isinstance(report, protocol.Ready):
            if self._stop_status:
                return None
            self._members[report.rank] = report
            cause, lost = f"{report.name} has joined", None
        else:
            cause, lost = report.cause, self._members.pop(report.rank, None)
        if self._loading:
            self._loading.discard(report.rank)
            self._start_at = math.inf if self._loading else now
        elif isinstance(report, protocol.Ready) and self._forming and self._survives_worker_loss:
            self._newcomer = cause  # interrupting the join would restart the servers, and lose their state
        elif lost or isinstance(report, protocol.Ready):
            return self._next_generation(cause, now, server_died=bool(lost and lost.servers))
        return None

    def _numbers(self) -> tuple[list[int], list[int]]:
        """The numbers of the servers, and of the workers, that the present ranks can run."""
        members = self._members.values()
        servers = sorted(number for each in members for number in each.servers)
        return servers, sorted(number for each in members for number in each.workers)

    def _missing(self) -> str | None:
        """Describes the absent servers or workers without which the job cannot train, if there are any."""
        (servers, workers), least = self._numbers(), self._settings.min_workers
        if absent := [str(rank) for rank in range(self._settings.servers) if rank not in servers]:
            return f"the server of rank {', '.join(absent)}"
        if self._settings.is_elastic and len(workers) < least:
            return f"workers: it has {len(workers)}, and cluster.min_workers is {least}"
        return None

    def _start(self, now: float) -> Message:
        (servers, workers), missing = self._numbers(), self._missing()
        if missing and self._stop_status:
            return Termination(status=self._stop_status)
        self._start_at, self._running, self._forming = math.inf, True, not missing
        max_wait = 60 * self._settings.outage_minutes
        self._give_up_at = min(self._give_up_at, now + max_wait) if missing else math.inf
        return protocol.Start(
            generation=self._generation,
            cause=self._cause,
            stopping=bool(self._stop_status),
            has_committed=self._has_committed,
            servers=servers,
            workers=[] if missing else workers,
            missing=missing,
        )

    def _restart(self, cause: str, now: float, *, server_died: bool = False) -> Message:
        if self._restarts >= self._settings.max_restarts:
            spent = f"{self._restarts} restarts without a commit are all that cluster.max_restarts allows"
            headline, *stack = cause.split("\n")
            return Termination(status=1, error="\n".join([f"{headline}; {spent}", *stack]))
        delay = min(0.25 * 2 ** min(self._restarts, 16), LONGEST_BACK_OFF) if self._restarts else 0.0
        self._restarts += 1
        return self._next_generation(cause, now + delay, server_died=server_died)

    def _next_generation(self, cause: str, start_at: float, *, server_died: bool) -> Message:
        self._cause = cause
        joining = self._join_by < math.inf  # a server that is blocked in a join cannot be interrupted
        keep_servers = self._survives_worker_loss and not server_died and not joining
        return self._halt(servers=not keep_servers, start_at=start_at)

    def _replace_servers_too(self, now: float) -> Message:
        """Widens the restart that is under way. It is still one fault, so it is not counted again."""
        return self._halt(servers=True, start_at=now if self._running else self._start_at)

    def _halt(self, *, servers: bool, start_at: float) -> Message:
        if servers and self._stop_status:  # without the servers' weights, the stop has nothing left to commit
            return Termination(status=self._stop_status)
        self._generation += 1
        if servers:
            self._servers_since = self._generation
        self._running, self._forming, self._newcomer = False, False, None
        self._start_at, self._restart_at, self._join_by = start_at, math.inf, math.inf
        return protocol.Halt(servers=servers)
