"""How the reading kernels are compiled, and the few machine operations that Numba lacks.

Loads are up to PADDING bytes wide, so every text has that many spare bytes after its end.
"""

import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from llvmlite import ir
from numba import njit, types
from numba.core import cgutils
from numba.extending import intrinsic

PADDING = 32
_BYTE, _WORD = ir.IntType(8), ir.IntType(64)

# Numba notices an edit only in a cached kernel's own file, and these modules are compiled into others.
_SHARED = ("intrinsics", "cells", "numbers", "ids", "values", "formats/tokens")
_VERSION = zlib.crc32(b"".join((Path(__file__).parent / f"{name}.py").read_bytes() for name in _SHARED))

# Kernels allocate nothing, so they do without reference counts, which cost more than a number does to parse.
_OPTIONS: dict[str, Any] = {"nogil": True, "error_model": "numpy", "_nrt": False}
_INNER = _OPTIONS | {"no_cpython_wrapper": True, "no_cfunc_wrapper": True}
inlined: Callable[[Callable], Any] = njit(forceinline=True, **_INNER)
"""For the parts of a kernel that run for every value."""
called: Callable[[Callable], Any] = njit(forceinline=False, **_INNER)
"""For the other parts of a kernel."""


def kernel(function: Callable) -> Any:
    """For what Python calls."""
    function.__qualname__ += f"_{_VERSION:x}"
    return njit(cache=True, no_cfunc_wrapper=True, **_OPTIONS)(function)


@intrinsic
def out_of_line(typing: Any) -> Any:
    """Keeps the function that calls it from being inlined, where it would crowd the registers of a loop."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        builder.function.attributes.add("noinline")
        return context.get_dummy_value()

    return types.none(), generate


def _load(context: Any, builder: Any, signature: Any, arguments: Any, kind: ir.Type, size: int) -> Any:
    text = context.make_array(signature.args[0])(context, builder, arguments[0])
    at = context.cast(builder, arguments[1], signature.args[1], types.int64)
    if context.enable_boundscheck:
        for place in at, builder.add(at, _WORD(size - 1)):
            cgutils.do_boundscheck(context, builder, place, text.nitems)
    return builder.load(builder.bitcast(builder.gep(text.data, [at]), kind.as_pointer()), align=1)


@intrinsic
def byte(typing: Any, text: Any, at: Any) -> Any:
    """`text[at]`, without the test for a negative index."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.zext(_load(context, builder, signature, arguments, _BYTE, 1), _WORD)

    return types.int64(text, at), generate


@intrinsic
def word(typing: Any, text: Any, at: Any) -> Any:
    """Eight bytes as one little-endian number."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return _load(context, builder, signature, arguments, _WORD, 8)

    return types.uint64(text, at), generate


@intrinsic
def distance(typing: Any, text: Any, at: Any, wanted: Any) -> Any:
    """How far from `at` the first of the wanted bytes is; PADDING if it is that far or further."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        vector, mask = ir.VectorType(_BYTE, PADDING), ir.IntType(PADDING)
        first_lane = ir.Constant(ir.VectorType(ir.IntType(32), PADDING), None)
        block = _load(context, builder, signature, arguments, vector, PADDING)
        found = mask(0)
        for value in cgutils.unpack_tuple(builder, arguments[2]):
            lane = builder.insert_element(vector(None), builder.trunc(value, _BYTE), _WORD(0))
            equal = builder.icmp_unsigned("==", block, builder.shuffle_vector(lane, lane, first_lane))
            found = builder.or_(found, builder.bitcast(equal, mask))
        return builder.zext(builder.cttz(found, cgutils.false_bit), _WORD)

    return types.int64(text, at, wanted), generate


@intrinsic
def fused_multiply_add(typing: Any, a: Any, b: Any, c: Any) -> Any:
    """`a * b + c`, rounded once."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.fma(*arguments)

    return types.float64(types.float64, types.float64, types.float64), generate
