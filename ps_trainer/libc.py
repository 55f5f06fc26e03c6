"""System calls that not every Python has in `os`, made through the C library.

`os` has `unshare` and `setns` only from Python 3.12 on. It also lacks the calls that are newer than the C
library against which Python was built, so conda's builds have no `memfd_create`.
"""

import ctypes
import os

_MFD_CLOEXEC = 1


def system_call(function: str, *arguments: object) -> int:
    """Raises OSError if the call fails."""
    result: int = getattr(ctypes.CDLL(None, use_errno=True), function)(*arguments)
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def memory_file(name: str) -> int:
    """The descriptor of a new file that lies only in memory. The size of /dev/shm does not limit it."""
    return system_call("memfd_create", name.encode(), _MFD_CLOEXEC)
