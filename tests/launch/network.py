"""Hosts that are network namespaces, on a bridge that leads nowhere else."""

import ctypes
import json
import os
import shlex
import shutil
import subprocess
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from tests.launch.stage import BIN, placed

ADDRESSES = {name: f"10.77.0.{number}" for number, name in enumerate("abcdef", 1)}
SWITCH = "10.77.0.254"
RANK_0 = "10.77.0.1:29400"


class Network:
    """Each host has `eth0` on the bridge. As on Debian, its own name leads to loopback."""

    def __init__(self, folder: Path, stack: ExitStack, hosts: str = "abc") -> None:
        self.pids = {}
        for name in ("switch", *hosts):
            holder = subprocess.Popen(
                ["unshare", "-nmu", "sh", "-c", "echo && cat"], stdin=subprocess.PIPE, stdout=subprocess.PIPE
            )
            assert stack.enter_context(holder).stdout.readline()
            self.pids[name] = holder.pid
        self.run("switch", "ip link set lo up; ip link add name bridge0 up type bridge")
        self.run("switch", f"ip address add {SWITCH}/24 dev bridge0")
        for name in hosts:
            address = ADDRESSES[name]
            known = ADDRESSES | {name: "127.0.1.1", "localhost": "127.0.0.1"}
            (folder / f"hosts-{name}").write_text("".join(f"{ip} {host}\n" for host, ip in known.items()))
            cable = f"name to-{name} up master bridge0 type veth peer name eth0 netns {self.pids[name]}"
            self.run("switch", f"ip link add {cable}")
            self.run(
                name, f"hostname {name}; mount --bind {shlex.quote(str(folder))}/hosts-{name} /etc/hosts"
            )
            self.run(name, f"ip link set lo up; ip address add {address}/24 dev eth0; ip link set eth0 up")
        cases = "".join(f"{name}) pid={pid};; " for name, pid in self.pids.items())
        ssh = folder / "ssh"  # like the real one, it passes no variables on
        ssh.write_text(
            f'#!/bin/sh\n[ "$1" = -x ] && shift\ncase $1 in {cases}esac\nshift\n'
            'exec nsenter -t $pid -n -m -u env -i PATH=/usr/bin:/bin HOME="$HOME" sh -c "$*"\n'
        )
        ssh.chmod(0o755)
        self.mpirun_options = ["-launcher", "ssh", "-launcher-exec", ssh, "-localhost", SWITCH]
        self.mpirun = [*self.on("switch"), "mpirun", *self.mpirun_options, "-hosts", "a,b", "-n", "2"]

    def move_to_ipv6(self, hosts: str) -> None:
        """Their interfaces and names then have no IPv4 address, but for each host's own name."""
        for name in hosts:
            self.run(name, f"ip -4 address flush dev eth0; ip address add fd77::{name}/64 dev eth0 nodad")
            known = {each: f"fd77::{each}" for each in hosts} | {name: "127.0.1.1", "localhost": "127.0.0.1"}
            lines = "".join(f"{ip} {host}\n" for host, ip in known.items())
            self.run(name, f"printf {shlex.quote(lines)} > /etc/hosts")

    def forget(self, *ends: tuple[str, int | str]) -> None:
        """Silently drops the packets of one TCP connection, given by the host and the port of each end."""
        for (name, port), (_, other_port) in (ends, ends[::-1]):
            rule = f"iif eth0 ipproto tcp sport {other_port} dport {port} blackhole"
            # The rule for the host's own addresses comes first unless it is moved.
            moved = "ip rule add pref 2 lookup local 2>/dev/null && ip rule del pref 0"
            self.run(name, f"{moved}; ip rule add pref 1 {rule}")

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


def enter(pid: int, namespaces: tuple[str, ...] = ("net", "uts")) -> None:
    """Moves this process to the host of that one. With "mnt" it also gets that host's /etc/hosts."""
    folder = os.getcwd()
    for namespace in namespaces:
        with open(f"/proc/{pid}/ns/{namespace}") as file:
            assert ctypes.CDLL(None).setns(file.fileno(), 0) == 0
    os.chdir(folder)


def start_real_ranks(site, network, hosts, address):
    start = partial(site.launch, "train", site.write_config())
    moves = [partial(enter, network.pids[host], ("net", "uts", "mnt")) for host in hosts]
    return [start(*placed(rank, len(hosts), address), patches=[move]) for rank, move in enumerate(moves)]


def can_make_hosts() -> bool:
    trial = "ip link add name bridge0 type bridge && ip link add name one type veth peer name two"
    has_tools = all(map(shutil.which, ("unshare", "nsenter", "ip")))
    return (
        has_tools
        and not subprocess.run(["unshare", "-nmu", "sh", "-c", trial], capture_output=True).returncode
    )
