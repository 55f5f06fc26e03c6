"""One writer at a time, whatever became of the one before."""

import json
import math
import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import pytest
from fsspec.implementations.memory import MemoryFileSystem

from ps_trainer.errors import Failure, UserError
from ps_trainer.store import lease, pace
from ps_trainer.store.donefile import Donefile
from ps_trainer.store.folders import list_folders
from ps_trainer.store.lease import Claim, Lease, LeaseLost, is_held
from ps_trainer.store.output import Output
from tests.store.commits import Writer, hour, snapshot

# Freezes at the worst moment: after its second commit has checked the lease, and before it writes.
FREEZING_WRITER = """
import os, signal, sys
from ps_trainer.store.donefile import Donefile, Record
from ps_trainer.store.lease import Lease
from ps_trainer.store.output import Output

output = Output(sys.argv[1])
with Lease(output, "old", os.getpid()) as lease:
    donefile = Donefile(output)
    donefile.append(Record(day="20240101", reason="first"), lease)
    def check_and_freeze():
        del lease.check
        lease.check()
        os.kill(os.getpid(), signal.SIGSTOP)
    lease._ending.set()
    lease.check = check_and_freeze
    donefile.append(Record(day="20240101", reason="too late"), lease)
"""


@contextmanager
def frozen_writer(output):
    with subprocess.Popen([sys.executable, "-c", FREEZING_WRITER, output.url], stderr=subprocess.PIPE) as old:
        try:
            assert os.WIFSTOPPED(os.waitpid(old.pid, os.WUNTRACED)[1])
            yield old
        finally:
            old.kill()


@pytest.fixture
def no_waiting(monkeypatch):
    monkeypatch.setattr(lease.time, "sleep", lambda _: pytest.fail("it waited for the lease"))


def test_a_second_job_is_refused_and_the_first_goes_on(either, quick_renewal):
    with Writer(either, "first") as first:
        with pytest.raises(UserError, match=f"another job is writing.*pid {os.getpid()}"), Writer(either):
            pass
        assert first.commit(1).sequence == 1


def test_a_released_lease_is_free_at_once_and_cannot_commit(either, no_waiting):
    assert not is_held(either)
    with Writer(either, "first") as first:
        assert is_held(either)
    assert not is_held(either)
    with pytest.raises(LeaseLost):
        first.commit(1)
    with Writer(either, "second") as second:
        second.commit(1)
    assert either.list("lease") == ["00000002.json"]


def test_the_same_job_retakes_its_lease_at_once(either, no_waiting):
    with Writer(either) as replaced, Writer(either) as replacement:
        assert replacement.commit(1).sequence == 1
        with pytest.raises(LeaseLost):
            replaced.commit(1)


def test_a_killed_job_leaves_no_lock_even_before_it_is_reaped(local, no_waiting):
    with frozen_writer(local) as old:
        assert is_held(local)
        old.kill()
        os.waitid(os.P_PID, old.pid, os.WEXITED | os.WNOWAIT)
        assert not is_held(local)
        inode = os.stat(local.path("donefile.txt")).st_ino
        with Writer(local) as new:
            assert new.commit(2).sequence == 2
        assert os.stat(local.path("donefile.txt")).st_ino == inode


@pytest.mark.parametrize("new_commits", [0, 1])
def test_a_writer_frozen_past_its_check_of_the_lease_cannot_commit(local, quick_expiry, new_commits):
    with frozen_writer(local) as old, Writer(local) as new:
        for _ in range(new_commits):
            new.append(reason="new")
        before = local.read("donefile.txt")
        old.send_signal(signal.SIGCONT)
        assert (b"another writer" if new_commits else b"no longer holds the lease") in old.communicate()[1]
        assert local.read("donefile.txt") == before
        new.append(reason="last")
    assert [r.reason for r in Donefile(local).newest_first()] == ["last", *["new"] * new_commits, "first"]


def test_a_stalled_writer_can_neither_commit_nor_delete(either, quick_expiry):
    with Writer(either, "old") as old:
        old.commit(1)
        with Writer(either, "new") as new:
            pending = snapshot(either, 2)
            for action in (lambda: old.commit(2), old.remove_unretained):
                with pytest.raises(LeaseLost, match="took it"):
                    action()
            assert pending.path in list_folders(either)
            assert new.append(checkpoint=pending).sequence == 2


def test_on_a_store_only_one_of_two_writers_gets_a_record_and_its_files_stay(remote, quick_expiry):
    with Writer(remote, "old") as old:
        late = snapshot(remote, 1)
        with Writer(remote, "new") as new:
            new.remove_unretained()
            old.lease.check = lambda: None  # It had passed the check before it stalled.
            old.append(day="20240101", through=hour(1), checkpoint=late)
            with pytest.raises(Failure, match="another writer"):
                new.commit(1)
    assert Donefile(remote).last.checkpoint == late
    assert late.path in list_folders(remote)


@pytest.mark.parametrize("readable", [True, False])
def test_the_claim_of_a_lost_host_is_waited_out(either, quick_renewal, monkeypatch, readable):
    monkeypatch.setattr(lease, "STALE_SECONDS", 0.05)
    claim = Claim("old", "token", "far", "another boot", pid=os.getpid(), renewed=1e12)
    either.write("lease/00000007.json", json.dumps({"version": 1, **claim._asdict()}).encode() * readable)
    with Writer(either) as writer:
        assert writer.commit(1).sequence == 1
    assert either.list("lease") == ["00000008.json"]


