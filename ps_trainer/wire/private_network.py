"""A network namespace that holds only a loopback interface, so that no other user can reach its ports.

A namespace belongs to a thread, and is inherited by the threads that it starts. A socket stays in the one in
which it was made. So a role makes torch's sockets `inside`, and its other threads keep the host's network.
"""

import ctypes
import fcntl
import os
import re
import socket
import struct
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import ClassVar, TypeVar

from ps_trainer.libc import system_call

_Result = TypeVar("_Result")

_CLONE_NEWUSER, _CLONE_NEWNET = 0x10000000, 0x40000000
_SIOCSIFFLAGS, _IFF_UP = 0x8914, 1
_CAPABILITY_VERSION, _CAP_SYS_ADMIN = 0x20080522, 1 << 21


class PrivateNetwork:
    """Descriptors of the network namespace, and of the user namespace that an ordinary user needs for it."""

    adopted: ClassVar["PrivateNetwork | None"] = None

    def __init__(self, network: int, user: int | None = None) -> None:
        self._network, self._user = network, user
        self.descriptors = [network] if user is None else [network, user]

    @classmethod
    def unshare(cls) -> "PrivateNetwork":
        """Moves this process to a new one for good. Raises OSError where the system forbids that."""
        user, group, kinds = os.geteuid(), os.getegid(), ["net"]
        # A process with privileges would lose them in a user namespace, such as root's access to all files.
        if re.search(r"^CapEff:\s*0+$", Path("/proc/self/status").read_text(), re.MULTILINE):
            system_call("unshare", _CLONE_NEWUSER)
            Path("/proc/self/setgroups").write_text("deny")
            Path("/proc/self/uid_map").write_text(f"{user} {user} 1")
            Path("/proc/self/gid_map").write_text(f"{group} {group} 1")
            kinds.append("user")
        system_call("unshare", _CLONE_NEWNET)
        with socket.socket() as control:
            fcntl.ioctl(control, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))
        return cls(*(os.open(f"/proc/self/ns/{kind}", os.O_RDONLY) for kind in kinds))

    def adopt(self) -> None:
        """Makes `inside` use this network. The process must have only one thread, as a new fork has."""
        if self._user is not None:
            system_call("setns", self._user, _CLONE_NEWUSER)
            # Entering grants every capability, such as writing to the user's own read-only files.
            # Only the one that `setns` needs is kept.
            kept = struct.pack("6I", _CAP_SYS_ADMIN, _CAP_SYS_ADMIN, 0, 0, 0, 0)
            system_call(
                "capset", ctypes.create_string_buffer(struct.pack("Ii", _CAPABILITY_VERSION, 0)), kept
            )
        PrivateNetwork.adopted = self

    def close(self) -> None:
        for descriptor in self.descriptors:
            os.close(descriptor)


def inside(work: Callable[[], _Result]) -> _Result:
    """Runs `work` in the network that this process has adopted, or on the host's if there is none."""
    if (network := PrivateNetwork.adopted) is None:
        return work()

    def enter_and_work() -> _Result:
        system_call("setns", network.descriptors[0], _CLONE_NEWNET)
        return work()

    # An ordinary user's thread may not return to the host's network, so each call gets a new thread.
    with ThreadPoolExecutor(1, "private-network") as thread:
        return thread.submit(enter_and_work).result()
