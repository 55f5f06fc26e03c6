"""The machine operations that the parsers need and Numba lacks.

Loads are up to PADDING bytes wide, so every text has that many spare bytes before it and after it.
"""

from functools import reduce
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from ps_trainer.kernels import intrinsic

# To a type checker, Numba's integers are not ints.
int64: Any = numba.int64
uint64: Any = numba.uint64

PADDING = 32
_BYTE, _WORD = ir.IntType(8), ir.IntType(64)
_BYTES, _MASK = ir.VectorType(_BYTE, PADDING), ir.IntType(PADDING)


def padded(content: bytes) -> np.ndarray:
    """Copies bytes into a text that a kernel can read. The content starts at PADDING."""
    return np.frombuffer(bytearray(bytes(PADDING) + content + bytes(PADDING)), np.uint8)


@intrinsic
def out_of_line(typing: Any) -> Any:
    """Keeps the function that calls it from being inlined, where it would crowd the registers of a loop."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        builder.function.attributes.add("noinline")
        return context.get_dummy_value()

    return types.none(), generate


def _load(context: Any, builder: Any, array_type: Any, arguments: Any, kind: ir.Type, size: int) -> Any:
    text, at = context.make_array(array_type)(context, builder, arguments[0]), arguments[1]
    if context.enable_boundscheck:
        for place in at, builder.add(at, _WORD(size - 1)):
            cgutils.do_boundscheck(context, builder, place, text.nitems)
    return builder.load(builder.bitcast(builder.gep(text.data, [at]), kind.as_pointer()), align=1)


def _vector(bits: int, value: int) -> ir.Constant:
    """Makes a constant of PADDING bytes, in lanes of `bits` bits that all hold `value`."""
    lanes = 8 * PADDING // bits
    return ir.VectorType(ir.IntType(bits), lanes)([value] * lanes)


def _repeat(builder: Any, value: Any) -> Any:
    lane = builder.insert_element(_BYTES(None), builder.trunc(value, _BYTE), _WORD(0))
    return builder.shuffle_vector(lane, lane, ir.VectorType(ir.IntType(32), PADDING)(None))


def _first_true(builder: Any, flags: Any) -> Any:
    return builder.zext(builder.cttz(builder.bitcast(flags, _MASK), cgutils.false_bit), _WORD)


@intrinsic
def byte(typing: Any, text: Any, at: Any) -> Any:
    """Reads `text[at]` without Numba's test for a negative index."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.zext(_load(context, builder, text, arguments, _BYTE, 1), _WORD)

    return types.int64(text, types.int64), generate


@intrinsic
def word(typing: Any, text: Any, at: Any) -> Any:
    """Reads eight bytes as one little-endian number."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return _load(context, builder, text, arguments, _WORD, 8)

    return types.uint64(text, types.int64), generate


@intrinsic
def distance(typing: Any, text: Any, at: Any, wanted: Any) -> Any:
    """Counts the bytes from `at` to the first of the wanted bytes, up to a limit of PADDING."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        block = _load(context, builder, text, arguments, _BYTES, PADDING)
        values = cgutils.unpack_tuple(builder, arguments[2])
        matches = [builder.icmp_unsigned("==", block, _repeat(builder, value)) for value in values]
        return _first_true(builder, reduce(builder.or_, matches))

    return types.int64(text, types.int64, wanted), generate


@intrinsic
def distance_to_blank(typing: Any, text: Any, at: Any) -> Any:
    """Counts the bytes from `at` to the first space or control character, up to a limit of PADDING."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        block = _load(context, builder, text, arguments, _BYTES, PADDING)
        return _first_true(builder, builder.icmp_unsigned("<=", block, _vector(8, ord(" "))))

    return types.int64(text, types.int64), generate


@intrinsic
def digit_groups(typing: Any, text: Any, stop: Any, size: Any, after_gap: Any) -> Any:
    """Reads the 1 to 24 digits that end at `stop`, all at once, as three numbers of eight digits each.

    One byte, a decimal point, is passed over before the last `after_gap` of them.
    The fourth result is zero if they are all digits.
    """

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        array, stop, size, after_gap = arguments
        block, shifted = (
            _load(context, builder, text, (array, builder.sub(stop, _WORD(back))), _BYTES, PADDING)
            for back in (PADDING, PADDING + 1)
        )
        from_end = _BYTES(list(reversed(range(PADDING))))
        block = builder.select(
            builder.icmp_signed("<", from_end, _repeat(builder, after_gap)), block, shifted
        )
        is_inside = builder.icmp_signed("<", from_end, _repeat(builder, size))
        lanes = builder.select(is_inside, builder.sub(block, _vector(8, ord("0"))), _BYTES(None))
        wrong = builder.zext(builder.bitcast(builder.icmp_unsigned(">", lanes, _vector(8, 9)), _MASK), _WORD)
        for bits, scale in (16, 10), (32, 100), (64, 10_000):  # a lane's earlier half is its lower one
            lanes = builder.bitcast(lanes, _vector(bits, 0).type)
            earlier = builder.and_(lanes, _vector(bits, 2 ** (bits // 2) - 1))
            later = builder.lshr(lanes, _vector(bits, bits // 2))
            lanes = builder.add(builder.mul(earlier, _vector(bits, scale)), later)
        groups = [builder.extract_element(lanes, _WORD(lane)) for lane in (1, 2, 3)]
        return context.make_tuple(builder, signature.return_type, [*groups, wrong])

    return types.UniTuple(types.uint64, 4)(text, types.int64, types.int64, types.int64), generate


@intrinsic
def fma(typing: Any, a: Any, b: Any, c: Any) -> Any:
    """Computes `a * b + c` with a single rounding."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.fma(*arguments)

    return types.float64(types.float64, types.float64, types.float64), generate
