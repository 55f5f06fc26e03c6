"""Turns Arrow tables into cells, for Parquet, `data.reader` and the predictor, and kept cells into Arrow."""

from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ps_trainer.data.cells.block import (
    CELL,
    FLOAT,
    ROUNDED,
    ROW,
    SIGNED,
    TEXT,
    UNSIGNED,
    UNUSED,
    Block,
    Fault,
    bad_row,
)
from ps_trainer.data.cells.ids import AS_TEXT, BY_VALUE
from ps_trainer.data.cells.intrinsics import PADDING
from ps_trainer.data.features.columns import Columns
from ps_trainer.data.formats.sizes import is_list, running_total, steps
from ps_trainer.errors import UserError
from ps_trainer.kernels import kernel

_ARRAYS, _NOT_COLUMNS = (pa.Array, pa.ChunkedArray), (str, bytes, dict)
_MARGIN = np.zeros(PADDING, np.uint8)


def blocks(tables: Iterable[Any], columns: Columns, place: str, first_row: int = 1) -> Iterator[Block]:
    """Reads Arrow batches or tables, pandas frames, or dicts of columns."""
    for table in tables:
        arrays = _select(table, columns, place)
        for start, stop, is_too_large in steps(arrays, columns.block_rows):
            if is_too_large:
                yield bad_row(Fault.LONG_LINE, partial(int, first_row + start))
                continue
            part = arrays if stop - start == len(arrays[0]) else [array[start:stop] for array in arrays]
            yield _to_block([_plain(array) for array in part], columns, place, first_row + start)
        first_row += len(arrays[0])


def column_names(table: Any, place: str) -> list[Any]:
    if not isinstance(table, Mapping) and not hasattr(table, "columns"):
        raise UserError(
            f"{place}: got {type(table).__name__}; give an Arrow table, a pandas frame or a dict of columns"
        )
    return list(table.column_names if isinstance(table, pa.Table | pa.RecordBatch) else table.keys())


def _select(table: Any, columns: Columns, place: str) -> list[pa.Array]:
    """Picks the wanted columns, in the order of `columns.names`."""
    names = column_names(table, place)
    found = columns.find([str(name) for name in names], place)
    keys = {column: name for column, name in zip(found.tolist(), names, strict=True) if column != UNUSED}
    arrays = [
        _to_array(table[keys[column]], name, place)
        if column in keys
        else pa.repeat(pa.scalar(columns.folders[name], pa.string()), _length(table))
        for column, name in enumerate(columns.names)
    ]
    for name, array in zip(columns.names, arrays, strict=True):
        if len(array) != len(arrays[0]):
            raise UserError(
                f'{place}: column "{name}" has {len(array)} rows, '
                f'but "{columns.names[0]}" has {len(arrays[0])}'
            )
    return arrays


def _length(table: Any) -> int:
    return len(next(iter(table.values()), ()) if isinstance(table, Mapping) else table)


def _to_array(values: Any, name: str, place: str) -> pa.Array:
    if isinstance(values, _NOT_COLUMNS) or not hasattr(values, "__len__"):
        raise UserError(f'{place}: column "{name}" must be a list, with one value for each row')
    if isinstance(values, np.ndarray) and values.ndim == 2 and values.shape[1]:
        return pa.FixedSizeListArray.from_arrays(pa.array(values.ravel()), values.shape[1])
    try:
        array = values if isinstance(values, _ARRAYS) else pa.array(values)
    except (pa.ArrowException, OverflowError, ValueError):  # mixed types, ids past 2^63, NaT or broken text
        is_missing = values.isna() if hasattr(values, "isna") else [value is None for value in values]
        texts = [[] if missing else _texts(value) for value, missing in zip(values, is_missing, strict=True)]
        array = pa.array(texts, pa.list_(pa.binary()))
    return array.combine_chunks() if isinstance(array, pa.ChunkedArray) else array


def _texts(value: Any) -> list[bytes]:
    """A missing value is an empty text, which keeps its place in a list."""
    if isinstance(value, list | tuple | np.ndarray):
        return [text for item in value for text in _texts(item)]
    is_nan = isinstance(value, float | np.floating) and value != value
    if value is None or is_nan or type(value).__name__ in ("NAType", "NaTType"):  # pandas may be absent
        return [b""]
    if isinstance(value, float | np.floating) and value.is_integer():
        return [b"%.1f" % value]
    if isinstance(value, bool | np.bool_):
        return [b"true" if value else b"false"]
    return [value if isinstance(value, bytes) else str(value).encode(errors="surrogatepass")]


