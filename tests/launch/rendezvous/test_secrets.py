"""Supervisors that have a secret, and those that need none since they meet in a private folder."""

import os
import signal
import socket
import ssl
import stat
import tempfile
from pathlib import Path

import psutil
import pytest

from ps_trainer.launch.channel import Done, Termination
from ps_trainer.launch.rendezvous.tls import TlsChannel
from ps_trainer.wire.secret import Secret
from tests.launch.network import ADDRESSES, RANK_0
from tests.launch.stage import (
    TRUSTED,
    all_dead,
    free_port,
    listening_ports,
    needs_mpirun,
    needs_namespaces,
    placed,
    write_secret,
)
from tests.waiting import wait_until

ZMQ = "cluster.transport=zmq"


@pytest.fixture
def short_folder():
    """Short enough for sockets, which the test's own folder is not."""
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        yield folder


@pytest.fixture
def start(stage):
    """Starts a rank with the secret of that name. A copy differs only in white space."""
    (stage.folder / "copy").write_text(f" {write_secret(stage.folder / 'right')}\r\n\n")
    write_secret(stage.folder / "wrong")
    address = f"[::1]:{free_port()}"
    return lambda rank, name: stage.act(
        *placed(rank, 2, address), TRUSTED if name == "null" else ZMQ, f"cluster.secret_file={name}"
    )


@pytest.mark.parametrize(
    ("own", "other", "words"),
    [
        ("right", "wrong", "its secret is not that of rank 0"),
        ("right", "null", "rank 0 asks for a secret, and this rank has none"),
        ("null", "right", "it has a secret, and rank 0 has none"),
    ],
)
def test_a_rank_with_another_secret_is_told_so_and_the_job_starts_without_it(stage, start, own, other, words):
    lead = start(0, own)
    status, console = stage.outcome(start(1, other))
    assert status == 2 and words in console
    worker = start(1, "copy" if own == "right" else own)
    addresses = {role["address"] for role in stage.generation(1, roles=2).values()}
    assert addresses == {"::1" if own == "right" else "127.0.0.1"}  # torch takes an interface's first
    stage.cue("server-0", "finish")
    assert [stage.outcome(lead), stage.outcome(worker)] == [(0, "")] * 2


def test_a_rank_returns_to_a_new_rank_0_only_if_that_has_the_same_secret(stage, start):
    lead, worker = start(0, "right"), start(1, "right")
    first = stage.generation(1, roles=2)
    lead.kill()
    stage.outcome(lead)
    lead = start(0, "right")
    stage.next_generation(first, "server-0", "worker-0")
    lead.kill()
    stage.outcome(lead)
    start(0, "wrong")
    status, console = stage.outcome(worker)
    assert status == 2 and "its secret is not that of rank 0" in console


def test_rank_0_hears_nothing_from_a_caller_that_trusts_it_but_lacks_the_secret():
    near, far = socket.socketpair()
    rank_0, careless = TlsChannel(near, Secret(b"a" * 32), accepted=True), ssl.create_default_context()
    careless.check_hostname, careless.verify_mode = False, ssl.CERT_NONE
    far.setblocking(False)
    with near, careless.wrap_socket(far, do_handshake_on_connect=False) as caller:
        with pytest.raises(ssl.SSLWantReadError):
            caller.do_handshake()
        rank_0.read()
        caller.do_handshake()
        caller.sendall(b'{"kind": "Done"}\n')
        assert (rank_0.receive(60), rank_0.closed) == (None, True)


def test_messages_of_any_size_pass_encrypted_even_if_they_were_sent_before_the_handshake():
    near, far = socket.socketpair()
    with near, far:
        secret, sent = Secret(b"a" * 32), [Termination(status=1, error="private" * 10_000), Done()]
        rank_0, caller = TlsChannel(near, secret, accepted=True), TlsChannel(far, secret, accepted=False)
        for message in sent:
            caller.send(message)
        rank_0.read()
        caller.read()
        passing = near.recv(1 << 20, socket.MSG_PEEK)
        assert len(passing) > 70_000 and b"private" not in passing
        assert [rank_0.receive(60), rank_0.receive(60)] == sent


def assert_private_until_the_end(stage, jobs):
    roles = stage.generation(1, roles=2).values()
    (folder,) = {Path(role["folder"]) for role in roles}
    assert stat.S_IMODE(folder.stat().st_mode) == 0o700
    for supervisor in (psutil.Process(role["supervisor"]) for role in roles):
        inherited = listening_ports(supervisor.parents()[:2])  # from mpirun
        assert listening_ports([supervisor]) <= inherited
    stage.cue("server-0", "finish")
    assert [stage.outcome(job)[0] for job in jobs] == [0] * len(jobs)
    assert not folder.exists() and not any("warning" in stage.console(job) for job in jobs)


@needs_mpirun
def test_under_mpirun_on_one_host_the_ranks_meet_in_a_private_folder(stage):
    assert_private_until_the_end(stage, [stage.start("mpirun", "-n", 2, *stage.actor)])


