"""Reads a flat log's rows with their times, in a form that can be written out again unchanged."""

import re
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import xxhash

from ps_trainer.data import formats
from ps_trainer.data.cells.block import Fault
from ps_trainer.data.features.columns import Columns
from ps_trainer.data.files import DataFile
from ps_trainer.data.formats import tables
from ps_trainer.data.formats.arrow import kept_text
from ps_trainer.data.sources.source import Source, open_source
from ps_trainer.data.waste import Waste
from ps_trainer.errors import UserError
from ps_trainer.spec import Dataset

_PARQUET_ROWS = 65_536
# One empty cell makes pandas write a column's 7 as 7.0, also in the rows that an earlier export held.
_without_zero_fractions = partial(re.compile(rb"\.0+(?![\w.])").sub, b"")


class TextLog:
    """A log in a text format. `rows` and `describe` are about the block that `times` yielded last."""

    def __init__(self, source: Source, columns: Columns) -> None:
        self._source, self._columns, self._kind = source, columns, formats.detect(source, columns.names)
        self.suffix = self._kind if self._kind in ("csv", "jsonl") else "txt"
        self._header: bytes | None = None

    def times(self) -> Iterator[pa.Array]:
        """Yields the time column, a block at a time. A row that cannot be read has a null."""
        # A tokenizer rewrites what it reads, so the rows' own text comes from a second stream.
        with open_source(self._source.file, self._source.data) as twin:
            twin.stream.read(twin.text_start)
            waste = Waste(self._source.name)
            for block in formats.TEXT_FORMATS[self._kind].parser(self._source, self._columns)(self._source):
                self._block, rows = block, block.rows
                if rows["fault"][0] == Fault.LONG_LINE:  # it could be copied only by holding all of it
                    place = f"{self._source.name} line {block.first_line()}"
                    raise UserError(f"{place}: {Fault.LONG_LINE.words}; mend or remove it")
                waste.add(block, int(np.count_nonzero(rows["fault"])), self._columns.explain)
                if self._header is None:
                    self._header = b"".join(islice(twin.stream, block.first_line() - 1))
                if rows["breaks"].any():
                    texts = [b"".join(islice(twin.stream, breaks + 1)) for breaks in rows["breaks"].tolist()]
                else:
                    texts = list(islice(twin.stream, len(rows)))
                texts[-1] = texts[-1].removesuffix(b"\n") + b"\n"
                self._texts = np.array(texts, object)
                self._real = np.flatnonzero(rows["fault"] != Fault.BLANK)
                times = kept_text(block, 0, self._real)
                yield pc.if_else(rows["fault"][self._real] == Fault.NONE, times, None)

    def rows(self, which: np.ndarray) -> bytes:
        """Returns some rows as bytes to append to a staging file."""
        return b"".join(self._texts[self._real[which]])

    def hashes(self) -> np.ndarray:
        """A number for each row, which is the same for rows that are."""
        return _hashes(map(bytes.rstrip, self._texts[self._real]))

    def describe(self, row: int) -> str:
        """Says where a row is, and what is wrong with it apart from its time."""
        block, row = self._block, self._real[row]
        reason = f": {self._columns.explain(block, row)}" if block.rows[row]["fault"] else ""
        return f"{self._source.name} line {block.line_of(row)}{reason}"

    def finish(self, appended: Path, target: Path) -> None:
        """Turns a staging file into a data file."""
        with target.open("wb") as file, appended.open("rb") as rows:
            file.write(self._header or b"")
            shutil.copyfileobj(rows, file)


class TableLog:
    """Has the same methods as `TextLog`. Its rows are staged as Arrow IPC streams, and written as Parquet."""

    suffix = "parquet"

    def __init__(self, source: Source, columns: Columns) -> None:
        self._source, self._columns, self._rows_before = source, columns, 0

    def times(self) -> Iterator[pa.Array]:
        for rows_before, batch in tables.batches(self._source):
            self._rows_before, self._batch = rows_before, batch
            yield self._batch[int(self._columns.find(self._batch.schema.names, self._source.name).argmax())]

    def rows(self, which: np.ndarray) -> bytes:
        sink = pa.BufferOutputStream()
        with pa.ipc.new_stream(sink, self._batch.schema) as writer:
            writer.write(self._batch.take(which))
        return sink.getvalue().to_pybytes()

    def hashes(self) -> np.ndarray:
        # Python's times have no nanoseconds, so times are compared as numbers.
        columns = [
            (each.cast(pa.int64()) if pa.types.is_timestamp(each.type) else each).to_pylist()
            for each in self._batch.columns
        ]
        return _hashes(map(str.encode, map(repr, zip(*columns, strict=True))))

    def describe(self, row: int) -> str:
        return f"{self._source.name} row {self._rows_before + row + 1}"

    def finish(self, appended: Path, target: Path) -> None:
        with pa.OSFile(str(appended)) as streams, pq.ParquetWriter(str(target), self._batch.schema) as writer:
            while streams.tell() < streams.size():
                group: list[pa.RecordBatch] = []
                rows = 0
                while streams.tell() < streams.size() and rows < _PARQUET_ROWS:
                    group += pa.ipc.open_stream(streams)
                    rows += len(group[-1])
                writer.write_table(pa.Table.from_batches(group))


Log = TextLog | TableLog


@contextmanager
def open_log(file: DataFile, columns: Columns) -> Iterator[Log | None]:
    """Gives None for a blank file."""
    with open_source(file, Dataset.of(columns.data)) as source:
        yield None if source.is_blank else (TableLog if source.table_format else TextLog)(source, columns)


def _hashes(rows: Iterable[bytes]) -> np.ndarray:
    return np.fromiter(map(xxhash.xxh3_64_intdigest, map(_without_zero_fractions, rows)), np.uint64)
