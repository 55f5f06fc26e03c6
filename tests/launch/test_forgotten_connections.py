"""Connections between hosts whose packets a firewall drops without a word, while all other ones work."""

import os
import re
import select
import socket
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress

import pytest

from ps_trainer.wire.keepalive import watch_connections
from tests.jobs.harness import processes
from tests.launch.network import ADDRESSES, RANK_0, enter, start_real_ranks
from tests.launch.stage import write_secret
from tests.waiting import wait_until

SECONDS = 2


def has_ended(connection):
    return bool(select.select([connection], [], [], 0)[0])


def only_the_forgotten_end(network):
    socket.setdefaulttimeout(60)  # as a user's code may
    enter(network.pids["a"])
    listener = socket.create_server((ADDRESSES["a"], 0))
    enter(network.pids["b"])
    waiting, sending, idle, unread = (socket.create_connection(listener.getsockname()) for _ in range(4))
    idle.setblocking(True)
    unread.setblocking(False)
    with suppress(BlockingIOError):
        while True:
            unread.send(bytes(1 << 20))
    for each in (waiting, sending):
        network.forget(("a", listener.getsockname()[1]), ("b", each.getsockname()[1]))
    watch_connections(SECONDS)
    sending.send(b"a call")
    wait_until(lambda: has_ended(waiting) and has_ended(sending), "both have ended", 60)
    for each in (waiting, sending):
        with pytest.raises(TimeoutError, match="Connection timed out"):
            each.recv(1)
    time.sleep(SECONDS)  # the thing tested: the others outlast the limit
    assert not has_ended(idle) and not has_ended(unread)
    assert os.get_blocking(idle.fileno())


def test_a_forgotten_connection_ends_but_not_one_to_a_peer_that_is_silent_or_does_not_read(network):
    with ProcessPoolExecutor(1, processes) as pool:
        pool.submit(only_the_forgotten_end, network).result()


@pytest.mark.parametrize(
    ("settings", "cuts"),
    [({"cluster.secret_file": "secret"}, ["ab"]), ({"cluster.transport": "rpc"}, ["ab", "bc"])],
    ids=["zmq", "rpc and gloo"],
)
def test_a_job_probes_all_its_connections_and_restarts_when_some_are_forgotten(site, network, settings, cuts):
    def connections(host):
        """Each one's line of `ss`, with its timer and its process."""
        return network.run(host, "ss -Htnop state established").splitlines()

    def unprobed():
        lines = [line for host in "abc" for line in connections(host)]
        return [line for line in lines if not re.search(r"timer:\(keepalive,[\d.]+(ms|sec)", line)]

    write_secret(site.folder / "secret")
    site.settings |= settings | {"model.name": "lr", "train.strategy": "collective"}
    site.settings |= {"cluster.timeout_seconds": SECONDS, "train.rehearse": False}
    site.write_pass(0, 100, 100)
    ranks = start_real_ranks(site, network, "abc", RANK_0)
    for done, (one, other) in enumerate(cuts, 1):
        wait_until(lambda done=done: len(site.records) == done, "a pass is committed", 120)
        wait_until(lambda: not unprobed(), "all connections are probed")
        (role,) = (each["pid"] for each in site.status()["processes"] if each["host"] == one)
        for line in connections(one):
            own, peer = (address.rpartition(":") for address in line.split()[2:4])
            if f"pid={role}," in line and peer[0] == ADDRESSES[other]:
                network.forget((one, own[2]), (other, peer[2]))
        site.write_pass(done, 100, 100)
    site.write_days(1)
    lead, *_ = [rank.wait() for rank in ranks]
    assert lead.count("lost contact") == len(cuts)
    site.assert_each_row_trained_once()
