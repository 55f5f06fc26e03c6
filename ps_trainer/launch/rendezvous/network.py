"""Which host this is, and which of its addresses to use."""

import ipaddress
import os
import socket
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import psutil

from ps_trainer.errors import UserError

LOOPBACK = "127.0.0.1"


def machine_id() -> str:
    """An id that is the same for all processes that share cores."""
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    except OSError:
        return socket.gethostname()


def host_id() -> str:
    """An id that is the same for all processes that share a loopback interface, whatever their host name."""
    try:
        return f"{machine_id()}/{os.stat('/proc/self/ns/net').st_ino}"
    except OSError:
        return machine_id()


def is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback


def means_loopback(name: str) -> bool:
    """Whether a name or an address is loopback on every host. A host's own name may be so only there."""
    try:
        return is_loopback(name)
    except ValueError:
        return name == "localhost"


def interfaces() -> dict[str, list[str]]:
    """The addresses of each interface that has any, IPv4 first. Link-local IPv6 addresses are left out."""
    found = {
        name: [each.address for each in entries if each.family == socket.AF_INET]
        + [each.address for each in entries if each.family == socket.AF_INET6 and "%" not in each.address]
        for name, entries in psutil.net_if_addrs().items()
    }
    return {name: addresses for name, addresses in found.items() if addresses}


def address_of(connection: socket.socket) -> str:
    """The local IP address of a socket. A Unix socket counts as loopback."""
    return LOOPBACK if connection.family == socket.AF_UNIX else connection.getsockname()[0]


def interface_of(address: str) -> str | None:
    wanted = LOOPBACK if is_loopback(address) else address
    return next((name for name, addresses in interfaces().items() if wanted in addresses), None)


def no_such_interface(host: str, interface: str, known: Iterable[str]) -> UserError:
    return UserError(
        f'cluster.interface: {host} has no interface "{interface}" with an IP address; '
        f"choose from {', '.join(known)}"
    )


def look_up(host: str) -> str:
    """A name's IPv4 address, or failing that its IPv6 one. All ranks must make the same choice."""
    try:
        found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except UnicodeError:
        raise OSError("that is no host name") from None
    return str(min(found, key=lambda each: each[0] != socket.AF_INET)[4][0])


def resolve(host: str) -> str | None:
    try:
        return look_up(host)
    except OSError:
        return None


def own_address(name: str, interface: str | None, one_host: bool | None) -> str:
    """On rank 0's host: the address that the other ranks mean when they call this host `name`."""
    address = resolve(name)
    if means_loopback(name):
        if one_host is False:
            raise UserError(
                f"the job has several hosts, but rank 0's address is {name}, which is loopback; "
                "set cluster.address to one that the other hosts can reach"
            )
        return address or LOOPBACK
    if address and is_loopback(address):
        if one_host is None and len(interfaces()) == 1:  # no other host could reach this one anyway
            return address
    elif address and interface_of(address):
        return address
    return outward_address(name, interface)


def outward_address(name: str, interface: str | None) -> str:
    """On rank 0's host: an address at which other hosts can reach it, on `interface` if that is set.

    Many systems map their own `name` to loopback. Then the only other interface is taken, or else the one
    of the default route.
    """
    known = interfaces()
    outward = {each: found[0] for each, found in known.items() if not is_loopback(found[0])}
    if interface is not None:
        if interface not in known:
            raise no_such_interface(socket.gethostname(), interface, known)
        if interface not in outward:
            raise UserError(
                f"cluster.interface: {interface} is loopback, where other hosts cannot reach rank 0; "
                f"choose from {', '.join(known)}"
            )
        return outward[interface]
    address = resolve(name)
    if address and not is_loopback(address) and interface_of(address):
        return address
    choice = next(iter(outward)) if len(outward) == 1 else _default_route()
    if choice not in outward:
        raise UserError(
            f"the job has several hosts, but {name} leads to {address or 'no address'} on rank 0's, where "
            f"the others cannot reach it; set cluster.interface (it has {', '.join(known)})"
        )
    return outward[choice]


def _default_route() -> str | None:
    """The interface of the default route. Neither the standard library nor psutil reads routes."""
    with suppress(OSError):
        for line in Path("/proc/net/route").read_text().splitlines()[1:]:
            interface, destination, *_ = line.split()
            if destination == "00000000":
                return interface
    with suppress(OSError):
        for line in Path("/proc/net/ipv6_route").read_text().splitlines():
            _, prefix_length, *_, interface = line.split()
            if prefix_length == "00" and interface != "lo":
                return interface
    return None
