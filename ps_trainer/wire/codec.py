"""A message as one flat packet: a header, the bytes of its arrays, and all the rest as MessagePack.

The header names the message's type, and the annotations of that type say what is built from the rest. So a
packet can only become a message, and a field's value must be of the type that the field declares.
"""

import struct
from collections.abc import Callable
from typing import Any

import numpy as np
from msgspec import msgpack

from ps_trainer.errors import Failure
from ps_trainer.wire import messages

TAG = struct.Struct("<Q")
"""A packet starts with room for this number, which its transport may use."""

# The tag, the generation, where the MessagePack starts, the type, and whether the strings are escaped.
_HEADER = struct.Struct("<8xQQH?5x")
_ALIGNMENT = 8

_DTYPES = [np.dtype(f"<{name}") for name in "b1 i1 i2 i4 i8 u1 u2 u4 u8 f2 f4 f8".split()]  # noqa: SIM905
_DTYPE_NUMBERS = {dtype: number for number, dtype in enumerate(_DTYPES)}

_RECORDS = [each for each in vars(messages).values() if isinstance(each, type) and issubclass(each, tuple)]
_SINGLE: list[Any] = [type(None), bool, int, float, str, bytes, np.ndarray, *_RECORDS]
TYPES: list[Any] = [*_SINGLE, *(list[each] for each in _SINGLE)]  # type: ignore[valid-type]
"""The types that a message may have. The header holds an index into this list."""
_TYPE_NUMBERS = {each: number for number, each in enumerate(TYPES)}


class MalformedPacket(Failure):
    """A packet cannot be decoded."""


def encode(message: object, generation: int = 0) -> np.ndarray:
    """Copies every array, so the sender may change them at once."""
    try:
        return _encode(message, generation, escaped=False)
    except UnicodeEncodeError:  # MessagePack refuses the surrogates in a file name that is not UTF-8
        return _encode(_with_strings(message, _escape), generation, escaped=True)


def _encode(message: Any, generation: int, *, escaped: bool) -> np.ndarray:
    parts: list[Any] = [b""]
    end = _HEADER.size

    def set_aside(array: Any) -> Any:
        nonlocal end
        if not isinstance(array, np.ndarray):
            if isinstance(array, np.generic):
                return array.item()
            raise TypeError(f"a message cannot hold a {type(array).__name__}")
        if (dtype := _DTYPE_NUMBERS.get(array.dtype)) is None:
            raise TypeError(f"a message cannot hold an array of {array.dtype}")
        parts.append(array.ravel())
        end += array.nbytes
        if padding := -end % _ALIGNMENT:
            parts.append(bytes(padding))
            end += padding
        return dtype, array.shape

    kind: Any = type(message)
    if kind is list:
        kind = list[type(message[0] if message else None)]  # type: ignore[misc]
    if (number := _TYPE_NUMBERS.get(kind)) is None:
        raise TypeError(f"{kind} is no message; add a NamedTuple for it to {messages.__name__}")
    parts.append(msgpack.encode(message, enc_hook=set_aside))
    parts[0] = _HEADER.pack(generation, end, number, escaped)
    return np.frombuffer(bytearray().join(parts), np.uint8)


def decode(packet: np.ndarray) -> tuple[Any, int]:
    """The message and its generation. Its arrays are views of `packet` if that is writable and aligned."""
    end = _HEADER.size

    def view(_: type, description: Any) -> np.ndarray:
        nonlocal end
        dtype, shape = description
        array = np.ndarray(shape, _DTYPES[dtype], packet, end)  # refuses one that goes beyond the packet
        end += array.nbytes + -array.nbytes % _ALIGNMENT
        return array

    try:
        generation, rest, kind, escaped = _HEADER.unpack_from(packet.data)
        if not np.frombuffer(packet, np.uint64, 1).flags.behaved:
            packet = packet.copy()
        message = msgpack.decode(packet.data[rest:], type=TYPES[kind], dec_hook=view)
        return _with_strings(message, _unescape) if escaped else message, generation
    except (ValueError, TypeError, IndexError, OverflowError, RecursionError, struct.error) as error:
        raise MalformedPacket(f"a packet of {len(packet)} bytes is no message: {error}") from None


def _escape(text: str) -> str:
    return text.encode("utf-8", "surrogatepass").decode("latin-1")


def _unescape(text: str) -> str:
    return text.encode("latin-1").decode("utf-8", "surrogatepass")


def _with_strings(value: Any, change: Callable[[str], str]) -> Any:
    """A copy in which every string is changed."""
    if isinstance(value, str):
        return change(value)
    if isinstance(value, dict):
        return dict(_with_strings(item, change) for item in value.items())
    if isinstance(value, list | tuple):
        return getattr(value, "_make", type(value))(_with_strings(item, change) for item in value)
    return value
