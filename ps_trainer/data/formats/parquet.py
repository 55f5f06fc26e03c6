"""Parquet, read by pyarrow a few thousand rows at a time."""

from collections.abc import Collection, Iterator
from itertools import accumulate
from typing import TYPE_CHECKING, BinaryIO

from ps_trainer.data.cells.block import BLOCK_ROWS, UNUSED, Block
from ps_trainer.data.features.columns import Columns
from ps_trainer.data.files import unreadable
from ps_trainer.data.sources.source import Source
from ps_trainer.errors import UserError
from ps_trainer.storage import redact

if TYPE_CHECKING:
    from pyarrow.parquet import ParquetFile


def likeness(line: str, wanted: Collection[str]) -> float:
    return 0  # it is known by its first bytes


def names(source: Source) -> list[str]:
    return open_parquet(source.stream, source.split.path).schema_arrow.names


def read(source: Source, columns: Columns) -> Iterator[Block]:
    import pyarrow as pa

    from ps_trainer.data.formats import arrow

    split, file = source.split, open_parquet(source.stream, source.split.path)
    header = file.schema_arrow.names
    wanted = [
        name
        for name, column in zip(header, columns.find(header, source.name), strict=True)
        if column != UNUSED
    ]
    first_row = 1
    try:
        for group, start in enumerate(row_group_starts(file, split.file_size)):
            if split.start <= start < split.stop:
                batches = file.iter_batches(BLOCK_ROWS, [group], wanted, use_threads=False)
                yield from arrow.blocks(batches, columns, source.name, first_row)
            first_row += file.metadata.row_group(group).num_rows
    except pa.ArrowException as error:
        raise unreadable(split.path, str(error)) from None


def first_rows(source: Source, count: int) -> dict[str, list[list[str]]]:
    """For each column, each row's values as text."""
    import pyarrow as pa

    from ps_trainer.data.formats.arrow import as_lists_of_text

    file = open_parquet(source.stream, source.split.path)
    try:
        batch = next(file.iter_batches(count, use_threads=False), None)
    except pa.ArrowException as error:
        raise unreadable(source.split.path, str(error)) from None
    return {name: as_lists_of_text(batch[name]) for name in batch.column_names} if batch else {}


def open_parquet(stream: BinaryIO, path: str) -> "ParquetFile":
    import pyarrow as pa
    from pyarrow.parquet import ParquetFile

    if not stream.seekable():
        raise UserError(
            f"{redact(path)}: Parquet cannot be read from a pipe or from inside gzip; store it plainly"
        )
    try:
        # With a buffer, a row group is streamed rather than loaded whole.
        return ParquetFile(stream, buffer_size=256 << 10, pre_buffer=False, page_checksum_verification=True)
    except pa.ArrowException as error:
        raise unreadable(path, str(error)) from None


def row_group_starts(file: "ParquetFile", file_size: int) -> list[int]:
    """Where each would start if all rows were equally long. Not all writers record the true places."""
    sizes = [file.metadata.row_group(group).num_rows for group in range(file.num_row_groups)]
    total = sum(sizes) + 1
    return [file_size * rows // total for rows in accumulate(sizes, initial=0)][:-1]
