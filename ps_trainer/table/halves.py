"""Weights as float16, rounded up or down at random so that small updates count on average.

Numba and some CPUs lack float16, so the kernels take the bits as uint16, and convert a key's weights as
one vector of integers. They do no arithmetic on subnormal floats, which a job flushes to zero.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types

from ps_trainer.config.embedding import FLOAT16_MAX
from ps_trainer.kernels import intrinsic, kernel
from ps_trainer.table.intrinsics import AHEAD, prefetch, stretches
from ps_trainer.table.keys import GOLDEN, mix

_DROPPED_BITS = 13  # of a float32's fraction
_BIAS = (127 - 15) << 23  # the difference of the two exponents' biases, in its place in a float32
_LEAST_NORMAL, _INFINITY, _NAN = 0x400, 0x7C00, 0x7E00
_SUBNORMAL_STEP = 2.0**-24
_SPREAD = 0x9E3779B9


def to_nearest(weights: np.ndarray) -> np.ndarray:
    if weights.dtype == np.float16:
        return weights
    return weights.clip(-FLOAT16_MAX, FLOAT16_MAX).astype(np.float16)


def _vectors(lanes: int) -> list[Any]:
    """The types of a key's weights as float16's bits, as float32's bits, and as float32."""
    return [ir.VectorType(each, lanes) for each in (ir.IntType(16), ir.IntType(32), ir.FloatType())]


def _address(context: Any, builder: Any, array_type: Any, array: Any, vector: Any, offset: Any) -> Any:
    data = context.make_array(array_type)(context, builder, array).data
    return builder.bitcast(builder.gep(data, [offset]), vector.as_pointer())


@intrinsic
def _widen_key(_: Any, halves: Any, weights: Any, dim: Any) -> Any:
    def generate(context: Any, b: Any, signature: Any, values: Any) -> None:
        for lanes, offset in stretches(context, b, dim, values[2]):
            short, whole, real = _vectors(lanes)
            half = b.zext(
                b.load(_address(context, b, halves, values[0], short, offset), align=1, typ=short), whole
            )
            size = b.and_(half, whole(0x7FFF))
            bias = b.select(b.icmp_signed("<", size, whole(_INFINITY)), whole(_BIAS), whole(2 * _BIAS))
            normal = b.add(b.shl(size, whole(_DROPPED_BITS)), bias)
            subnormal = b.bitcast(b.fmul(b.sitofp(size, real), real(_SUBNORMAL_STEP)), whole)
            bits = b.select(b.icmp_signed("<", size, whole(_LEAST_NORMAL)), subnormal, normal)
            sign = b.shl(b.xor(half, size), whole(16))
            b.store(b.or_(bits, sign), _address(context, b, weights, values[1], whole, offset), align=4)

    return types.void(halves, weights, dim), generate


@intrinsic
def _round_key(_: Any, halves: Any, weights: Any, random: Any, dim: Any) -> Any:
    """Rounds stochastically, by adding noise to the dropped bits. A weight out of range becomes NaN."""

    def generate(context: Any, b: Any, signature: Any, values: Any) -> None:
        for lanes, offset in stretches(context, b, dim, values[3]):
            short, whole, real = _vectors(lanes)
            bits = b.load(_address(context, b, weights, values[1], whole, offset), align=4, typ=whole)
            size = b.and_(bits, whole(0x7FFFFFFF))
            normal = b.sub(size, whole(_BIAS))
            subnormal = b.fptosi(
                b.fmul(b.bitcast(size, real), real(2**_DROPPED_BITS / _SUBNORMAL_STEP)), whole
            )
            fine = b.select(
                b.icmp_signed("<", normal, whole(_LEAST_NORMAL << _DROPPED_BITS)), subnormal, normal
            )
            own_random = b.add(values[2], b.mul(b.trunc(offset, ir.IntType(32)), ir.IntType(32)(_SPREAD)))
            seed = b.insert_element(whole(None), own_random, ir.IntType(32)(0))
            odd_factors = whole([pow(_SPREAD, lane, 2**32) for lane in range(lanes)])
            chances = b.mul(b.shuffle_vector(seed, seed, whole(None)), odd_factors)
            half = b.lshr(b.add(fine, b.lshr(chances, whole(32 - _DROPPED_BITS))), whole(_DROPPED_BITS))
            half = b.select(b.icmp_signed("<", half, whole(_INFINITY)), half, whole(_NAN))
            signed = b.or_(half, b.lshr(b.xor(bits, size), whole(16)))
            b.store(b.trunc(signed, short), _address(context, b, halves, values[0], short, offset), align=1)

    return types.void(halves, weights, types.uint32, dim), generate


@kernel
def widen(
    halves: np.ndarray,
    state: np.ndarray,
    rows: np.ndarray,
    absent: np.ndarray,
    dim: tuple[int, ...],
    values: np.ndarray,
) -> None:
    """Fills `values` with the rows' weights, and their state if it has room. An absent key gets `absent`."""
    for i in range(len(rows)):
        prefetch(halves, rows[min(i + AHEAD, len(rows) - 1)])
        if rows[i] < 0:
            for j in range(values.shape[1]):
                values[i, j] = absent[j]
            continue
        row = np.uint64(rows[i])
        _widen_key(halves[row], values[i], dim)
        for j in range(values.shape[1] - len(dim)):
            values[i, len(dim) + j] = state[row, j]


@kernel
def narrow(
    halves: np.ndarray,
    state: np.ndarray,
    ids: np.ndarray,
    shows: np.ndarray,
    rows: np.ndarray,
    dim: tuple[int, ...],
    values: np.ndarray,
) -> None:
    """Stores weights and state. The rounding follows from a key's id, its shows and its new weights.

    The result is therefore the same after a restart, and on any number of servers and threads.
    """
    for i in range(len(rows)):
        prefetch(halves, rows[min(i + AHEAD, len(rows) - 1)])
        if rows[i] < 0:
            continue
        row = np.uint64(rows[i])
        random = mix(ids[row]) ^ np.float64(shows[row]).view(np.uint64)
        for j in range(len(dim)):  # the weights are mixed in because a later phase does not change the shows
            random = random * GOLDEN + np.uint64(np.float32(values[i, j]).view(np.uint32))
        _round_key(halves[row], values[i], np.uint32(mix(random)), dim)
        for j in range(state.shape[1]):
            state[row, j] = values[i, len(dim) + j]