class _BlockText:
    """Gathers the bytes of all columns, end to end, into the text of a block."""

    def __init__(self) -> None:
        self.parts: list[np.ndarray] = [_MARGIN]
        self.size = PADDING

    def add_numbers(self, numbers: np.ndarray, kind: int) -> np.ndarray:
        return self._add(np.ascontiguousarray(numbers).view(np.uint8), 8 * np.arange(len(numbers) + 1), kind)

    def add_texts(self, array: pa.Array) -> np.ndarray:
        array = array.cast(pa.large_binary())
        _, offsets, content = array.buffers()
        edges = np.frombuffer(offsets, np.int64)[array.offset : array.offset + len(array) + 1]
        text = np.frombuffer(content or b"", np.uint8)[edges[0] : edges[-1]]
        return self._add(text, edges - edges[0], TEXT)

    def _add(self, content: np.ndarray, edges: np.ndarray, kind: int) -> np.ndarray:
        cells = np.empty(len(edges) - 1, CELL)
        cells["start"], cells["stop"], cells["kind"] = edges[:-1] + self.size, edges[1:] + self.size, kind
        self.parts.append(content)
        self.size += len(content)
        return cells


def _to_block(arrays: list[pa.Array], columns: Columns, place: str, first_row: int) -> Block:
    text, rows = _BlockText(), np.zeros(len(arrays[0]), ROW)
    values, offsets = [], np.zeros((len(arrays), len(rows) + 1), np.int64)
    count = 0
    for (kind, as_ids, is_text), members in _alike(arrays, columns).items():
        try:
            flat, starts = _flatten(pa.concat_arrays([arrays[index] for index in members]))
            values.append(_to_cells(flat, text, as_ids, is_text).view(np.uint8))
        except pa.ArrowException:
            raise UserError(
                f'{place}: column "{columns.names[members[0]]}" is of type {kind}; '
                "store numbers, text, or lists of them"
            ) from None
        offsets[members, :-1] = starts[:-1].reshape(len(members), -1) + count
        offsets[members, -1] = starts[len(rows) :: len(rows)] + count
        count += len(flat)
    cells = np.empty(count, CELL)
    _interleave(np.concatenate(values).view(CELL), offsets, cells, rows)
    keep = {name: arrays[columns.index[name]] for name in columns.data.keep}
    content = np.concatenate([*text.parts, _MARGIN])
    return Block(content, cells, rows, lambda: first_row, keep=pa.table(keep) if keep else None)


def _alike(arrays: list[pa.Array], columns: Columns) -> dict[tuple[pa.DataType, bool, bool], list[int]]:
    """Groups columns by type. Each group is handled as one array, since calls dominate for few rows."""
    groups: dict[tuple[pa.DataType, bool, bool], list[int]] = {}
    for index, (place, field, rule) in enumerate(columns.table[["place", "field", "rule"]].tolist()):
        if place != UNUSED or field != UNUSED:
            key = arrays[index].type, field != UNUSED, rule == BY_VALUE + AS_TEXT
            groups.setdefault(key, []).append(index)
    return groups


def _plain(array: pa.Array) -> pa.Array:
    return array.dictionary_decode() if isinstance(array, pa.DictionaryArray) else array


def _flatten(array: pa.Array) -> tuple[pa.Array, np.ndarray]:
    """Returns an array's values, and the offset at which each row's values start.

    A row that is null has no values, but a null within a list is one.
    """
    array, offsets = _plain(array), np.arange(len(array) + 1)
    if array.null_count and not is_list(array):
        return array.drop_null(), running_total(array.is_valid().to_numpy(zero_copy_only=False))
    while is_list(array):
        offsets = running_total(pc.list_value_length(array).fill_null(0).to_numpy())[offsets]
        array = _plain(array.flatten())
    return array, offsets


