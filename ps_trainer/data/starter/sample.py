"""Reads the first rows of a file as text, trying the ways of reading that a config would have to name."""

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice

import pyarrow as pa

from ps_trainer.data import formats
from ps_trainer.data.cells.block import Block, Fault
from ps_trainer.data.features.columns import Columns
from ps_trainer.data.files import DEFAULTS, DataFile
from ps_trainer.data.formats import arrow, tables
from ps_trainer.data.formats.header import find_header
from ps_trainer.data.formats.sizes import is_list, steps
from ps_trainer.data.sources.source import Source, open_source
from ps_trainer.errors import UserError

SAMPLE_ROWS = 2000
_MOST_VALUES, _MOST_BYTES = 500_000, 16 << 20  # fewer rows are read if they hold so much
Cells = list[list[str]]  # each row's values


@dataclass
class Sample:
    format: str
    columns: dict[str, Cells]
    keys: dict[str, str] = field(default_factory=dict)  # the keys of `data` that reading it needs
    has_names: bool = True
    exact_up_to: dict[str, int] = field(default_factory=dict)  # the largest exact id of each float column

    @property
    def rows(self) -> int:
        return max(map(len, self.columns.values()), default=0)


def read_sample(file: DataFile, label: str | None) -> Sample:
    with open_source(file, DEFAULTS) as source:
        if source.is_blank:
            raise UserError(f"{source.name}: is empty; name a file with rows")
        kind = formats.detect(source, [label] if label else ())
        sample = _of_table(source, kind) if source.table_format else _of_text(source, kind, {})
        others = list(_other_readings(source, kind))
    for keys in others:
        with suppress(UserError), open_source(file, DEFAULTS.replace(**keys)) as source:
            sample = max(sample, _of_text(source, "csv", keys), key=lambda x: (len(x.columns) > 1, x.rows))
    if not sample.rows:
        raise UserError(
            f"{source.name}: has no rows that can be read as {kind}, within the documented limits"
        )
    return sample


def _other_readings(source: Source, kind: str) -> Iterator[dict[str, str]]:
    if kind == "csv" and rb"\"" in source.head:
        yield {"escape": "backslash"}
    if kind in ("csv", "multislot") and not re.search(rb"[,;\t|\x01]", source.head):
        yield {"delimiter": " "}


def _of_table(source: Source, kind: str) -> Sample:
    sample, room = Sample(kind, {}), _MOST_BYTES
    for _, batch in tables.batches(source):
        if not batch.num_columns:
            break
        start, stop, is_too_large = next(steps(batch.columns, SAMPLE_ROWS - sample.rows))
        for name, array in zip(batch.column_names, batch[start:stop].columns, strict=True):
            sample.columns.setdefault(name, []).extend([] if is_too_large else arrow.as_lists_of_text(array))
            while is_list(array):
                array = array.values
            if pa.types.is_floating(array.type):
                sample.exact_up_to[name] = arrow.exact_up_to(array.type)
            elif pa.types.is_decimal(array.type):
                sample.exact_up_to[name] = 2**64
        room -= batch.nbytes
        if sample.rows >= SAMPLE_ROWS or stop < len(batch) or room < 0:
            break
    return sample


def _of_text(source: Source, kind: str, keys: dict[str, str]) -> Sample:
    names = formats.TEXT_FORMATS[kind].names(source)
    if not names:
        return Sample(kind, {})
    if re.fullmatch(r"# \S+", names[0]):  # NumPy marks its header so
        names[0] = names[0].removeprefix("# ")
    has_names = kind != "multislot" and (kind != "csv" or find_header(source).is_in_file)
    columns = Columns.as_ids([name for name in names if name], columns=None if has_names else names)
    rows = list(_good_rows(formats.TEXT_FORMATS[kind].parser(source, columns)(source)))
    cells = {name: [row.get(index, []) for row in rows] for name, index in columns.index.items()}
    return Sample(kind, cells, keys, has_names)


def _good_rows(blocks: Iterable[Block]) -> Iterator[dict[int, list[str]]]:
    """Yields the good rows among the first SAMPLE_ROWS."""
    rows = values = size = 0
    for block in islice(blocks, 20):
        for row, fault in cells_by_row(block):
            rows, values = rows + (fault != Fault.BLANK), values + sum(map(len, row.values()))
            if not fault:
                yield row
            if rows == SAMPLE_ROWS or values > _MOST_VALUES:
                return
        if (size := size + block.size) > _MOST_BYTES and values:
            return


def cells_by_row(block: Block) -> Iterator[tuple[dict[int, list[str]], int]]:
    """Yields each row's values by column, and its fault."""
    first, text = 0, block.text.tobytes()
    for stop, fault in block.rows[["cells_stop", "fault"]].tolist():
        row: dict[int, list[str]] = {}
        for start, end, column, _ in block.cells[first : min(stop, first + _MOST_VALUES)].tolist():
            row.setdefault(column, []).append(text[start:end].decode(errors="replace").strip())
        first = stop
        yield row, fault
