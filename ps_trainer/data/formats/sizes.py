"""Measures what the rows of an Arrow table will take as cells, without unpacking them.

A dictionary holds a value once however many rows repeat it, so the size of an array says little.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ps_trainer.data.cells.block import MAX_LINE_BYTES

VALUE_BYTES = 8  # the size counted for each value, in addition to its text
_TEXTS = (pa.StringArray, pa.LargeStringArray, pa.BinaryArray, pa.LargeBinaryArray)


def steps(arrays: Sequence[pa.Array], most_rows: int) -> Iterator[tuple[int, int, bool]]:
    """Cuts rows into ranges of at most MAX_LINE_BYTES. The flag marks a single row that exceeds that."""
    for first in range(0, rows := len(arrays[0]), most_rows):
        part = arrays if rows <= most_rows else [array.slice(first, most_rows) for array in arrays]
        if sum(map(_most_bytes, part)) <= MAX_LINE_BYTES:
            yield first, first + len(part[0]), False
            continue
        ends, start = running_total(sum(map(row_bytes, part))), 0
        while start < len(part[0]):
            stop = int(np.searchsorted(ends, ends[start] + MAX_LINE_BYTES, "right")) - 1
            yield first + start, first + max(stop, start + 1), stop == start
            start = max(stop, start + 1)


def row_bytes(array: pa.Array) -> np.ndarray:
    if isinstance(array, pa.DictionaryArray):
        sizes = np.append(row_bytes(array.dictionary), 0)
        return sizes[array.indices.cast(pa.int64()).fill_null(-1).to_numpy()]
    if isinstance(array, pa.MapArray):
        return np.diff(running_total(row_bytes(array.values))[array.offsets.to_numpy()])
    if is_list(array):
        starts = running_total(pc.list_value_length(array).fill_null(0).to_numpy())
        if pa.types.is_primitive(array.type.value_type):
            return VALUE_BYTES * np.diff(starts)
        return np.diff(running_total(row_bytes(array.flatten()))[starts])
    if isinstance(array, pa.StructArray):
        return sum(map(row_bytes, array.flatten()), np.zeros(len(array), np.int64))
    if isinstance(array, _TEXTS):
        return pc.binary_length(array).fill_null(0).to_numpy() + np.int64(VALUE_BYTES)
    return np.full(len(array), max(array.nbytes // max(len(array), 1), VALUE_BYTES))


def _most_bytes(array: pa.Array) -> int:
    """A quick upper bound on the sum of `row_bytes`."""
    if isinstance(array, pa.DictionaryArray):
        return len(array) * int(row_bytes(array.dictionary).max(initial=0))
    if is_list(array):
        return _most_bytes(array.values)
    if isinstance(array, pa.StructArray):
        return sum(map(_most_bytes, array.flatten()))
    return VALUE_BYTES * len(array) + (0 if isinstance(array, pa.NumericArray) else array.nbytes)


def is_list(array: pa.Array) -> bool:
    return hasattr(array, "value_lengths") or isinstance(array, pa.FixedSizeListArray)


def running_total(sizes: Any) -> np.ndarray:
    """Returns the cumulative sums of the sizes, starting with 0."""
    return np.concatenate([[0], np.cumsum(sizes, dtype=np.int64)])
