"""What a job runs on: hosts, a small disk, and an S3 store that can be cut off. All of it needs root."""

import ctypes
import os
import socket
import subprocess
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from urllib.parse import urlsplit

from ps_trainer.storage import open_url
from tests.launch.network import ADDRESSES, SWITCH, Network, can_make_hosts, enter
from tests.s3 import running_s3

_CLONE_NEWNS = 0x20000
_libc = ctypes.CDLL(None)


def make_hosts(folder: Path, stack: ExitStack) -> Network:
    """Moves this process onto their network, and gives it mounts of its own. Call it before any job."""
    if not can_make_hosts():
        raise SystemExit("hosts are network namespaces: run this as root, with unshare, nsenter and ip")
    network = Network(folder, stack, "".join(ADDRESSES))
    enter(network.pids["switch"])
    assert _libc.unshare(_CLONE_NEWNS) == 0
    subprocess.run(["mount", "--make-rprivate", "/"], check=True)
    return network


@contextmanager
def small_disk(folder: Path) -> Iterator[None]:
    folder.mkdir(parents=True)
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=128m", "disk", folder], check=True)
    try:
        yield
    finally:
        subprocess.run(["umount", "--lazy", folder], check=True)


class S3:
    """A real S3 server. Jobs reach it through a relay, which can break off every connection."""

    bucket = "s3://chaos"

    def __init__(self, folder: Path, stack: ExitStack) -> None:
        folder.mkdir()
        self.direct = stack.enter_context(running_s3(folder))
        fs, name = open_url(self.bucket, self.direct)
        fs.mkdir(name)
        self._listener = socket.create_server((SWITCH, 0))
        self.through_relay = self.direct | {
            "endpoint_url": f"http://{SWITCH}:{self._listener.getsockname()[1]}",
            "config_kwargs": {"retries": {"total_max_attempts": 1}},  # or the client hides a short cut
        }
        self._is_cut, self._open = False, set[socket.socket]()
        threading.Thread(target=self._accept, daemon=True).start()

    @contextmanager
    def cut_off(self) -> Iterator[None]:
        self._is_cut = True
        _break_off(*self._open)
        yield
        self._is_cut = False

    def _accept(self) -> None:
        while True:
            client, _ = self._listener.accept()
            threading.Thread(target=self._relay, args=(client,), daemon=True).start()

    def _relay(self, client: socket.socket) -> None:
        address = urlsplit(self.direct["endpoint_url"])
        with client, socket.create_connection((address.hostname, address.port)) as server:
            self._open.add(client)
            if not self._is_cut:
                threading.Thread(target=_copy, args=(server, client), daemon=True).start()
                _copy(client, server)
            self._open.discard(client)


def _copy(source: socket.socket, target: socket.socket) -> None:
    with suppress(OSError):
        target.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        while data := source.recv(1 << 16):
            target.sendall(data)
    _break_off(source, target)


def _break_off(*connections: socket.socket) -> None:
    for connection in connections:
        with suppress(OSError):
            connection.shutdown(socket.SHUT_RDWR)


def take_all_room(ballast: Path) -> None:
    disk = os.statvfs(ballast.parent)
    with ballast.open("ab") as file, suppress(OSError):  # the job may have taken some room meanwhile
        os.posix_fallocate(file.fileno(), file.tell(), disk.f_bavail * disk.f_frsize)
