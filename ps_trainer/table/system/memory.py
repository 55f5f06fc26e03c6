"""Arrays that grow, or pass to another process, without being copied."""

import contextlib
import ctypes
import mmap
import os
import weakref
from typing import Any

import numpy as np

from ps_trainer.libc import memory_file
from ps_trainer.table.system.scratch import Scratch

_HUGE_PAGE = 2 << 20


class Pages:
    """Zeroed memory from mmap. It costs nothing until touched, and returns to the system when dropped."""

    def __init__(self, size: int) -> None:
        self._map = self._new_map(size)

    def view(self, dtype: Any, count: int) -> np.ndarray:
        return np.frombuffer(self._map, dtype, count)

    def grow(self, size: int) -> None:
        """Grows without copying, provided that the caller has dropped every view. Otherwise it copies."""
        try:
            self._map.resize(_rounded(size))
        except (BufferError, SystemError):  # a view is still alive, or the system has no mremap
            old, self._map = self._map, self._new_map(size)
            self._map.write(old)
        _ask_for_huge_pages(self._map)

    def release(self, start: int, stop: int) -> None:
        """Zeroes these bytes and returns their pages to the system. All bytes after `stop` must be zero."""
        self.view(np.uint8, stop)[start:] = 0
        if (first := -(-start // mmap.PAGESIZE) * mmap.PAGESIZE) < len(self._map):
            self._map.madvise(mmap.MADV_DONTNEED, first)

    def _new_map(self, size: int) -> mmap.mmap:
        pages = mmap.mmap(-1, _rounded(size), flags=mmap.MAP_PRIVATE)
        _ask_for_huge_pages(pages)
        return pages


class SharedPages(Pages):
    """Pages that are pickled by reference: another process of the same user maps the same memory.

    They must not grow after that, and must still exist here when they are unpickled.
    """

    def _new_map(self, size: int) -> mmap.mmap:
        self._file = memory_file("ps-trainer-table")
        weakref.finalize(self, os.close, self._file)
        os.ftruncate(self._file, _rounded(size))
        return mmap.mmap(self._file, 0)

    def __reduce__(self) -> tuple[Any, ...]:
        return _map_shared, (f"/proc/{os.getpid()}/fd/{self._file}", True)


class DiskPages(SharedPages):
    """Pages of a scratch file, which the system keeps in memory only as far as it has room."""

    def __init__(self, size: int, scratch: Scratch) -> None:
        self._scratch, self._file = scratch, scratch.open()
        weakref.finalize(self, os.close, self._file)
        super().__init__(size)

    def grow(self, size: int) -> None:
        self._map = self._new_map(size)

    def _new_map(self, size: int) -> mmap.mmap:
        with self._scratch.using():  # a write to a page for which the disk has no room would kill the process
            os.posix_fallocate(self._file, 0, _rounded(size))
        return _map_file(self._file, populate=False)

    def __reduce__(self) -> tuple[Any, ...]:
        return _map_shared, (f"/proc/{os.getpid()}/fd/{self._file}", False)


_mapped: weakref.WeakValueDictionary[int, Pages] = weakref.WeakValueDictionary()  # by inode


def _map_shared(path: str, populate: bool) -> Pages:
    with open(path, "r+b") as file:
        inode = os.fstat(file.fileno()).st_ino
        if (pages := _mapped.get(inode)) is None:
            pages = _mapped[inode] = Pages.__new__(Pages)
            pages._map = _map_file(file.fileno(), populate)
    return pages


def _map_file(file: int, populate: bool) -> mmap.mmap:
    """Maps all pages at once, so that no reader waits for a fault, or else each when it is needed."""
    pages = mmap.mmap(file, 0, flags=mmap.MAP_SHARED | mmap.MAP_POPULATE * populate)
    if not populate:
        pages.madvise(mmap.MADV_RANDOM)
    return pages


def trim_heap() -> None:
    """Makes glibc return freed memory to the system. By itself it trims only the top of the heap."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def _rounded(size: int) -> int:
    unit = _HUGE_PAGE if size >= _HUGE_PAGE else mmap.PAGESIZE
    return -(-size // unit) * unit


def _ask_for_huge_pages(pages: mmap.mmap) -> None:
    """With small pages, nearly every key of a large table would miss the TLB."""
    if len(pages) >= 2 * _HUGE_PAGE and hasattr(mmap, "MADV_HUGEPAGE"):
        with contextlib.suppress(OSError):  # a system built without them
            pages.madvise(mmap.MADV_HUGEPAGE)
