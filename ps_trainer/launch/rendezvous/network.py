"""Which host this is, and which of its addresses to use."""

import ipaddress
import os
import socket
from contextlib import suppress
from pathlib import Path

import psutil

from ps_trainer.errors import UserError

LOOPBACK = "127.0.0.1"


def machine_id() -> str:
    """The same for all processes that share cores."""
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    except OSError:
        return socket.gethostname()


def host_id() -> str:
    """The same for all processes that share a loopback interface, whatever their host names say."""
    try:
        return f"{machine_id()}/{os.stat('/proc/self/ns/net').st_ino}"
    except OSError:
        return machine_id()


def is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback


def interfaces() -> dict[str, list[str]]:
    """The IPv4 addresses of each interface that has any."""
    found = {
        name: [entry.address for entry in entries if entry.family == socket.AF_INET]
        for name, entries in psutil.net_if_addrs().items()
    }
    return {name: addresses for name, addresses in found.items() if addresses}


def interface_of(address: str) -> str | None:
    wanted = LOOPBACK if is_loopback(address) else address
    return next((name for name, addresses in interfaces().items() if wanted in addresses), None)


def loopback_interface() -> str:
    return interface_of(LOOPBACK) or "lo"


def address_of(interface: str) -> str:
    """The interface's first address, which is the one that torch's transport listens on."""
    if interface not in (known := interfaces()):
        raise UserError(
            f'cluster.interface: {socket.gethostname()} has no interface "{interface}" with an IPv4 address; '
            f"choose from {', '.join(known)}"
        )
    return known[interface][0]


def resolve(host: str) -> str | None:
    try:
        return socket.gethostbyname(host)
    except (OSError, UnicodeError):
        return None


def outward_address(name: str) -> str:
    """Where other hosts can reach this one, which they know as `name`.

    Many systems map their own name to loopback. Then it is the only other interface, or the default route's.
    """
    address = resolve(name)
    if address and not is_loopback(address) and interface_of(address):
        return address
    outward = {interface: found[0] for interface, found in interfaces().items() if not is_loopback(found[0])}
    choice = next(iter(outward)) if len(outward) == 1 else _default_route()
    if choice not in outward:
        raise UserError(
            f"the job has several hosts, but {name} leads to {address or 'no address'} on rank 0's, where "
            f"the others cannot reach it; set cluster.interface (it has {', '.join(interfaces())})"
        )
    return outward[choice]


def _default_route() -> str | None:
    with suppress(OSError):
        for line in Path("/proc/net/route").read_text().splitlines()[1:]:
            interface, destination, *_ = line.split()
            if destination == "00000000":
                return interface
    return None