def test_a_holder_whose_clock_is_behind_is_not_robbed(local, quick_renewal, monkeypatch):
    encode = Lease._encode

    def a_day_behind(self, released=False):
        fields = json.loads(encode(self, released))
        return json.dumps(fields | {"renewed": fields["renewed"] - 86400}).encode()

    monkeypatch.setattr(Lease, "_encode", a_day_behind)
    with Writer(local, "first"):
        monkeypatch.setattr(lease, "RENEW_SECONDS", 1.0)
        with pytest.raises(UserError, match="another job"), Writer(local):
            pass


class Clock:
    """Stands in for the module `time`, and for the event that a renewer waits for. Nothing really waits."""

    def __init__(self, until=math.inf, on_tick=lambda: None):
        self.now, self._until, self._on_tick = 0.0, until, on_tick

    def time(self):
        return self.now

    monotonic = time

    def sleep(self, seconds):
        self.now += seconds
        self._on_tick()

    def wait(self, seconds):
        self.sleep(seconds)
        return self.now > self._until


def use_clock(monkeypatch, **options):
    clock = Clock(**options)
    for module in (lease, pace):
        monkeypatch.setattr(module, "time", clock)
    return clock


def renewals(output, monkeypatch, seconds, is_away=lambda now: False):
    """The times of a holder's renewals over so many seconds, through all of which it must seem to run."""
    times, held, write = [], [], output.write
    clock = use_clock(monkeypatch, until=seconds, on_tick=lambda: held.append(is_held(output)))

    def note(*arguments, **options):
        if is_away(clock.now):
            raise Failure("the store is away")
        times.append(clock.now)
        write(*arguments, **options)

    holder = Lease(output, "old", os.getpid())
    holder._take()
    holder._ending = clock
    monkeypatch.setattr(output, "write", note)
    holder._keep_renewing()
    assert all(held)
    return times


def test_a_lease_is_renewed_ever_less_often_in_a_store(remote, monkeypatch):
    times = renewals(remote, monkeypatch, 3600)
    assert times[:3] == [2, 4, 6]
    assert sum(time > 1800 for time in times) == 60


def test_on_a_disk_it_is_renewed_every_two_seconds(local, monkeypatch):
    assert renewals(local, monkeypatch, 100) == list(range(2, 101, 2))


def test_a_renewal_that_fails_is_soon_tried_again(remote, monkeypatch):
    failed = []

    def is_away(now):
        if now > 900 and len(failed) < 8:
            failed.append(now)
        return now in failed

    times = renewals(remote, monkeypatch, 1000, is_away)
    assert min(time for time in times if time > 900) - failed[0] == pytest.approx(16)


def put_claim(output, renewed, delay=28.0):
    claim = Claim("old", "token", "far", "another boot", renewed=renewed, delay=delay)
    output.write("lease/00000001.json", json.dumps({"version": 3, **claim._asdict()}).encode())


@pytest.mark.parametrize(("renewed", "seconds"), [(0, 48), (-86400, 34), (86400, 48)])
def test_a_lost_holder_that_renewed_seldom_is_replaced_within_a_minute(remote, monkeypatch, renewed, seconds):
    clock = use_clock(monkeypatch)
    put_claim(remote, renewed)
    with Writer(remote):
        assert clock.now == seconds


@pytest.mark.parametrize("skew", [0, -86400])
def test_a_live_holder_that_renews_seldom_is_not_robbed(remote, monkeypatch, skew):
    clock = use_clock(monkeypatch, on_tick=lambda: put_claim(remote, skew + clock.now // 30 * 30))
    put_claim(remote, skew)
    with pytest.raises(UserError, match="another job"), Writer(remote):
        pass
    assert clock.now == 30


def test_the_claim_of_a_running_job_of_the_last_release_is_respected(either):
    fields = Claim("old", "token", "far", "another boot", renewed=time.time())._asdict()
    del fields["delay"]
    either.write("lease/00000001.json", json.dumps({"version": 2, **fields}).encode())
    assert is_held(either)


def test_of_jobs_that_start_together_one_wins(local, quick_renewal):
    start, tried = threading.Barrier(4), threading.Barrier(4)

    def wins(job):
        start.wait(60)
        try:
            with Writer(local, job):
                tried.wait(60)
                return True
        except UserError:
            tried.wait(60)
            return False

    with ThreadPoolExecutor(4) as pool:
        assert sorted(pool.map(wins, "abcd")) == [False, False, False, True]


def test_a_job_whose_output_was_replaced_cannot_write_into_the_new_one(local):
    with Writer(local, "old") as old:
        Path(local.url).rename(local.url + ".moved")
        with Writer(Output(local.url), "new"), pytest.raises(LeaseLost):
            old.append(day="20240101")
    assert Donefile(local).last.sequence == 0


def test_a_store_without_conditional_writes_gets_a_warning(remote, monkeypatch, caplog):
    with Writer(remote):
        assert not caplog.text
    pipe = MemoryFileSystem.pipe_file
    monkeypatch.setattr(MemoryFileSystem, "pipe_file", lambda fs, path, data, **_: pipe(fs, path, data))
    with Writer(remote):
        assert "ignores conditional writes" in caplog.text
