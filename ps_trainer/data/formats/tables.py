"""The formats that store typed columns, which pyarrow reads: Parquet, ORC, and Arrow's own (Feather)."""

from collections.abc import Callable, Iterator
from itertools import compress

import pyarrow as pa

from ps_trainer.data.cells.block import UNUSED, Block
from ps_trainer.data.features.columns import Columns
from ps_trainer.data.formats import arrow, parquet
from ps_trainer.data.sources.source import Source

Choice = Callable[[list[str]], list[str]]  # from a file's columns to those that are wanted


def read(source: Source, columns: Columns) -> Iterator[Block]:
    def choose(names: list[str]) -> list[str]:
        return list(compress(names, columns.find(names, source.name) != UNUSED))

    for rows_before, batch in batches(source, choose):
        yield from arrow.blocks([batch], columns, source.name, rows_before + 1)


def batches(source: Source, choose: Choice = list) -> Iterator[tuple[int, pa.RecordBatch]]:
    """Yields the rows of a split in batches, each with the count of the file's rows before it."""
    if source.table_format == "parquet":
        yield from parquet.batches(source, choose)
        return
    with parquet.reading_table(source):
        rows_before = 0
        for batch in (_orc_batches if source.table_format == "orc" else _arrow_batches)(source, choose):
            if len(batch):
                yield rows_before, batch
            rows_before += len(batch)


def _orc_batches(source: Source, choose: Choice) -> Iterator[pa.RecordBatch]:
    from pyarrow.orc import ORCFile

    file = ORCFile(source.stream)
    names = choose(file.schema.names)
    return (file.read_stripe(stripe, names) for stripe in range(file.nstripes))


def _arrow_batches(source: Source, choose: Choice) -> Iterator[pa.RecordBatch]:
    if source.head.startswith(b"ARROW1"):
        file = pa.ipc.open_file(source.stream)
        stored = map(file.get_batch, range(file.num_record_batches))
    else:
        stored = file = pa.ipc.open_stream(source.stream)
    names = choose(file.schema.names)
    return (batch.select(names) for batch in stored)
