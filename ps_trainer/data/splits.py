"""Cuts files into splits, the pieces of work that workers take."""

import random
from collections.abc import Iterable
from itertools import accumulate, pairwise
from typing import NamedTuple

from ps_trainer.config.data import DataSettings
from ps_trainer.data.files import DataFile
from ps_trainer.data.sources.source import open_source
from ps_trainer.errors import UserError

_MOST_SPLITS = 100_000  # of one file


class Split(NamedTuple):
    """The rows, or in Parquet the row groups, that belong to the bytes [start, stop) of a file."""

    path: str
    start: int
    stop: int
    file_size: int
    modified: float = 0.0
    max_batches: int | None = None

    @property
    def size(self) -> int:
        return self.stop - self.start

    @property
    def file(self) -> DataFile:
        return DataFile(self.path, self.file_size, self.modified)


def cut(
    files: Iterable[DataFile], data: DataSettings, *, seed: int = 0, max_batches: int | None = None
) -> list[Split]:
    """Cuts files into splits of about `data.split_mb`. Only files larger than that are opened."""
    splits = [
        Split(file.path, start, stop, file.size, file.modified)
        for file in files
        if file.size
        for start, stop in pairwise(_boundaries(file, data))
    ]
    if data.shuffle:
        draws = random.Random(seed)  # unlike `shuffle`, `random` gives the same in every Python version
        splits.sort(key=lambda _: draws.random())
    return splits if max_batches is None else _share_out(splits, max_batches)


def _boundaries(file: DataFile, data: DataSettings) -> list[int]:
    target = max(data.split_mb * 2**20, 1)
    count = round(file.size / target)
    if count <= 1 or data.reader or data.command:
        return [0, file.size]
    with open_source(file, data) as source:
        if not source.stream.seekable() or source.table_format in ("orc", "arrow"):
            return [0, file.size]
        if not source.table_format:
            if count > _MOST_SPLITS:
                raise UserError(
                    f"data.split_mb: {data.split_mb:g} cuts {source.name} into more than the limit of "
                    f"{_MOST_SPLITS:,} splits; raise it"
                )
            return [file.size * index // count for index in range(count + 1)]

        from ps_trainer.data.formats.parquet import open_parquet, row_group_starts

        boundaries = [0]
        with open_parquet(source) as parquet:
            for start in row_group_starts(parquet, file.size):
                if start - boundaries[-1] >= target:
                    boundaries.append(start)
        return [*boundaries, file.size]


def _share_out(splits: list[Split], batches: int) -> list[Split]:
    """Divides a cap on batches among splits by their size. The shares add up to exactly `batches`."""
    ends = [0, *accumulate(split.size for split in splits)]
    shares = [-(-batches * end // max(ends[-1], 1)) for end in ends]
    return [split._replace(max_batches=shares[at + 1] - shares[at]) for at, split in enumerate(splits)]
