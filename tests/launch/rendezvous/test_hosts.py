"""Jobs of several hosts, each a network namespace on a bridge that leads nowhere else."""

import json
import os
import shlex
import shutil
import signal
import subprocess
from contextlib import ExitStack
from pathlib import Path

import psutil
import pytest

from tests.launch.stage import BIN, SHORT_TIMEOUT, all_dead, placed
from tests.waiting import wait_until

needs_mpirun = pytest.mark.skipif(not shutil.which("mpirun", path=BIN), reason="needs the extra mpich")
ADDRESSES = {"a": "10.77.0.1", "b": "10.77.0.2", "c": "10.77.0.3"}
RANK_0 = "10.77.0.1:29400"


class Network:
    """Each host has `eth0` on the bridge. As on Debian, its own name leads to loopback."""

    def __init__(self, folder: Path, stack: ExitStack) -> None:
        self.pids = {}
        for name in ("switch", *ADDRESSES):
            holder = subprocess.Popen(
                ["unshare", "-nmu", "sh", "-c", "echo && cat"], stdin=subprocess.PIPE, stdout=subprocess.PIPE
            )
            assert stack.enter_context(holder).stdout.readline()
            self.pids[name] = holder.pid
        self.run("switch", "ip link set lo up; ip link add name bridge0 up type bridge")
        self.run("switch", "ip address add 10.77.0.254/24 dev bridge0")
        for name, address in ADDRESSES.items():
            known = ADDRESSES | {name: "127.0.1.1", "localhost": "127.0.0.1"}
            (folder / f"hosts-{name}").write_text("".join(f"{ip} {host}\n" for host, ip in known.items()))
            cable = f"name to-{name} up master bridge0 type veth peer name eth0 netns {self.pids[name]}"
            self.run("switch", f"ip link add {cable}")
            self.run(
                name, f"hostname {name}; mount --bind {shlex.quote(str(folder))}/hosts-{name} /etc/hosts"
            )
            self.run(name, f"ip link set lo up; ip address add {address}/24 dev eth0; ip link set eth0 up")
        cases = "".join(f"{name}) pid={pid};; " for name, pid in self.pids.items())
        ssh = folder / "ssh"
        ssh.write_text(
            f'#!/bin/sh\n[ "$1" = -x ] && shift\ncase $1 in {cases}esac\nshift\n'
            'exec nsenter -t $pid -n -m -u sh -c "$*"\n'
        )
        ssh.chmod(0o755)
        self.mpirun = [*self.on("switch"), "mpirun", "-launcher", "ssh", "-launcher-exec", ssh]
        self.mpirun += ["-localhost", "10.77.0.254", "-hosts", "a,b", "-n", "2"]

    def on(self, name: str) -> list[str]:
        return ["nsenter", "-t", str(self.pids[name]), "-n", "-m", "-u"]

    def run(self, name: str, script: str) -> str:
        return subprocess.check_output([*self.on(name), "sh", "-ec", script], text=True)

    def listening(self, name: str, pid: int) -> set[str]:
        script = (
            "import json, psutil; print(json.dumps([each.laddr.ip for each in "
            f"psutil.Process({pid}).net_connections() if each.status == 'LISTEN']))"
        )
        return set(json.loads(self.run(name, shlex.join([str(BIN / "python"), "-c", script]))))


@pytest.fixture
def network(stage):
    if not all(map(shutil.which, ("unshare", "nsenter", "ip"))):
        pytest.skip("needs unshare, nsenter and ip")
    trial = "ip link add name bridge0 type bridge && ip link add name one type veth peer name two"
    if subprocess.run(["unshare", "-nmu", "sh", "-c", trial], capture_output=True).returncode:
        pytest.skip("this user may not make network namespaces")
    with ExitStack() as stack:
        yield Network(stage.folder, stack)


def start_ranks(stage, network, *extra, hosts="abc", address=RANK_0):
    return [
        stage.act(*placed(rank, len(hosts), address), *extra, host_pid=network.pids[host])
        for rank, host in enumerate(hosts)
    ]


@needs_mpirun
def test_mpirun_trains_across_hosts_on_their_own_addresses_and_heals(stage, network):
    stage.write_data(["00"])
    job = stage.start(*network.mpirun, *stage.trainer)
    stage.first_commit(job)
    processes = wait_until(lambda: stage.status()["processes"])
    assert sorted(process["host"] for process in processes) == ["a", "b"]
    for process in processes:
        assert network.listening(process["host"], process["pid"]) == {ADDRESSES[process["host"]]}
        assert network.listening(process["host"], psutil.Process(process["pid"]).ppid()) == set()
    os.kill(next(process["pid"] for process in processes if process["host"] == "b"), signal.SIGKILL)
    stage.write_data(["12"])
    assert stage.outcome(job)[0] == 0
    assert [each["rows"] for each in stage.status()["passes"]] == [200, 200]
    assert len(list((stage.folder / "output/logs").glob("*.log"))) == 2


@needs_mpirun
def test_a_rank_that_fails_for_good_ends_mpirun_on_every_host(stage, network):
    job = stage.start(*network.mpirun, *stage.actor)
    roles = stage.generation(1, roles=2)
    stage.cue("worker-0", "raise")
    status, console = stage.outcome(job)
    assert status == 1
    assert console.count("ZeroDivisionError: a bug in the model") == 1
    wait_until(lambda: all_dead([role[key] for role in roles.values() for key in ("pid", "supervisor")]))


def test_ranks_find_rank_0_by_a_name_that_is_loopback_on_its_own_host(stage, network):
    start_ranks(stage, network, hosts="aabb", address="a:29400")
    roles = stage.generation(1, roles=4)
    assert {
        name: (role["address"], role["interface"], role["local_worker"]) for name, role in roles.items()
    } == {
        "server-0": ("10.77.0.1", "eth0", 0),
        "worker-0": ("10.77.0.1", "eth0", 0),
        "worker-1": ("10.77.0.2", "eth0", 0),
        "worker-2": ("10.77.0.2", "eth0", 1),
    }


def test_a_host_that_drops_off_the_network_ends_the_job_on_both_sides(stage, network):
    ranks = start_ranks(stage, network, SHORT_TIMEOUT)
    stage.generation(1)
    network.run("switch", "ip link set to-c down")
    for rank, lost in zip(ranks, ["rank 2 on c", "rank 2 on c", "rank 0 on a"], strict=True):
        status, console = stage.outcome(rank)
        assert status == 1 and f"{lost} has stopped answering" in console
    assert all_dead(stage.pids())


@pytest.mark.parametrize(
    ("fault", "interface", "expected", "words"),
    [
        ("ip route add unreachable 10.77.0.3", "eth0", 1, "rank 1 on b cannot reach rank 2 at 10.77.0.3"),
        ("true", "lo", 2, "would listen on lo, which is loopback"),
        ("true", "ib0", 2, 'has no interface "ib0" with an IPv4 address; choose from lo, eth0'),
        ("mount -t tmpfs none {output}", "eth0", 2, "rank 1 on b does not see what rank 0 wrote"),
    ],
)
def test_the_preflight_names_what_is_wrong_with_a_host(stage, network, fault, interface, expected, words):
    (stage.folder / "output").mkdir()
    network.run("b", fault.format(output=shlex.quote(str(stage.folder / "output"))))
    for status, console in map(stage.outcome, start_ranks(stage, network, f"cluster.interface={interface}")):
        assert status == expected and words in console
    assert not stage.pids()
