"""A local cluster of real processes, killed, frozen and signalled."""

import os
import signal
import sys
import time

import psutil
import pytest

from tests.launch.stage import SHORT_TIMEOUT, TIMEOUT, all_dead, state_of
from tests.waiting import wait_until

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's F_SETSIG")


def pids(roles):
    return {name: role["pid"] for name, role in roles.items()}


def kept(before, after):
    return {name for name in before if before[name]["pid"] == after[name]["pid"]}


def test_a_job_runs_every_role_on_loopback_and_leaves_none_behind(stage):
    job = stage.act("cluster.servers=2", "cluster.threads=3")
    roles = stage.generation(1, roles=4)
    assert sorted(roles) == ["server-0", "server-1", "worker-0", "worker-1"]
    assert {(role["address"], role["supervisor"], role["threads"]) for role in roles.values()} == {
        ("127.0.0.1", job.pid, 3)
    }
    assert (roles["worker-1"]["local_worker"], roles["worker-1"]["port"]) == (1, 1001)
    assert psutil.Process(job.pid).net_connections("inet") == []
    stage.cue("server-0", "finish")
    assert stage.outcome(job) == (0, "")
    assert all_dead(stage.pids())


@pytest.mark.parametrize(
    ("strategy", "victim", "survivors"),
    [
        ("async", "worker-1", {"server-0", "server-1"}),
        ("async", "server-1", set()),
        ("sync", "worker-0", set()),
    ],
)
def test_a_killed_role_is_replaced_and_named(stage, strategy, victim, survivors):
    stage.act("cluster.servers=2", f"train.strategy={strategy}")
    before = stage.generation(1, roles=4)
    os.kill(before[victim]["pid"], signal.SIGKILL)
    after = stage.generation(2, roles=4)
    assert kept(before, after) == survivors
    assert all_dead([pid for name, pid in pids(before).items() if name not in survivors])
    cause = after["server-0"]["cause"]
    assert cause.startswith(f"{victim.replace('-', ' ')} (pid {before[victim]['pid']} on ")
    assert cause.endswith("was killed by SIGKILL")


def test_a_frozen_role_is_replaced(stage):
    stage.act(SHORT_TIMEOUT)
    frozen = stage.generation(1)["worker-0"]["pid"]
    os.kill(frozen, signal.SIGSTOP)
    assert "worker 0 (pid" in (cause := stage.generation(2)["server-0"]["cause"])
    assert f"was silent for {TIMEOUT} seconds" in cause
    assert all_dead([frozen])


def test_a_transport_error_with_no_death_starts_a_generation(stage):
    stage.act()
    before = stage.generation(1)
    stage.cue("worker-1", "lose")
    after = stage.generation(2)
    assert after["server-0"]["cause"] == "worker 1 lost contact: connection reset"
    assert kept(before, after) == {"server-0"}


def test_a_job_that_was_suspended_goes_on_without_a_restart(stage):
    job = stage.act(SHORT_TIMEOUT)
    everyone = [job.pid, *pids(stage.generation(1)).values()]
    job.send_signal(signal.SIGTSTP)
    wait_until(lambda: all(state_of(pid) == psutil.STATUS_STOPPED for pid in everyone))
    time.sleep(1.3 * TIMEOUT)  # the fault itself: a sleep beyond the timeout
    job.send_signal(signal.SIGCONT)
    stage.cue("server-0", "finish")
    assert stage.outcome(job) == (0, "")
    assert len(stage.pids()) == 3


def test_the_budget_counts_restarts_since_the_last_commit(stage):
    job = stage.act("cluster.max_restarts=1")
    os.kill(stage.generation(1)["worker-0"]["pid"], signal.SIGKILL)
    second = stage.generation(2)
    stage.cue("server-0", "commit")
    wait_until(lambda: stage.events("commit"))
    os.kill(second["worker-0"]["pid"], signal.SIGKILL)
    os.kill(stage.generation(3)["worker-1"]["pid"], signal.SIGKILL)
    status, console = stage.outcome(job)
    assert status == 1
    assert "worker 1 (pid" in console and "cluster.max_restarts" in console
    assert all_dead(stage.pids())


def test_an_exception_ends_the_job_at_once_with_its_traceback(stage):
    job = stage.act()
    stage.generation(1)
    stage.cue("worker-1", "raise")
    status, console = stage.outcome(job)
    assert status == 1
    assert console.startswith("worker 1 failed:\nTraceback")
    assert console.endswith("ZeroDivisionError: a bug in the model\n")
    assert len(stage.pids()) == 3 and all_dead(stage.pids())


def test_status_shows_why_the_supervisor_gave_up(stage):
    job = stage.act("cluster.max_restarts=0")
    stage.cue("server-0", "monitor")
    wait_until(lambda: stage.events("monitor"))
    worker = stage.generation(1)["worker-0"]["pid"]
    os.kill(worker, signal.SIGKILL)
    status, console = stage.outcome(job)
    assert status == 1 and f"(pid {worker} on " in console
    assert (stage.status()["state"], stage.status()["error"]) == ("failed", console.strip())


def test_a_mistake_in_the_input_is_one_message_and_status_2(stage):
    stage.cue("worker-0", "refuse")
    assert stage.outcome(stage.act()) == (2, "part-2.csv line 118 is wrong\n")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_to_every_process_lets_server_0_save(stage, number):
    job = stage.act()
    for pid in [*pids(stage.generation(1)).values(), job.pid]:
        os.kill(pid, number)
    assert stage.outcome(job) == (128 + number, "")
    assert len(stage.events("saved")) == 1
    assert len(stage.pids()) == 3 and all_dead(stage.pids())


def test_a_second_ctrl_c_does_not_wait_for_the_save(stage):
    job = stage.act()
    stage.cue("server-0", "save slowly")
    wait_until(lambda: stage.events("slow"))
    job.send_signal(signal.SIGINT)
    wait_until(lambda: stage.events("save slowly"))
    assert job.poll() is None
    job.send_signal(signal.SIGINT)
    assert stage.outcome(job) == (130, "")
    assert not stage.events("saved") and all_dead(stage.pids())


def spawn_from(stage, name):
    stage.cue(name, "spawn")
    return wait_until(lambda: stage.events("spawned", name=name))[0]["child"]


def test_what_a_dead_role_had_started_is_killed(stage):
    stage.act()
    worker = stage.generation(1)["worker-0"]["pid"]
    command = spawn_from(stage, "worker-0")
    os.kill(worker, signal.SIGKILL)
    wait_until(lambda: all_dead([command]))


@linux_only
def test_killing_the_supervisor_leaves_no_orphan_even_of_a_frozen_role(stage):
    job = stage.act()
    roles = stage.generation(1)
    commands = [spawn_from(stage, name) for name in roles]
    for pid in pids(roles).values():
        os.kill(pid, signal.SIGSTOP)
    wait_until(lambda: all(state_of(pid) == psutil.STATUS_STOPPED for pid in stage.pids()))
    job.kill()
    wait_until(lambda: all_dead([*stage.pids(), *commands]))


def test_restarts_leak_no_descriptors(stage):
    job = stage.act("cluster.max_restarts=1")
    counts = set()
    for generation in range(1, 6):
        roles = stage.generation(generation)
        stage.cue("server-0", "commit")
        wait_until(lambda count=generation: len(stage.events("commit")) == count)
        counts.add(psutil.Process(job.pid).num_fds())
        os.kill(roles["worker-0"]["pid"], signal.SIGKILL)
    assert len(counts) == 1
