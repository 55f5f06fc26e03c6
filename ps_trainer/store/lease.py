"""The lease, which lets only one job write to an output.

A job takes the lease by creating a claim file that is numbered one above the highest, only if that file is
absent, and then keeps rewriting it. The job with the highest claim holds the lease. That claim is never
deleted, so a job with a lower number can never hold the lease again. Renewals only tell others when to
give up on a holder: no timing decides who may commit.
"""

import json
import logging
import os
import secrets
import socket
import threading
import time
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple, Self

import psutil

from ps_trainer.errors import Failure, UserError
from ps_trainer.outages import single_attempt
from ps_trainer.store.backends.disk import TEMPORARY
from ps_trainer.store.donefile import DONEFILE, NO_COMMIT_YET, Donefile, uses_objects
from ps_trainer.store.output import Output
from ps_trainer.store.pace import Pace
from ps_trainer.store.record import VERSION, refuse_newer

log = logging.getLogger("ps_trainer")

RENEW_SECONDS = 2.0
STALE_SECONDS = 20.0

_FOLDER = "lease"


class LeaseLost(Failure):
    """Another job has taken over the output."""


class LeaseTaken(UserError):
    """Another job is running on the output."""


class Claim(NamedTuple):
    """The contents of a claim file, whose keys are the names of these fields.

    The defaults stand for an unreadable file, whose holder may be alive.
    """

    job: str | None = None
    token: str = ""
    host: str = "an unknown host"
    machine: str | None = None
    """The boot and pid namespace in which the pids below are valid."""
    pid: int = 0
    """The pid of the job's supervisor."""
    writer_pid: int = 0
    """The pid of the process that commits."""
    renewed: float = 0.0
    released: bool = False
    delay: float = 0.0
    """How much longer than RENEW_SECONDS the holder will pause. The claim goes stale so much later."""

    def is_dead(self, pid: int) -> bool:
        if self.machine is None or self.machine != _this_machine():
            return False
        try:
            return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
        except psutil.Error as error:
            return isinstance(error, psutil.NoSuchProcess)

    @property
    def has_ended(self) -> bool:
        return self.released or self.is_dead(self.pid)


def is_held(output: Output) -> bool:
    """Whether a job seems to be running. This compares clocks across hosts, which taking the lease avoids."""
    _, claim = _highest_claim(output)
    return not claim.has_ended and time.time() - claim.renewed < claim.delay + STALE_SECONDS


def cut_off_since(output: Output) -> float | None:
    """The time of the last renewal, if the holder still runs on this host. Call it for a stale lease."""
    _, claim = _highest_claim(output)
    if claim.has_ended or claim.machine is None or claim.machine != _this_machine():
        return None
    with suppress(psutil.Error):
        writer = psutil.Process(claim.writer_pid)
        is_the_same = writer.create_time() <= claim.renewed + 1  # Pids are used again.
        if is_the_same and writer.status() not in (psutil.STATUS_STOPPED, psutil.STATUS_ZOMBIE):
            return claim.renewed
    return None


