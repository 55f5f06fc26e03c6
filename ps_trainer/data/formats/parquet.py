"""Parquet, read by pyarrow a few thousand rows at a time."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import accumulate, compress

import pyarrow as pa
from pyarrow.parquet import ParquetFile

from ps_trainer.data.cells.block import BLOCK_ROWS, UNUSED, Block
from ps_trainer.data.features.columns import Columns
from ps_trainer.data.formats import arrow
from ps_trainer.data.sources.opening import unreadable
from ps_trainer.data.sources.source import Source
from ps_trainer.errors import UserError


def read(source: Source, columns: Columns) -> Iterator[Block]:
    with open_parquet(source) as file:
        header, first_row = file.schema_arrow.names, 1
        wanted = list(compress(header, columns.find(header, source.name) != UNUSED))
        for group, start in enumerate(row_group_starts(file, source.file.size)):
            if source.start <= start < source.stop:
                batches = file.iter_batches(BLOCK_ROWS, [group], wanted, use_threads=False)
                yield from arrow.blocks(batches, columns, source.name, first_row)
            first_row += file.metadata.row_group(group).num_rows


@contextmanager
def open_parquet(source: Source) -> Iterator[ParquetFile]:
    """Opens the file. An error of pyarrow inside the `with` block is reported as a damaged file."""
    if not source.stream.seekable():
        raise UserError(
            f"{source.name}: Parquet cannot be read from a pipe or from inside gzip; store it plainly"
        )
    try:
        # With a buffer, a row group is streamed rather than loaded whole.
        yield ParquetFile(
            source.stream, buffer_size=256 << 10, pre_buffer=False, page_checksum_verification=True
        )
    except pa.ArrowException as error:
        raise unreadable(source.file.path, str(error)) from None


def row_group_starts(file: ParquetFile, file_size: int) -> list[int]:
    """Estimates where each row group starts from its row count, since not all writers record the offsets."""
    sizes = [file.metadata.row_group(group).num_rows for group in range(file.num_row_groups)]
    total = sum(sizes) + 1
    return [file_size * rows // total for rows in accumulate(sizes, initial=0)][:-1]
