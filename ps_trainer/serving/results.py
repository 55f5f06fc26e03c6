"""Streams a command's result into one Parquet or CSV file, which appears only once it is whole."""

import os
from collections.abc import Iterable
from contextlib import suppress
from itertools import chain, islice

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv, parquet

from ps_trainer.errors import UserError
from ps_trainer.storage import redact
from ps_trainer.store.output import Output

PART_ROWS = 4096
_PARTS_PER_ROW_GROUP = 32
_FORMULA, _NUMBER = r"^(\s*[-+=@]|[\t\r])", r"^ *[-+]?(\d+[.,]?\d*|\.\d+)([eE][-+]?\d+)? *$"


class ResultFile:
    def __init__(self, path: str) -> None:
        folder, self._name = os.path.split(path)
        self._output = Output(folder or ".")
        self._is_csv = self._name.lower().endswith(".csv")
        if not self._is_csv and not self._name.lower().endswith((".parquet", ".pq")):
            raise UserError(f"--out {redact(path)}: the name must end in .parquet or .csv")

    def write(self, parts: Iterable[pa.Table], empty: pa.Table) -> int:
        """Returns the number of rows. The first part sets the columns' types, or `empty` if there is none."""
        prepared = (_flattened(part) if self._is_csv else part for part in parts)
        first = next(prepared, _flattened(empty) if self._is_csv else empty)
        writer_type = csv.CSVWriter if self._is_csv else parquet.ParquetWriter
        conformed, count = (_conformed(part, first.schema) for part in chain([first], prepared)), 0
        with self._output.open_write(self._name) as file, writer_type(file, first.schema) as writer:
            while group := list(islice(conformed, _PARTS_PER_ROW_GROUP)):
                writer.write_table(pa.concat_tables(group))
                count += sum(map(len, group))
        return count


def as_lists(vectors: np.ndarray) -> pa.Array:
    offsets = np.arange(len(vectors) + 1, dtype=np.int32) * vectors.shape[1]
    return pa.ListArray.from_arrays(offsets, vectors.ravel())


def _flattened(table: pa.Table) -> pa.Table:
    names = _without_formulas(pa.array(table.column_names)).to_pylist()
    return pa.table(list(map(_as_cells, table.columns, table.column_names)), names)


def _as_cells(values: pa.ChunkedArray, name: str) -> pa.ChunkedArray:
    """CSV has no lists, so their items are joined by spaces. Numbers, and lists of them, stay as they are."""
    is_list = pa.types.is_nested(values.type)
    kind = getattr(values.type, "value_type", values.type)
    may_be_text = not pa.types.is_primitive(kind) and not pa.types.is_decimal(kind)
    try:
        if is_list:
            values = pc.binary_join(values.cast(pa.list_(pa.string())), " ")
        return _without_formulas(values.cast(pa.string())) if may_be_text else values
    except pa.ArrowException:
        problem = "is too nested for CSV" if is_list else "holds bytes that are not text"
        raise UserError(f'column "{name}" {problem}; write Parquet') from None


def _without_formulas(texts: pa.ChunkedArray) -> pa.ChunkedArray:
    """Puts an apostrophe before each text that a spreadsheet would run."""
    marked = pc.replace_substring_regex(texts, _FORMULA, r"'\0")
    return pc.if_else(pc.match_substring_regex(texts, _NUMBER), texts, marked)


def _conformed(table: pa.Table, schema: pa.Schema) -> pa.Table:
    for number, column in enumerate(schema):
        if table[number].type != column.type:
            table = table.set_column(number, column, _cast_exactly(table[number], column))
    return table


def _cast_exactly(values: pa.ChunkedArray, column: pa.Field) -> pa.ChunkedArray:
    with suppress(pa.ArrowException):
        cast = values.cast(column.type)
        if cast.cast(values.type).equals(values):  # a lossy cast would turn the text 007 into 7
            return cast
    raise UserError(
        f'column "{column.name}" holds {column.type} in one file and {values.type} in another; '
        "score them one at a time"
    )