class Lease:
    """The right to commit and to delete. `job` names the job, and `pid` is its supervisor on this host."""

    def __init__(self, output: Output, job: str, pid: int) -> None:
        self._output = output
        self._claim = Claim(job, secrets.token_hex(8), socket.gethostname(), _this_machine(), pid)
        self._number = 0
        self._pace = Pace(RENEW_SECONDS)
        self._ending = threading.Event()
        self._renewer = threading.Thread(target=self._keep_renewing, name="lease", daemon=True)
        self._has_committed = False
        self._rewriting = threading.RLock()  # In a mounted store, a claim cannot be read while it is written.
        self.is_fenced = False
        """True once it is certain that no previous holder can still commit."""

    def __enter__(self) -> Self:
        Donefile(self._output)  # Raises for a foreign or damaged donefile before anything is written.
        previous = self._take()
        if not self._output.can_append:
            with suppress(FileExistsError):  # Tests that the store refuses to create an object twice.
                self._output.create(_claim_name(self._number), self._encode() + b"\n")
                log.warning("%s ignores conditional writes; take care to run one job only", self._output.url)
        self._renewer.start()
        try:
            self._fence(previous)
            self._prepare_output()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self._ending.set()
        self._renewer.join(RENEW_SECONDS)
        # A store that does not answer must not hold up the end. The lease then goes stale by itself.
        if not self._renewer.is_alive():
            with suppress(Failure):
                self._rewrite(released=True)

    def check(self) -> None:
        """Raises LeaseLost unless this job still holds the lease."""
        with self._rewriting:
            number, claim = _highest_claim(self._output)
        if number != self._number or claim.token != self._claim.token or claim.released:
            cause = f"pid {claim.pid} on {claim.host} took it" if number > self._number else "it is gone"
            raise LeaseLost(f"this job no longer holds the lease on {self._output.url}: {cause}")

    def note_commit(self) -> None:
        """The donefile calls this after each record."""
        if not self._has_committed:
            self._output.remove(NO_COMMIT_YET)
            self._has_committed = self.is_fenced = True

    def _take(self) -> Claim:
        while True:
            number, previous = _highest_claim(self._output)
            if previous.job != self._claim.job and not self._wait_for_end(number, previous):
                continue
            with suppress(FileExistsError):
                self._output.create(_claim_name(number + 1), self._encode(), durable=False)
                self._number = number + 1
                self.check()
                return previous

    def _wait_for_end(self, number: int, claim: Claim) -> bool:
        """Waits until another job's claim ends or goes stale. Returns False if the claims have changed."""
        if claim.has_ended:
            return True
        # The holder's clock may be off, so even a claim that looks old is watched until a renewal is overdue.
        max_wait = min(max(claim.renewed + STALE_SECONDS - time.time(), 3 * RENEW_SECONDS), STALE_SECONDS)
        max_wait += claim.delay
        log.warning("pid %d on %s holds the output; waiting up to %.0f s", claim.pid, claim.host, max_wait)
        deadline = time.monotonic() + max_wait
        while time.monotonic() < deadline:
            time.sleep(RENEW_SECONDS / 8)
            latest_number, latest = _highest_claim(self._output)
            if latest_number != number or latest.has_ended:
                return False
            if latest != claim:
                raise LeaseTaken(
                    f"another job is writing to {self._output.url} (pid {latest.pid} on {latest.host}); "
                    "stop it first. Two jobs need two outputs"
                )
        return True

    def _fence(self, previous: Claim) -> None:
        """Keeps a previous holder that stalled between checking the lease and writing from committing."""
        self.is_fenced = previous.released or previous.is_dead(previous.writer_pid)
        if not self.is_fenced and self._output.can_append and not uses_objects(self._output):
            with self._output.open_write(DONEFILE) as copy:
                copy.write(self._output.read_or_empty(DONEFILE))
                self.check()
            self.is_fenced = True

    def _prepare_output(self) -> None:
        donefile = Donefile(self._output)
        donefile.mend()
        if donefile.last.sequence:
            self._output.remove(NO_COMMIT_YET)
        else:
            donefile.refuse_orphans()
            self._output.write(NO_COMMIT_YET, b"")
        for number in self._output.numbered(_FOLDER, ".json"):
            if number < self._number:
                self._output.remove(_claim_name(number))
        for name in filter(TEMPORARY.fullmatch, self._output.list()):
            self._output.remove(name)

    def _keep_renewing(self) -> None:
        is_failing = False
        while not self._ending.wait(RENEW_SECONDS + (0 if is_failing else self._claim.delay)):
            try:
                if not self._output.can_append:
                    self._claim = self._claim._replace(delay=self._pace.seconds() - self._pace.shortest)
                self._rewrite()
                is_failing = False
            except LeaseLost as error:
                log.error("%s", error)
                return
            except Failure as error:
                if not is_failing:
                    log.warning("cannot renew the lease: %s", error)
                is_failing = True

    @single_attempt()
    def _rewrite(self, released: bool = False) -> None:
        with self._rewriting:
            self.check()
            self._output.write(_claim_name(self._number), self._encode(released), durable=False)

    def _encode(self, released: bool = False) -> bytes:
        claim = self._claim._replace(writer_pid=os.getpid(), renewed=time.time(), released=released)
        return json.dumps({"version": VERSION, **claim._asdict()}).encode()


def _claim_name(number: int) -> str:
    return f"{_FOLDER}/{number:08}.json"


def _highest_claim(output: Output) -> tuple[int, Claim]:
    number = max(output.numbered(_FOLDER, ".json"), default=0)
    if not number:
        return 0, Claim(released=True)
    from ps_trainer.store import upgrade  # loads NumPy, before which a command limits its threads

    try:
        stored = upgrade.claim(json.loads(output.read(_claim_name(number))))
        refuse_newer(output.path(_claim_name(number)), stored["version"], VERSION)
        return number, Claim(*(stored[key] for key in Claim._fields))
    except (FileNotFoundError, ValueError, KeyError, TypeError):
        return number, Claim()


@cache
def _this_machine() -> str | None:
    """Identifies this boot and pid namespace. A host name would not tell two containers apart."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{boot} {os.readlink('/proc/self/ns/pid')}"
    except OSError:
        return None
