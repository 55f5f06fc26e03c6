"""Several ranks on one host, placed by settings or by a launcher."""

import os
import signal
import socket
import time
from contextlib import ExitStack, suppress

import psutil
import pytest

from tests.launch.stage import SHORT_TIMEOUT, TIMEOUT, TRUSTED, all_dead, free_port, needs_mpirun, placed
from tests.waiting import wait_until


def start_ranks(stage, *extra, size=2):
    address = f"127.0.0.1:{free_port()}"
    return [stage.act(*placed(rank, size, address), *extra) for rank in range(size)]


def test_the_first_ranks_are_servers_and_a_role_is_replaced_on_any(stage):
    ranks = start_ranks(stage, "cluster.workers=7", size=3)
    roles = stage.generation(1)
    assert [roles[name]["supervisor"] for name in ("server-0", "worker-0", "worker-1")] == [
        rank.pid for rank in ranks
    ]
    assert len({role["job"] for role in roles.values()}) == 1
    assert (roles["worker-1"]["workers"], roles["worker-1"]["local_worker"]) == ([0, 1], 1)
    os.kill(roles["worker-1"]["pid"], signal.SIGKILL)
    assert stage.generation(2)["server-0"]["pid"] == roles["server-0"]["pid"]
    ranks[2].terminate()
    assert [stage.outcome(rank) for rank in ranks] == [(143, "")] * 3
    assert stage.events("saved") and all_dead(stage.pids())
    assert os.listdir(stage.folder / "output/logs") == []


@pytest.mark.parametrize("victim", [0, 1])
@pytest.mark.parametrize(
    ("fault", "words"), [(signal.SIGKILL, "is gone"), (signal.SIGSTOP, "has stopped answering")]
)
def test_under_a_launcher_a_lost_or_frozen_supervisor_ends_the_job_and_is_named(stage, victim, fault, words):
    launcher = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    ranks = [stage.act(SHORT_TIMEOUT, RANK=rank, **launcher) for rank in "01"]
    stage.generation(1, roles=2)
    assert all(each.status != "LISTEN" for each in psutil.Process(ranks[0].pid).net_connections())
    ranks[victim].send_signal(fault)
    status, console = stage.outcome(ranks[1 - victim])
    assert status == 1
    assert f"rank {victim} on {socket.gethostname()} {words}" in console
    wait_until(lambda: all_dead(stage.pids()))


def test_ranks_that_were_all_frozen_do_not_blame_each_other(stage):
    ranks = start_ranks(stage, SHORT_TIMEOUT)
    stage.generation(1, roles=2)
    everyone = [*(rank.pid for rank in ranks), *stage.pids()]
    for pid in everyone:
        os.kill(pid, signal.SIGSTOP)
    time.sleep(1.3 * TIMEOUT)  # the fault itself: a sleep beyond the timeout
    for pid in everyone:
        os.kill(pid, signal.SIGCONT)
    stage.cue("server-0", "finish")
    assert [stage.outcome(rank) for rank in ranks] == [(0, "")] * 2
    assert len(stage.pids()) == 2


def test_stray_connections_do_not_hurt_the_job(stage):
    port = free_port()
    first = stage.act(*placed(0, 2, f"127.0.0.1:{port}"), TRUSTED)

    def connect():
        with suppress(ConnectionRefusedError):
            return socket.create_connection(("127.0.0.1", port))

    other_job = b'{"kind": "JoinRequest", "token": "another job", "size": 2, "versions": {}, "settings": {}, '
    other_job += b'"location": [1, "a", "a", "a", [[0]], ["lo"], "lo", "127.0.0.1", 1]}\n'
    with ExitStack() as strays:
        for noise in (
            b"",
            b"GET / HTTP/1.1\r\n\r\n",
            b"\xff\x00\n",
            b"[1]\n",
            b'{"kind": "JoinRequest"}\n',
            b'{"kind": "Done"}\n',
            other_job,
        ):
            strays.enter_context(wait_until(connect)).sendall(noise)
        stage.cue("server-0", "finish")
        second = stage.act(*placed(1, 2, f"127.0.0.1:{port}"), TRUSTED)
        assert [stage.outcome(first), stage.outcome(second)] == [(0, "")] * 2


