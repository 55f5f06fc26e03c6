"""IPv4 and IPv6 addresses, in the forms that sockets and people need."""

import socket


def family_of(address: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in address else socket.AF_INET


def with_port(host: str, port: int | str) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def listen_at_free_port(address: str) -> socket.socket:
    return socket.create_server((address, 0), family=family_of(address), backlog=socket.SOMAXCONN)