@needs_mpirun
def test_under_mpirun_on_several_hosts_they_use_ports_and_the_secret(stage, network):
    write_secret(stage.folder / "secret")
    job = stage.start(*network.mpirun, *stage.actor, "cluster.secret_file=secret")
    roles = stage.generation(1, roles=2).values()
    assert {(role["address"], role["folder"]) for role in roles} == {(ADDRESSES[host], None) for host in "ab"}
    stage.cue("server-0", "finish")
    assert stage.outcome(job) == (0, "")


def assert_asked_to_choose(outcome):
    status, console = outcome
    assert status == 2, console
    assert "\n  cluster.secret_file: job.secret " in console and "\n  cluster.transport: rpc " in console


@needs_mpirun
def test_under_mpirun_several_hosts_do_not_start_without_a_choice(stage, network):
    assert_asked_to_choose(stage.outcome(stage.start(*network.mpirun, *stage.actor)))
    assert not stage.pids()


TORCHRUN = {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "29500"}
SLURM = {"SLURM_STEP_NUM_TASKS": "2", "SLURM_STEP_NUM_NODES": "2", "SLURM_STEP_NODELIST": "localhost"}


@pytest.mark.parametrize(
    ("overrides", "environment"),
    [
        (placed(0, 2, RANK_0), {}),
        ([*placed(0, 2, RANK_0), ZMQ], {}),
        ([], TORCHRUN | {"RANK": "0"}),
        ([], TORCHRUN | {"RANK": "1", "TORCHELASTIC_USE_AGENT_STORE": "True"}),
        ([], SLURM | {"SLURM_PROCID": "0", "SLURM_JOB_ID": "1", "SLURM_STEP_ID": "0"}),
    ],
)
def test_nor_do_they_when_they_are_started_otherwise(stage, overrides, environment):
    assert_asked_to_choose(stage.outcome(stage.act(*overrides, **environment)))


@needs_namespaces
@pytest.mark.parametrize("environment", [{}, {"ACTOR_CANNOT_ENTER": "1"}])
def test_ranks_on_loopback_share_a_private_network_if_all_can_enter_it(stage, environment):
    address = f"localhost:{free_port()}"
    jobs = [stage.act(*placed(0, 2, address)), stage.act(*placed(1, 2, address), **environment)]
    (network,) = {role["network"] for role in stage.generation(1, roles=2).values()}
    assert (network == os.readlink("/proc/self/ns/net")) == bool(environment)
    assert_private_until_the_end(stage, jobs)


def test_ranks_without_a_private_network_refuse_to_all_reduce(stage):
    settings = [f"cluster.address=localhost:{free_port()}", "train.strategy=collective"]
    jobs = [stage.act(*settings, PMI_SIZE="2", PMI_RANK=rank, ACTOR_CANNOT_ENTER="1") for rank in "01"]
    (status, console), other = map(stage.outcome, jobs)
    assert (status, other) == (2, (2, "")) and console.endswith("\n  cluster.transport: rpc\n")


def start_as_torchrun_does(stage, port, **environment):
    environment |= {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1"}
    return [stage.act(RANK=rank, MASTER_PORT=str(port), **environment) for rank in "01"]


def test_under_torchrun_on_one_host_too_even_if_the_temporary_folder_is_too_long(stage):
    from ps_trainer.wire.all_reduce import open_rendezvous

    agent = open_rendezvous("127.0.0.1")
    (long := stage.folder / ("long" * 20)).mkdir()
    jobs = start_as_torchrun_does(stage, agent.port, TORCHELASTIC_USE_AGENT_STORE="True", TMPDIR=str(long))
    assert_private_until_the_end(stage, jobs)


def test_a_folder_whose_name_follows_from_a_port_is_used_only_if_it_is_private(stage, short_folder):
    assert_private_until_the_end(stage, start_as_torchrun_does(stage, 29500, TMPDIR=short_folder))
    folder = Path(stage.events("born")[0]["folder"])
    folder.mkdir()
    folder.chmod(0o777)
    for status, console in map(stage.outcome, start_as_torchrun_does(stage, 29500, TMPDIR=short_folder)):
        assert status == 2 and "other users can enter it; set TMPDIR" in console


def test_the_next_job_removes_the_folder_of_a_killed_one_but_not_of_a_running_one(stage, short_folder):
    def start_job():
        job = stage.act(ZMQ, TMPDIR=short_folder)
        roles = wait_until(lambda: len(born := stage.events("born", supervisor=job.pid)) == 3 and born)
        return job, roles

    (killed, roles), (_, running) = start_job(), start_job()
    killed.send_signal(signal.SIGKILL)
    stage.outcome(killed)
    wait_until(lambda: all_dead([role["pid"] for role in roles]))
    assert os.path.exists(roles[0]["folder"])
    _, newest = start_job()
    assert {str(path) for path in Path(short_folder).iterdir()} == {running[0]["folder"], newest[0]["folder"]}
