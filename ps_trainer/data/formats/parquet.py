"""Parquet, read by pyarrow a bounded number of bytes at a time."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import accumulate
from typing import Any

import pyarrow as pa
from pyarrow.parquet import ParquetFile

from ps_trainer.data.cells.block import BLOCK_ROWS, MAX_LINE_BYTES
from ps_trainer.data.formats.sizes import VALUE_BYTES, is_list, row_bytes
from ps_trainer.data.sources.opening import unreadable
from ps_trainer.data.sources.source import Source
from ps_trainer.errors import UserError

# pyarrow unpacks whole rows and pages, and nothing in a file says how large its largest row is. So the limit
# is on a column of a row group: it may unpack to this many bytes, or this many times its stored size.
MOST_UNPACKED_BYTES, MOST_UNPACKED_TIMES = 128 << 20, 1000
_SHORT_TEXT = 1024  # a column of single values up to this length is always safe to read


def batches(source: Source, choose: Callable[[list[str]], list[str]]) -> Iterator[tuple[int, pa.RecordBatch]]:
    """Yields the chosen columns of a split in batches, each with the count of the file's rows before it."""
    with open_parquet(source) as file:
        names, rows_before = choose(file.schema_arrow.names), 0
        prefixes = tuple(f"{name}." for name in names)
        leaves = [at for at, leaf in enumerate(file.schema) if f"{leaf.path}.".startswith(prefixes)]
        for group, start in enumerate(row_group_starts(file, source.file.size)):
            at, rows = rows_before, file.metadata.row_group(group).num_rows
            if rows and source.start <= start < source.stop:
                size = sum(_row_size(source, file, group, leaf) for leaf in leaves)
                for batch in file.iter_batches(_rows_of(size), [group], names, use_threads=False):
                    yield at, batch
                    at += len(batch)
            rows_before += rows


@contextmanager
def open_parquet(source: Source) -> Iterator[ParquetFile]:
    """Opens the file. An error of pyarrow inside the `with` block is reported as a damaged file."""
    with reading_table(source):
        yield _open(source.stream)


@contextmanager
def reading_table(source: Source) -> Iterator[None]:
    if not source.stream.seekable():
        raise UserError(
            f"{source.name}: {source.table_format} files cannot be read from a pipe or from inside gzip; "
            "store it plainly"
        )
    try:
        yield
    except pa.ArrowException as error:
        raise unreadable(source.file.path, str(error)) from None


def row_group_starts(file: ParquetFile, file_size: int) -> list[int]:
    """Estimates where each row group starts from its row count, since not all writers record the offsets."""
    sizes = [file.metadata.row_group(group).num_rows for group in range(file.num_row_groups)]
    total = sum(sizes) + 1
    return [file_size * rows // total for rows in accumulate(sizes, initial=0)][:-1]


# With a buffer, a row group is streamed rather than loaded whole.
_open = partial(ParquetFile, buffer_size=256 << 10, pre_buffer=False, page_checksum_verification=True)


def _rows_of(size: int) -> int:
    return max(min(BLOCK_ROWS, MAX_LINE_BYTES // max(size, 1)), 1)


def _row_size(source: Source, file: ParquetFile, group: int, leaf: int) -> int:
    """Returns the bytes to plan on for one row of a column, and refuses a column that is past the limit."""
    rows, column = file.metadata.row_group(group).num_rows, file.schema.column(leaf)
    chunk = file.metadata.row_group(group).column(leaf)
    limit = max(MOST_UNPACKED_BYTES, MOST_UNPACKED_TIMES * chunk.total_compressed_size)
    total, size = chunk.total_uncompressed_size, 0

    def may_be_large(value_size: int) -> bool:
        return bool(column.max_repetition_level) or value_size > _SHORT_TEXT

    if may_be_large(column.length or 0):
        total = max(total, chunk.num_values * max(column.length or 0, VALUE_BYTES))
    # A dictionary, or a prefix shared with the value before, stores a repeated text only once.
    by_prefix = "DELTA_BYTE_ARRAY" in chunk.encodings
    if total <= limit and column.physical_type == "BYTE_ARRAY" and (chunk.has_dictionary_page or by_prefix):
        packed = _open(source.stream, metadata=file.metadata, read_dictionary=None if by_prefix else [leaf])

        def arrays(row_size: int) -> Iterator[pa.Array]:
            step = _rows_of(row_size)
            return (
                batch[0] for batch in packed.iter_batches(step, [group], [column.path], use_threads=False)
            )

        longest = next(filter(None, map(_longest_text, arrays(total if by_prefix else total // rows))), 0)
        size = longest * chunk.num_values // rows
        if may_be_large(longest) and size * rows > limit:
            total = 0
            for sizes in map(row_bytes, arrays(size if by_prefix else 0)):
                total, size = total + int(sizes.sum()), max(size, int(sizes.max()))
                if total > limit:
                    break
    if total > limit:
        name = column.path.partition(".list.")[0]
        raise UserError(
            f'{source.name}: column "{name}" of row group {group + 1} unpacks to '
            f"over the limit of {MOST_UNPACKED_BYTES >> 20} MiB and {MOST_UNPACKED_TIMES:,} times its stored "
            "size; shorten its lists or cells, or write smaller row groups"
        )
    return max(size, total // rows)


def _longest_text(array: Any) -> int:
    """Measures the longest text of a column. For a dictionary array, that includes later rows."""
    while is_list(array) or isinstance(array, pa.StructArray):
        array = array.values if is_list(array) else array.field(0)
    texts = array.dictionary if isinstance(array, pa.DictionaryArray) else array.drop_null()
    return int(row_bytes(texts).max(initial=0))