@pytest.mark.parametrize(
    ("override", "environment", "words"),
    [
        ("train.batch_size=64", {}, "train.batch_size is 64 there and 512 on rank 0"),
        ("cluster.world_size=3", {}, "give all the same cluster.world_size"),
        ("seed=0", {"PYTHONPATH": "old"}, "torch is 1.0 there and 2."),
        ("seed=0", {"ACTOR_CANNOT_LOAD": "1"}, "model.py is missing here"),
    ],
)
def test_a_rank_that_differs_ends_the_job_before_any_role_starts(stage, override, environment, words):
    (stage.folder / "old/torch-1.0.dist-info").mkdir(parents=True)
    (stage.folder / "old/torch-1.0.dist-info/METADATA").write_text("Name: torch\nVersion: 1.0\n")
    address = f"127.0.0.1:{free_port()}"
    ranks = [
        stage.act(*placed(0, 2, address)),
        stage.act(*placed(1, 2, address), override, **environment),
    ]
    for status, console in map(stage.outcome, ranks):
        assert status == 2 and words in console
    assert not stage.pids()


@pytest.mark.parametrize(
    ("rank", "words"), [(0, "rank 1 of 2 did not reach rank 0"), (1, "could not reach rank 0 at 127.0.0.1:")]
)
def test_a_rank_does_not_wait_for_ever_for_the_others(stage, rank, words):
    alone = stage.act(*placed(rank, 2, f"127.0.0.1:{free_port()}"), TRUSTED, "cluster.join_seconds=0.2")
    status, console = stage.outcome(alone)
    assert status == 1
    assert words in console and "That address is loopback" in console


def test_two_processes_that_claim_one_rank_are_refused(stage):
    address = f"127.0.0.1:{free_port()}"
    ranks = [stage.act(*placed(rank, 3, address)) for rank in (0, 1, 1)]
    for status, console in map(stage.outcome, ranks):
        assert status == 2 and "two processes claim rank 1" in console


def test_a_port_that_is_taken_is_named(stage):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        address = f"127.0.0.1:{taken.getsockname()[1]}"
        status, console = stage.outcome(stage.act(*placed(0, 2, address), TRUSTED))
    assert status == 2 and f"cannot listen on {address}" in console


def test_too_few_ranks_is_said_once_on_a_shared_console(stage):
    overrides = ["cluster.servers=2", f"cluster.address=127.0.0.1:{free_port()}"]
    ranks = [stage.act(*overrides, PMI_SIZE="2", PMI_RANK=rank) for rank in "01"]
    (status, console), silent = map(stage.outcome, ranks)
    assert status == 2 and "start at least 3 ranks" in console
    assert silent == (2, "")


@needs_mpirun
@pytest.mark.parametrize("prefix", ["OMPI_COMM_WORLD", "PMI"])
def test_the_mpirun_of_another_mpi_build_is_refused(stage, prefix):
    job = stage.act(**{f"{prefix}_SIZE": "4", f"{prefix}_RANK": "2"})
    status, console = stage.outcome(job)
    assert status == 2
    assert "mpirun started 4 ranks" in console and "different MPI builds" in console


@needs_mpirun
def test_ctrl_c_to_mpirun_counts_once_and_lets_server_0_save(stage):
    job = stage.start("mpirun", "-n", 2, *stage.actor)
    roles = stage.generation(1, roles=2)
    assert {role["address"] for role in roles.values()} == {"127.0.0.1"}
    job.send_signal(signal.SIGINT)
    assert "BAD TERMINATION" not in stage.outcome(job)[1]
    assert stage.events("saved")
    wait_until(lambda: all_dead(stage.pids()))
