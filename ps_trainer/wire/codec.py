"""A message as one flat buffer, since RPC charges by the tensor; and the allow-list for reading one."""

import io
import pickle
from collections.abc import Callable, Iterable
from itertools import accumulate
from typing import Any

import numpy as np

from ps_trainer.store.snapshot import FileInfo
from ps_trainer.wire import messages

_ALIGNMENT = 8


def allowing(allowed: Iterable[Callable[..., Any]]) -> type[pickle.Unpickler]:
    """An unpickler that builds plain values, and refers to nothing but `allowed`."""
    by_name = {(each.__module__, each.__qualname__): each for each in allowed}

    class Unpickler(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            if (module, name) not in by_name:
                raise pickle.UnpicklingError(f"{module}.{name} is not allowed in a message")
            return by_name[module, name]

    return Unpickler


def _array(buffer: Any, dtype: str, shape: tuple[int, ...]) -> np.ndarray:
    return np.frombuffer(buffer, dtype).reshape(shape)  # refuses dtypes that hold objects


def _reduce_array(array: np.ndarray) -> Any:
    return _array, (pickle.PickleBuffer(array.ravel().data), array.dtype.str, array.shape)


class _Pickler(pickle.Pickler):
    dispatch_table = {np.ndarray: _reduce_array}  # noqa: RUF012


_MESSAGES = [each for each in vars(messages).values() if isinstance(each, type) and issubclass(each, tuple)]
_Unpickler = allowing([_array, FileInfo, *_MESSAGES])


def _starts(sizes: list[int]) -> list[int]:
    """Where each part starts, after a table of the parts' count and sizes; and where the last one ends."""
    padded = (size + -size % _ALIGNMENT for size in sizes)
    return list(accumulate(padded, initial=8 * (len(sizes) + 1)))


def encode(message: object) -> np.ndarray:
    """Copies every array, so the sender may change them at once."""
    skeleton, arrays = io.BytesIO(), list[pickle.PickleBuffer]()
    _Pickler(skeleton, protocol=5, buffer_callback=arrays.append).dump(message)
    parts = [skeleton.getbuffer(), *(array.raw() for array in arrays)]
    sizes = [len(part) for part in parts]
    starts = _starts(sizes)
    packet = np.empty(starts[-1], np.uint8)
    packet[: starts[0]].view(np.int64)[:] = [len(sizes), *sizes]
    view = packet.data
    for start, part in zip(starts, parts, strict=False):
        view[start : start + len(part)] = part
    return packet


def decode(packet: np.ndarray) -> Any:
    """The message's arrays are views of `packet`."""
    view = packet.data
    table = view.cast("q")
    sizes = table[1 : table[0] + 1].tolist()
    skeleton, *arrays = (view[at : at + size] for at, size in zip(_starts(sizes), sizes, strict=False))
    return _Unpickler(io.BytesIO(skeleton), buffers=arrays).load()
