"""Ranks that are started one by one, and that leave, return or are new while the job runs."""

import signal

import pytest

from tests.launch.stage import SHORT_TIMEOUT, all_dead, free_port, placed
from tests.waiting import wait_until


@pytest.fixture
def start(stage):
    address = f"127.0.0.1:{free_port()}"
    return lambda rank, *extra, size=3: stage.act(*placed(rank, size, address), *extra)


def test_workers_leave_return_and_are_new_while_the_server_runs_on(stage, start):
    ranks = [start(rank) for rank in range(3)]
    first = stage.generation(1)
    ranks[1].send_signal(signal.SIGHUP)
    roles = stage.next_generation(first, "server-0", "worker-1")
    assert roles["server-0"]["cause"].endswith("is gone") and all_dead([first["worker-0"]["pid"]])
    ranks += [start(1), start(5)]
    roles = stage.next_generation(roles, "server-0", "worker-0", "worker-1", "worker-4")
    assert roles["server-0"]["cause"].endswith("has joined")
    assert (roles["server-0"]["pid"], roles["worker-4"]["workers"]) == (first["server-0"]["pid"], [0, 1, 4])
    stage.cue("server-0", "finish")
    assert [stage.outcome(ranks[rank]) for rank in (0, 2, 3, 4)] == [(0, "")] * 4


@pytest.mark.parametrize(
    ("setting", "missing"),
    [("cluster.servers=2", "the server of rank 1"), ("cluster.min_workers=2", "workers: it has 1")],
)
def test_a_rank_that_the_job_needs_is_waited_for(stage, start, setting, missing):
    ranks = [start(rank, setting) for rank in range(3)]
    first = stage.generation(1)
    ranks[1].kill()
    assert wait_until(lambda: stage.events("waiting"))[0]["missing"].startswith(missing)
    start(1, setting)
    roles = stage.next_generation(first, *sorted(first))
    assert (roles["server-0"]["pid"] == first["server-0"]["pid"]) == ("workers" in missing)


def test_the_others_wait_for_a_new_rank_0_which_does_not_wait_for_a_lost_worker(stage, start):
    ranks = [start(rank) for rank in range(3)]
    first = stage.generation(1)
    ranks[0].kill()
    ranks[2].kill()
    wait_until(lambda: "is gone; waiting up to 60 minutes" in stage.console(ranks[1]))
    wait_until(lambda: all_dead(stage.pids()))  # rank 1 does not wait for the roles of the killed ranks
    start(0)
    roles = stage.next_generation(first, "server-0", "worker-0")
    assert roles["worker-0"]["supervisor"] == ranks[1].pid


def test_the_wait_for_rank_0_ends_with_status_1(stage, start):
    ranks = [start(rank, "cluster.outage_minutes=0.005", size=2) for rank in range(2)]
    stage.generation(1, roles=2)
    ranks[0].kill()
    status, console = stage.outcome(ranks[1])
    assert status == 1 and "was not back within 0.005 minutes (cluster.outage_minutes)" in console


def test_a_replacement_waits_until_the_frozen_holder_of_its_rank_is_given_up(stage, start):
    ranks = [start(rank, SHORT_TIMEOUT, size=2) for rank in range(2)]
    first = stage.generation(1, roles=2)
    status, console = stage.outcome(start(1, SHORT_TIMEOUT, "cluster.join_seconds=0.01", size=2))
    assert status == 1 and "rank 1 is taken by a process on" in console
    ranks[1].send_signal(signal.SIGSTOP)
    replacement = start(1, SHORT_TIMEOUT, size=2)
    assert stage.next_generation(first, "server-0", "worker-0")["worker-0"]["supervisor"] == replacement.pid


def test_the_job_starts_without_a_worker_that_is_late_and_a_newcomer_that_differs_does_it_no_harm(
    stage, start
):
    worker, lead = start(1), start(0, "cluster.join_seconds=1")
    stage.generation(1, roles=2)
    assert "rank 2 of 3 did not arrive in time, and may join later" in stage.console(lead)
    status, console = stage.outcome(start(2, "train.batch_size=64"))
    assert status == 2 and "train.batch_size is 64 there" in console
    stage.cue("server-0", "finish")
    assert [stage.outcome(lead)[0], stage.outcome(worker)[0], len(stage.pids())] == [0, 0, 2]


def test_a_job_of_fewer_ranks_than_min_workers_needs_is_refused(stage, start):
    for status, console in map(
        stage.outcome, [start(rank, "cluster.min_workers=2", size=2) for rank in (0, 1)]
    ):
        assert status == 2 and "cluster.min_workers is 2; start at least 3 ranks" in console
