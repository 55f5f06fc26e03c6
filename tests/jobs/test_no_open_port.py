"""Real jobs with default settings on one host: none of their processes listens on the host's network."""

import ctypes
import os
import pwd
import shutil
import subprocess
import tempfile
from functools import partial
from importlib import import_module
from pathlib import Path
from urllib.request import ProxyHandler, build_opener

import psutil
import pytest

from ps_trainer.wire.private_network import PrivateNetwork
from ps_trainer.wire.transport import Transport
from tests.jobs.harness import STRATEGIES, Site
from tests.launch.stage import (
    BIN,
    can_make_namespaces,
    free_port,
    listening_ports,
    needs_mpirun,
    needs_namespaces,
)
from tests.waiting import wait_until

NOBODY = pwd.getpwnam("nobody")
_PR_SET_DUMPABLE = 4


def become_nobody(*modules):
    """Python itself may lie where only root can read, so what the job imports later is imported first."""
    if os.geteuid():
        return
    for module in ("fsspec.implementations.local", "encodings.idna", "prometheus_client", *modules):
        import_module(module)
    os.setgroups([])
    os.setgid(NOBODY.pw_gid)
    os.setuid(NOBODY.pw_uid)
    ctypes.CDLL(None).prctl(_PR_SET_DUMPABLE, 1, 0, 0, 0)  # as in a program that this user has started


def forbid_namespaces():
    def refuse():
        raise PermissionError

    PrivateNetwork.unshare = refuse


def require_the_hosts_network_in_handlers():
    """A handler may be the first to open a store, and the threads that it starts inherit its network."""
    receive, host = Transport.receive, os.readlink("/proc/self/ns/net")

    def checked(*arguments):
        assert os.readlink("/proc/thread-self/ns/net") == host
        receive(*arguments)

    Transport.receive = checked


@pytest.fixture
def nobodys_site():
    """Tests that do not run as root are an ordinary user's already, and stay that user's."""
    owner = {} if os.geteuid() else {"user": NOBODY.pw_uid, "group": NOBODY.pw_gid}
    if not can_make_namespaces(**owner):
        pytest.skip("needs unshare, and a system that lets an ordinary user make namespaces")
    folder = Path(tempfile.mkdtemp())
    if owner:
        shutil.chown(folder, **owner)
    yield (site := Site(folder, traces=False))
    site.close()
    shutil.rmtree(folder)


def prepare(site, strategy):
    """The job trains one pass, and then waits for the second."""
    site.settings |= {"train.strategy": strategy, "cluster.servers": 2, "model.name": "lr"}
    site.write_pass(1, 100, ready=False)
    site.write_days(1, 100, 100)


def await_first_pass(run):
    """Returns the job's processes."""
    wait_until(lambda: "waiting for" in run.console or run.process.exitcode is not None, "the job waits")
    assert run.process.exitcode is None, run.console
    supervisor = psutil.Process(run.process.pid)
    return [supervisor, *supervisor.children(recursive=True)]


def finish(site, run):
    (site.partition(1) / "_SUCCESS").touch()
    run.wait()
    site.assert_each_row_trained_once()


def private_networks(processes):
    threads = (thread for each in processes for thread in Path(f"/proc/{each.pid}/task").iterdir())
    return {os.path.realpath(thread / "ns/net").rpartition("/")[2] for thread in threads} - {
        os.readlink("/proc/self/ns/net"),
        "net",  # a thread that has just ended
    }


def assert_closed(site, *patches):
    """Only the port that the config asks for is open, and torch's threads are in one other network."""
    site.settings["monitor.port"] = port = free_port()
    run = site.start(require_the_hosts_network_in_handlers, *patches)
    processes = await_first_pass(run)
    assert listening_ports(processes) == {port}
    assert len(private_networks(processes)) == 1
    with build_opener(ProxyHandler({})).open(f"http://127.0.0.1:{port}/metrics") as answer:
        assert answer.status == 200
    finish(site, run)


@needs_namespaces
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_default_job_opens_no_port(site, strategy):
    prepare(site, strategy)
    assert_closed(site)


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_nor_does_that_of_an_ordinary_user(nobodys_site, strategy):
    prepare(nobodys_site, strategy)
    assert_closed(nobodys_site, become_nobody)


def test_every_server_reaches_s3_from_there(s3, nobodys_site):
    site = nobodys_site
    prepare(site, "collective")
    site.settings |= {"output": f"{s3.url}/output", "storage_options": s3.options}
    assert_closed(site, partial(become_nobody, "s3fs"))


@needs_namespaces
def test_the_all_reduce_beside_zeromq_opens_none_either(site):
    prepare(site, "collective")
    site.settings["cluster.transport"] = "zmq"
    assert_closed(site)


def test_rpc_written_out_opens_ports(site):
    prepare(site, "async")
    site.settings["cluster.transport"] = "rpc"
    processes = await_first_pass(site.start())
    assert len(listening_ports(processes)) == 5  # one for each role, and the rendezvous
    assert not private_networks(processes)


def test_where_namespaces_are_forbidden_the_job_uses_unix_sockets(site):
    prepare(site, "async")
    run = site.start(forbid_namespaces)
    processes = await_first_pass(run)
    assert not listening_ports(processes) and not private_networks(processes)
    finish(site, run)


def test_there_collective_is_refused_with_the_line_that_opens_it(site):
    prepare(site, "collective")
    assert site.start(forbid_namespaces).wait(2).endswith("\n  cluster.transport: rpc\n")


@needs_mpirun
@needs_namespaces
def test_the_ranks_of_mpirun_open_no_port(site):
    prepare(site, "collective")
    command = [
        BIN / "mpirun",
        "-n",
        "3",
        BIN / "ps-trainer",
        "train",
        site.write_config(),
        "cluster.servers=1",
    ]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as job:
        try:
            assert any("waiting for" in line for line in job.stdout)
            mpirun = psutil.Process(job.pid)
            processes = mpirun.children(recursive=True)
            assert listening_ports(processes) <= listening_ports([mpirun])  # the ranks inherit its socket
            assert len(private_networks(processes)) == 1
        finally:
            (site.partition(1) / "_SUCCESS").touch()
            console = job.stdout.read()
    assert job.returncode == 0, console
    site.assert_each_row_trained_once()
