"""Cuts files into splits, the pieces of work that workers take."""

import random
from collections.abc import Iterable
from itertools import accumulate, pairwise
from typing import NamedTuple

from ps_trainer.config.data import DataSettings
from ps_trainer.data.files import DataFile, open_file
from ps_trainer.data.sources.streams import decode, is_parquet, naming_the_file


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


def whole(file: DataFile) -> Split:
    return Split(file.path, 0, file.size, file.size, file.modified)


def cut(
    files: Iterable[DataFile], data: DataSettings, *, seed: int = 0, max_batches: int | None = None
) -> list[Split]:
    """Opens only the files that are large enough to be cut."""
    splits = [
        Split(file.path, start, stop, file.size, file.modified)
        for file in files
        if file.size
        for start, stop in pairwise(_boundaries(file, data))
    ]
    if data.shuffle:
        draws = random.Random(seed)  # of all its methods, only `random` is the same in every Python
        splits.sort(key=lambda _: draws.random())
    return splits if max_batches is None else _share_out(splits, max_batches)


def _boundaries(file: DataFile, data: DataSettings) -> list[int]:
    target = max(data.split_mb * 2**20, 1)
    count = round(file.size / target)
    if count <= 1 or data.reader or data.command:
        return [0, file.size]
    with naming_the_file(file.path), open_file(file, data) as raw:
        head, stream = decode(raw, data.encoding)
        if not stream.seekable():
            return [0, file.size]
        if not is_parquet(head):
            return [file.size * index // count for index in range(count + 1)]

        from ps_trainer.data.formats.parquet import open_parquet, row_group_starts

        boundaries = [0]
        for start in row_group_starts(open_parquet(stream, file.path), file.size):
            if start - boundaries[-1] >= target:
                boundaries.append(start)
        return [*boundaries, file.size]


def _share_out(splits: list[Split], batches: int) -> list[Split]:
    """In proportion to size, so that the shares add up to exactly `batches`."""
    ends = [0, *accumulate(split.size for split in splits)]
    shares = [-(-batches * end // max(ends[-1], 1)) for end in ends]
    return [
        split._replace(max_batches=after - before)
        for split, (before, after) in zip(splits, pairwise(shares), strict=True)
    ]
