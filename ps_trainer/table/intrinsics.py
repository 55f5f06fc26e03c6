"""The machine operations that the tables' kernels need and Numba lacks."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from ps_trainer.kernels import intrinsic

# The prefetch distance, in keys.
AHEAD = 24
_MOST_CONSTANT, _LANES = 128, 16


def as_constant(number: int) -> Any:
    """Encodes a number as a tuple of that length, which makes it a compile-time constant of a kernel.

    A large number becomes an array of that length, since Numba is slow with long tuples, or refuses them.
    """
    return (0,) * number if number <= _MOST_CONSTANT else np.zeros(number, np.uint8)


def stretches(context: Any, builder: Any, dim_type: Any, dim: Any) -> Iterator[tuple[int, Any]]:
    """Covers `dim` weights with SIMD vectors: yields the size and the offset of each one to emit code for.

    A constant `dim` is one vector. Otherwise the caller's code lands in two loops, the second for the rest.
    """
    if isinstance(dim_type, types.UniTuple | types.Tuple):
        yield len(dim_type), cgutils.intp_t(0)
        return
    stop = context.make_array(dim_type)(context, builder, dim).nitems
    rest = builder.and_(stop, stop.type(-_LANES))
    for size, first, last in ((_LANES, stop.type(0), rest), (1, rest, stop)):
        with cgutils.for_range_slice(builder, first, last, stop.type(size)) as (offset, _):
            yield size, offset


@intrinsic
def prefetch(_: Any, array: Any, position: Any) -> Any:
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


class _Vectors:
    """Emits arithmetic on a key's weights as one SIMD vector. Numba does not vectorize such short loops.

    Arrays are contiguous float32, `dim` comes from `as_constant`, and nothing checks bounds.
    """

    def __init__(self, context: Any, builder: Any, size: int, offset: Any) -> None:
        self._context, self._builder, self._offset = context, builder, offset
        self._type = ir.VectorType(ir.FloatType(), size)

    def address(self, array_type: Any, array: Any, start_type: Any, start: Any) -> Any:
        data = self._context.make_array(array_type)(self._context, self._builder, array).data
        first = self._builder.gep(data, [self._context.cast(self._builder, start, start_type, types.intp)])
        return self._builder.bitcast(self._builder.gep(first, [self._offset]), self._type.as_pointer())

    def load(self, address: Any) -> Any:
        return self._builder.load(address, align=4, typ=self._type)

    def store(self, vector: Any, address: Any) -> None:
        self._builder.store(vector, address, align=4)

    def repeat(self, number_type: Any, number: Any) -> Any:
        single = self._context.cast(self._builder, number, number_type, types.float32)
        first = self._builder.insert_element(self._type(ir.Undefined), single, ir.IntType(32)(0))
        return self._builder.shuffle_vector(
            first, first, ir.VectorType(ir.IntType(32), self._type.count)(None)
        )


def _are_flat(*arrays: Any) -> bool:
    return all(array.dtype == types.float32 and array.layout == "C" for array in arrays)


@intrinsic
def add_scaled(_: Any, target: Any, at: Any, source: Any, start: Any, scale: Any, dim: Any) -> Any:
    """`target.flat[at : at + dim] += scale * source.flat[start : start + dim]`"""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        for stretch in stretches(context, builder, dim, values[5]):
            vectors = _Vectors(context, builder, *stretch)
            into = vectors.address(target, values[0], at, values[1])
            added = vectors.load(vectors.address(source, values[2], start, values[3]))
            product = builder.fmul(added, vectors.repeat(scale, values[4]))
            vectors.store(builder.fadd(vectors.load(into), product), into)

    return (
        (types.void(target, at, source, start, scale, dim), generate) if _are_flat(target, source) else None
    )


@intrinsic
def clip(_: Any, target: Any, at: Any, low: Any, high: Any, dim: Any) -> Any:
    """Brings `target.flat[at : at + dim]` within bounds. A NaN stays one."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        for stretch in stretches(context, builder, dim, values[4]):
            vectors = _Vectors(context, builder, *stretch)
            into = vectors.address(target, values[0], at, values[1])
            vector, bounds = vectors.load(into), map(vectors.repeat, (low, high), values[2:4])
            for beyond, bound in zip("<>", bounds, strict=True):
                vector = builder.select(builder.fcmp_ordered(beyond, vector, bound), bound, vector)
            vectors.store(vector, into)

    return (types.void(target, at, low, high, dim), generate) if _are_flat(target) else None
