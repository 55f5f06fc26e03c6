"""Arrays that grow without being copied."""

import contextlib
import mmap
from typing import Any

import numpy as np

_HUGE_PAGE = 2 << 20


class Pages:
    """Zeroed memory from mmap. It costs nothing until touched, and returns to the system when dropped."""

    def __init__(self, size: int) -> None:
        self._map = _new_map(size)

    def view(self, dtype: Any, count: int) -> np.ndarray:
        return np.frombuffer(self._map, dtype, count)

    def grow(self, size: int) -> None:
        """Grows without copying, provided that the caller has dropped every view. Otherwise it copies."""
        try:
            self._map.resize(_rounded(size))
        except (BufferError, SystemError):  # a view is still alive, or the system has no mremap
            old, self._map = self._map, _new_map(size)
            self._map.write(old)
        _ask_for_huge_pages(self._map)


def _rounded(size: int) -> int:
    unit = _HUGE_PAGE if size >= _HUGE_PAGE else mmap.PAGESIZE
    return -(-size // unit) * unit


def _new_map(size: int) -> mmap.mmap:
    pages = mmap.mmap(-1, _rounded(size), flags=mmap.MAP_PRIVATE)
    _ask_for_huge_pages(pages)
    return pages


def _ask_for_huge_pages(pages: mmap.mmap) -> None:
    """With small pages, nearly every key of a large table would miss the TLB."""
    if len(pages) >= 2 * _HUGE_PAGE and hasattr(mmap, "MADV_HUGEPAGE"):
        with contextlib.suppress(OSError):  # a system built without them
            pages.madvise(mmap.MADV_HUGEPAGE)
