"""Reads a file of any format as Arrow tables, with the trainer's own readers.

A text file gives text, so that `007` and large ids reach the trainer as they were logged.
"""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ps_trainer.data import formats
from ps_trainer.data.cells.block import Block, Fault
from ps_trainer.data.features.columns import Columns, loosely
from ps_trainer.data.files import DataFile
from ps_trainer.data.formats import arrow, tables
from ps_trainer.data.formats.header import find_header
from ps_trainer.data.formats.sizes import is_list
from ps_trainer.data.sources.source import Source, open_source
from ps_trainer.data.waste import Waste
from ps_trainer.errors import UserError
from ps_trainer.join.database import Database
from ps_trainer.spec import Dataset

_JSON_BYTES = 4 << 20
_SHAPE_OF_LINES = """
    SELECT json_group_structure(object) FROM (SELECT try(decode(line)::JSON) AS object FROM rows)
    WHERE json_type(object) = 'OBJECT'"""


class Wanted(NamedTuple):
    """The columns to read. They get these names, however the file spells them."""

    required: Sequence[str]
    optional: Sequence[str]
    others: bool


class Piece(NamedTuple):
    """Some rows of a file. It is valid only until the next is read."""

    rows: pa.Table
    place: Callable[[int], str]  # the file and line of a row
    bad: int = 0  # how many more could not be read
    first_bad: str = ""


def read_file(
    db: Database, file: DataFile, data: Dataset, wanted: Wanted, folders: Mapping[str, str | None]
) -> Iterator[Piece]:
    """`folders` has the columns that the file's path gives."""
    with open_source(file, data) as source:
        if source.is_blank:
            return
        given = _choose(list(folders), wanted)
        from_folders = {given[name]: value for name, value in folders.items() if name in given}
        own = wanted._replace(
            required=[name for name in wanted.required if name not in from_folders],
            optional=[*wanted.optional, *from_folders],
        )
        for piece in _of_table(source, own) if source.table_format else _of_text(db, source, own):
            rows = piece.rows
            for name in [name for name in from_folders if name not in rows.column_names]:
                rows = rows.append_column(
                    name, pa.repeat(pa.scalar(from_folders[name], pa.string()), len(rows))
                )
            yield piece._replace(rows=rows)


def _choose(present: Sequence[str], wanted: Wanted) -> dict[str, str]:
    """Maps the file's name of each column to read to the name that it gets."""
    named = [*wanted.required, *wanted.optional]
    missing = {loosely(name): name for name in named if name not in present}
    chosen = {name: name if name in named else missing.pop(loosely(name), None) for name in present if name}
    return {name: own or name for name, own in chosen.items() if own or wanted.others}


def _of_table(source: Source, wanted: Wanted) -> Iterator[Piece]:
    chosen: dict[str, str] = {}

    def choose(names: list[str]) -> list[str]:
        chosen.update(_choose(names, wanted))
        Columns.as_ids(list(dict.fromkeys([*wanted.required, *chosen.values()]))).find(names, source.name)
        return list(chosen)

    for rows_before, batch in tables.batches(source, choose):
        columns = {chosen[name]: _plain(batch[name]) for name in batch.column_names}
        for name in wanted.required:
            if columns[name] is None:
                raise UserError(f'{source.name}: column "{name}" is nested; store numbers or text')
        rows = pa.table({name: array for name, array in columns.items() if array is not None})
        yield Piece(rows, partial(_row_at, source.name, rows_before))


def _row_at(file: str, rows_before: int, row: int) -> str:
    return f"{file} row {rows_before + row + 1}"


def _plain(array: pa.Array) -> pa.Array | None:
    """The same ids, in a type that DuckDB keeps. None for a nested column, which no feature can read."""
    kind = array.type
    if isinstance(array, pa.ExtensionArray):
        return _plain(array.storage)
    if isinstance(array, pa.DictionaryArray):
        return _plain(array.dictionary_decode())
    if pa.types.is_struct(kind) or pa.types.is_map(kind) or pa.types.is_union(kind):
        return None
    if is_list(array):
        return None if _plain(array.values[:0]) is None else array
    if pa.types.is_decimal(kind) and kind.precision > 38:
        return arrow.as_text(array)
    return array.cast(pa.float32()) if pa.types.is_float16(kind) else array


def _of_text(db: Database, source: Source, wanted: Wanted) -> Iterator[Piece]:
    def as_ids(names: Sequence[str]) -> Columns:
        return Columns.as_ids(list(dict.fromkeys(names)), columns=source.data.columns)

    kind = formats.detect(source, wanted.required)
    if kind == "csv":
        present = list(find_header(source, as_ids(wanted.required)).names)
    elif kind == "jsonl":
        present = list(dict.fromkeys([*(source.data.columns or ()), *_json_keys(db, source)]))
    else:
        present = list(source.data.columns or formats.TEXT_FORMATS[kind].names(source))
    columns = as_ids([*_choose(present, wanted).values(), *wanted.required])
    waste, with_lists = Waste(source.name), set[str]()
    for block in formats.TEXT_FORMATS[kind].parser(source, columns)(source):
        faults = block.rows["fault"]
        waste.add(block, int(np.count_nonzero(faults)), columns.explain)
        good, bad = np.flatnonzero(faults == Fault.NONE), np.flatnonzero(faults > Fault.BLANK)
        arrays = {}
        for name, index in columns.index.items():
            lists = arrow.kept_lists(block, index).take(good)
            if (pc.max(lists.value_lengths()).as_py() or 0) > 1:
                with_lists.add(name)
            try:
                lists = lists.cast(pa.list_(pa.string()))
            except pa.ArrowInvalid:
                raise UserError(f'{source.name}: column "{name}" is not UTF-8; set data.encoding') from None
            arrays[name] = lists if name in with_lists else pc.list_element(lists, 0)
        first_bad = (
            f"{source.name} line {block.line_of(bad[0])}: {columns.explain(block, bad[0])}"
            if len(bad)
            else ""
        )
        yield Piece(pa.table(arrays), partial(_line_at, source.name, block, good), len(bad), first_bad)


def _line_at(file: str, block: Block, good: np.ndarray, row: int) -> str:
    return f"{file} line {block.line_of(good[row])}"


def _json_keys(db: Database, source: Source) -> list[str]:
    """The keys of all lines, since a rare one may first come anywhere, except those that hold objects."""
    is_plain: dict[str, bool] = {}
    with open_source(source.file, source.data) as again:
        again.stream.read(again.text_start)
        while text := again.stream.read(_JSON_BYTES) + again.stream.readline(_JSON_BYTES):
            lines = pc.split_pattern(pa.array([text]), b"\n").flatten()
            for key, shape in json.loads(
                db.ask_of(pa.table({"line": lines}), _SHAPE_OF_LINES)[0] or "{}"
            ).items():
                is_plain[key] = is_plain.get(key, key.isprintable()) and "{" not in str(shape)
    return [key for key in is_plain if is_plain[key]]
