"""Makes glibc reuse the memory of a step's arrays, instead of mapping and faulting it in anew each time."""

import ctypes
import platform

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8
_MEGABYTE = 1 << 20


def keep_freed_memory(megabytes: int) -> None:
    """Keeps up to `megabytes` of freed memory for reuse. Call it before any thread starts."""
    if platform.libc_ver()[0] == "glibc":
        set_option = ctypes.CDLL(None).mallopt
        set_option(_M_MMAP_THRESHOLD, min(megabytes // 2, 32) * _MEGABYTE)
        set_option(_M_TRIM_THRESHOLD, megabytes * _MEGABYTE)
        set_option(_M_ARENA_MAX, 1)  # what one RPC thread frees, the next can use