def _to_cells(array: pa.Array, text: _BlockText, as_ids: bool, is_text: bool) -> np.ndarray:
    """With `is_text` a fraction stays a float, which is refused, since its spelling is lost."""
    if not len(array):
        return np.empty(0, CELL)
    if array.null_count and not as_ids and isinstance(array, pa.NumericArray):
        array = array.cast(pa.float64(), safe=False).fill_null(np.nan)
    if array.null_count:  # any other null becomes an empty text
        cells = np.zeros(len(array), CELL)
        cells["start"] = cells["stop"] = PADDING
        is_valid = array.is_valid().to_numpy(zero_copy_only=False)
        cells[is_valid] = _to_cells(array.drop_null(), text, as_ids, is_text)
        return cells
    if pa.types.is_signed_integer(array.type):
        return text.add_numbers(array.to_numpy().astype(np.int64, copy=False), SIGNED)
    if pa.types.is_unsigned_integer(array.type):
        return text.add_numbers(array.to_numpy().astype(np.uint64, copy=False), UNSIGNED)
    if not pa.types.is_floating(array.type):
        return text.add_texts(as_text(array))
    numbers = array.to_numpy().astype(np.float64, copy=False)
    cells = text.add_numbers(numbers, FLOAT)
    if as_ids and array.type != pa.float64():
        cells["kind"][np.abs(numbers) >= exact_up_to(array.type)] = ROUNDED
    if as_ids and not is_text and len(fractions := np.flatnonzero(np.floor(numbers) < numbers)):
        cells[fractions] = text.add_texts(array.take(fractions).cast(pa.string()))  # as a text file has them
    return cells


def exact_up_to(kind: pa.DataType) -> int:
    """The size from which a float type can no longer represent every integer."""
    return 2 ** (np.finfo(f"f{kind.byte_width}").nmant + 1)


def as_text(array: pa.Array) -> pa.Array:
    if isinstance(array, pa.StringArray | pa.LargeStringArray | pa.BinaryArray | pa.LargeBinaryArray):
        return array
    if pa.types.is_timestamp(array.type):  # drop trailing zeros, which depend on the stored unit
        return pc.replace_substring_regex(array.cast(pa.string()), r"(\.\d*[1-9])0*|\.0+", r"\1")
    if pa.types.is_decimal(array.type):  # with zeros after its point, a large id would pass for a float
        return pc.replace_substring_regex(array.cast(pa.string()), r"\.0+$", "")
    return array.cast(pa.binary() if pa.types.is_fixed_size_binary(array.type) else pa.string())


def as_lists_of_text(array: pa.Array) -> list[list[str]]:
    """Lists each row's values as text. In a column of a type that cannot be read, every list is empty."""
    try:
        flat, offsets = _flatten(array)
        contents = as_text(flat).cast(pa.binary()).to_pylist()
        texts = [(text or b"").decode(errors="replace") for text in contents]
    except pa.ArrowException:
        return [[] for _ in array]
    return [texts[start:stop] for start, stop in pairwise(offsets)]


@kernel
def _interleave(values: np.ndarray, offsets: np.ndarray, cells: np.ndarray, rows: np.ndarray) -> None:
    """Reorders cells from column by column to row by row."""
    count = 0
    for row in range(len(rows)):
        for column in range(len(offsets)):
            for index in range(offsets[column, row], offsets[column, row + 1]):
                value, cell = values[np.uintp(index)], cells[np.uintp(count)]
                cell.start, cell.stop, cell.column, cell.kind = value.start, value.stop, column, value.kind
                count += 1
        rows[row].cells_stop = count


def kept_columns(block: Block, columns: Columns) -> pa.Table:
    """Returns the columns of `data.keep` for a block's good rows. A text file gives them as text."""
    good = np.flatnonzero(block.rows["fault"] == Fault.NONE)
    if block.keep is not None:
        return block.keep if len(good) == len(block.rows) else block.keep.take(good)
    return pa.table({name: kept_text(block, columns.index[name], good) for name in columns.data.keep})


def kept_lists(block: Block, column: int) -> pa.Array:
    """Returns one column of a text file's rows as lists of bytes. An empty cell is null."""
    own = np.flatnonzero(block.cells["column"] == column)
    starts, stops = (block.cells[edge][own].astype(np.int64) for edge in ("start", "stop"))
    offsets = running_total(stops - starts)
    content = block.text[np.repeat(starts - offsets[:-1], stops - starts) + np.arange(offsets[-1])]
    buffers = [None, pa.py_buffer(offsets), pa.py_buffer(content)]
    values = pa.Array.from_buffers(pa.large_binary(), len(own), buffers).cast(pa.binary())
    row_starts = np.searchsorted(own, np.concatenate([[0], block.rows["cells_stop"]])).astype(np.int32)
    return pa.ListArray.from_arrays(row_starts, values, mask=pa.array(np.diff(row_starts) == 0))


def kept_text(block: Block, column: int, good: np.ndarray) -> pa.Array:
    """Returns one column of the good rows as text. Values are joined by spaces; an empty cell is null."""
    joined = pc.binary_join(kept_lists(block, column).take(good), b" ")
    try:
        return joined.cast(pa.string())
    except pa.ArrowInvalid:
        return pa.array([text and text.decode(errors="replace") for text in joined.to_pylist()], pa.string())
