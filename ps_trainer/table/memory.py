"""Arrays that grow without being copied, and the means for kernels to walk them quickly."""

import contextlib
import mmap
from typing import Any

import numpy as np
from llvmlite import ir
from numba import njit, types
from numba.core import cgutils
from numba.extending import intrinsic

_HUGE_PAGE = 2 << 20

# How many keys ahead a kernel asks for memory, so that it has arrived when it is needed.
AHEAD = 24

# These kernels allocate nothing, so they can do without reference counts, which would cost more than
# the work on a key. There is no `fastmath`: a NaN has to stay one, for the guard to see it.
_OPTIONS: dict[str, Any] = {"error_model": "numpy", "_nrt": False}
kernel: Any = njit(nogil=True, cache=True, **_OPTIONS)
inlined: Any = njit(inline="always", **_OPTIONS)


class Pages:
    """Zeroed memory straight from the system. It costs nothing until touched, and goes back when dropped."""

    def __init__(self, size: int) -> None:
        self._map = _new_map(size)

    def view(self, dtype: Any, count: int) -> np.ndarray:
        return np.frombuffer(self._map, dtype, count)

    def grow(self, size: int) -> None:
        """Moves page tables and not bytes, provided that the caller has dropped every view."""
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


@intrinsic
def _prefetch(_: Any, array: Any, position: Any) -> Any:
    """Starts loading `array[position]` into the cache. A position out of bounds does no harm."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        view = context.make_array(array)(context, builder, arguments[0])
        index = context.cast(builder, arguments[1], position, types.intp)
        offset = builder.mul(index, builder.extract_value(view.strides, 0))
        address = cgutils.pointer_add(builder, view.data, offset, cgutils.voidptr_t)
        int32 = cgutils.int32_t
        function_type = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, int32, int32, int32])
        function = cgutils.get_or_insert_function(builder.module, function_type, "llvm.prefetch.p0")
        builder.call(function, [address, int32(0), int32(3), int32(1)])  # to read, all levels, data

    return types.void(array, position), generate


prefetch: Any = _prefetch  # Numba's type hints would ask callers for the first argument too


def as_constant(number: int) -> tuple[int, ...]:
    """A tuple's length is part of its type, so a kernel that takes one is compiled for that very number."""
    return (0,) * number
