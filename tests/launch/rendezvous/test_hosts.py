"""Jobs of several hosts, each a network namespace on a bridge that leads nowhere else."""

import os
import shlex
import signal

import pytest

from tests.launch.network import ADDRESSES, RANK_0, SWITCH, start_real_ranks
from tests.launch.stage import SHORT_TIMEOUT, TRUSTED, all_dead, needs_mpirun, placed, write_secret
from tests.waiting import wait_until


def start_ranks(stage, network, *extra, hosts="abc", address=RANK_0):
    return [
        stage.act(*placed(rank, len(hosts), address), TRUSTED, *extra, host_pid=network.pids[host])
        for rank, host in enumerate(hosts)
    ]


def test_hosts_train_on_their_own_addresses_and_replace_a_dead_role(site, network):
    site.settings |= {"model.name": "lr", "passes.minutes": 720, "data.partition_minutes": 720}
    site.settings["cluster.transport"] = "rpc"
    site.write_pass(0, 100, 100)
    ranks = start_real_ranks(site, network, "ab", RANK_0)
    wait_until(lambda: site.records or ranks[0].process.exitcode)
    processes = {process["host"]: process["pid"] for process in site.status()["processes"]}
    assert sorted(processes) == ["a", "b"]
    for host, pid in processes.items():
        assert network.listening(host, pid) == {ADDRESSES[host]}
    os.kill(processes["b"], signal.SIGKILL)
    site.write_pass(2, 100, 100)
    assert "was killed by SIGKILL" in "".join(rank.wait() for rank in ranks)
    assert site.passes("rows") == [200, 200]
    site.assert_each_row_trained_once()
    assert len(list((site.folder / "output/logs").glob("*.log"))) == 2


@needs_mpirun
def test_a_rank_that_fails_for_good_ends_mpirun_on_every_host(stage, network):
    job = stage.start(*network.mpirun, *stage.actor, TRUSTED)
    roles = stage.generation(1, roles=2)
    for role in roles.values():
        assert role["address"] == ADDRESSES[role["host"]]
        assert network.listening(role["host"], role["supervisor"]) == set()
    stage.cue("worker-0", "raise")
    status, console = stage.outcome(job)
    assert status == 1
    assert console.count("ZeroDivisionError: a bug in the model") == 1
    wait_until(lambda: all_dead([role[key] for role in roles.values() for key in ("pid", "supervisor")]))


def test_ranks_find_rank_0_by_a_name_that_is_loopback_on_its_own_host(stage, network):
    network.run("a", "ip link add name docker0 up type bridge; ip address add 10.78.0.1/24 dev docker0")
    network.run("a", f"ip route add default via {SWITCH}")  # which decides between the two interfaces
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


@pytest.mark.parametrize(
    ("address", "settings"),
    [
        ("a:29400", {"cluster.transport": "rpc"}),
        ("[fd77:0::a]:29400", {"cluster.secret_file": "secret"}),
    ],
)
def test_hosts_that_have_only_ipv6_train_together(site, network, address, settings):
    network.move_to_ipv6("abc")
    write_secret(site.folder / "secret")
    site.settings |= settings | {"model.name": "lr", "train.strategy": "collective"}
    site.write_days(1, 100, 100)
    console = "".join(rank.wait() for rank in start_real_ranks(site, network, "abc", address))
    assert console.count("which no secret protects") == ("cluster.secret_file" in settings)
    site.assert_each_row_trained_once()


def test_a_host_that_drops_off_the_network_is_taken_in_again_when_it_is_back(stage, network):
    ranks = start_ranks(stage, network, SHORT_TIMEOUT)
    roles = stage.generation(1)
    network.run("switch", "ip link set to-c down")
    roles = stage.next_generation(roles, "server-0", "worker-0")
    assert roles["server-0"]["cause"] == "rank 2 on c has stopped answering"
    wait_until(lambda: "rank 0 on a has stopped answering; waiting" in stage.console(ranks[2]))
    network.run("switch", "ip link set to-c up")
    roles = stage.next_generation(roles, "server-0", "worker-0", "worker-1")
    assert (roles["worker-1"]["supervisor"], roles["worker-1"]["address"]) == (ranks[2].pid, "10.77.0.3")


@pytest.mark.parametrize(
    ("fault", "expected", "words"),
    [
        ("ip route add unreachable 10.77.0.2", 1, "rank 2 on c cannot reach rank 1 at 10.77.0.2"),
        ("mount -t tmpfs none {output}", 2, "rank 2 on c does not see what rank 0 wrote"),
    ],
)
def test_a_new_host_that_is_set_up_wrongly_ends_only_itself(stage, network, fault, expected, words):
    start_ranks(stage, network, hosts="ab")
    stage.generation(1, roles=2)
    network.run("c", fault.format(output=shlex.quote(str(stage.folder / "output"))))
    status, console = stage.outcome(stage.act(*placed(2, 2, RANK_0), TRUSTED, host_pid=network.pids["c"]))
    assert status == expected and words in console
    assert len(stage.pids()) == 2 and not all_dead(stage.pids())


@pytest.mark.parametrize(
    ("fault", "interface", "expected", "words"),
    [
        ("ip route add unreachable 10.77.0.3", "eth0", 1, "rank 1 on b cannot reach rank 2 at 10.77.0.3"),
        ("true", "lo", 2, "would listen on lo, which is loopback"),
        ("true", "ib0", 2, 'has no interface "ib0" with an IP address; choose from lo, eth0'),
        ("mount -t tmpfs none {output}", "eth0", 2, "rank 1 on b does not see what rank 0 wrote"),
    ],
)
def test_the_preflight_names_what_is_wrong_with_a_host(stage, network, fault, interface, expected, words):
    (stage.folder / "output").mkdir()
    network.run("b", fault.format(output=shlex.quote(str(stage.folder / "output"))))
    for status, console in map(stage.outcome, start_ranks(stage, network, f"cluster.interface={interface}")):
        assert status == expected and words in console
    assert not stage.pids()
