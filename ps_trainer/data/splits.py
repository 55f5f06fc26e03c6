"""Cuts files into splits, the pieces of work that workers take."""

import random
from collections.abc import Iterable
from itertools import accumulate, pairwise
from typing import NamedTuple

from ps_trainer.data.files import DataFile
from ps_trainer.data.sources.source import open_source
from ps_trainer.errors import UserError
from ps_trainer.spec import Dataset

_MOST_SPLITS = 100_000  # of one file
_MOST_PARTS = 16_384  # of all the mixed splits of a pass
_LEAST_PART_BYTES = 32 << 10
# A sample has so many bytes, or that share of them all if that is more. It is drawn from many places.
_SAMPLE_BYTES, _SAMPLE_SHARE = 4 << 20, 0.04
_SAMPLE_PIECES, _LEAST_SAMPLE_PIECES = 64, 16


class Lot(NamedTuple):
    """One of `lots` shares of the groups in some files. A group's hash decides which it belongs to."""

    files: tuple[DataFile, ...]
    number: int
    lots: int


class Split(NamedTuple):
    """The rows, or in Parquet the row groups, that belong to the bytes [start, stop) of a file."""

    path: str
    start: int
    stop: int
    file_size: int
    modified: float = 0.0
    max_batches: int | None = None
    mixed_with: tuple["Split", ...] = ()  # under `data.shuffle`: more parts, whose rows belong to it too
    share: float = 1.0  # of its rows, that a sample takes
    is_final: bool = False  # its labels are final, so no row repeats another for a late label
    lot: Lot | None = None  # where groups are scattered: the split's rows, in place of those of its bytes

    @property
    def parts(self) -> tuple["Split", ...]:
        return self._replace(mixed_with=()), *self.mixed_with

    @staticmethod
    def whole(file: DataFile) -> "Split":
        return Split(file.path, 0, file.size, file.size, file.modified)

    @property
    def size(self) -> int:
        if self.lot:
            return -(-sum(file.size for file in self.lot.files) // self.lot.lots)
        return self.stop - self.start + sum(part.size for part in self.mixed_with)

    @property
    def file(self) -> DataFile:
        return DataFile(self.path, self.file_size, self.modified)


def cut(
    files: Iterable[DataFile],
    data: Dataset,
    *,
    seed: int | None = None,
    parts: int = 32,
    max_batches: int | None = None,
) -> list[Split]:
    """Cuts files into splits of about `data.split_mb`.

    With a seed and `data.shuffle`, each split is made of about `parts` parts from all over the files.
    """
    files, target = [file for file in files if file.size], max(data.split_mb * 2**20, 1)
    if data.shuffle and seed is not None and files:
        splits = _mix(files, data, target, parts, seed)
    else:
        splits = [split for file in files for split in _cut_file(file, data, target)]
    return splits if max_batches is None else with_cap(splits, max_batches)


def cut_final(files: Iterable[DataFile], data: Dataset) -> list[Split]:
    """Cuts files that a model is judged on, in which each row comes once, with its final labels."""
    return [split._replace(is_final=True) for split in cut(files, data)]


def sample(files: Iterable[DataFile], data: Dataset, seed: int) -> list[Split]:
    """Splits that hold a sample of the files' rows, from all over them. Small files are taken whole.

    Files that cannot be cut finely are read in larger pieces, of which only a share of the rows is taken.
    """
    files = [file for file in files if file.size]
    total = sum(file.size for file in files)
    wanted = max(_SAMPLE_BYTES, _SAMPLE_SHARE * total)
    if total <= 2 * wanted:
        return cut(files, data)
    if data.group:  # a group's rows may lie anywhere, and must all be in the sample or none
        return [split._replace(share=wanted / total) for split in cut(files, data)]
    pieces = [piece for file in files for piece in _cut_file(file, data, wanted / _SAMPLE_PIECES)]
    stride = max(min(int(total / wanted), len(pieces) // _LEAST_SAMPLE_PIECES), 1)
    # A piece is drawn from each run of neighbours, since a fixed stride could hit one part of every file.
    draws = random.Random(seed)
    places = (first + int(draws.random() * stride) for first in range(0, len(pieces), stride))
    return [pieces[at]._replace(share=stride * wanted / total) for at in places if at < len(pieces)]


def _mix(files: list[DataFile], data: Dataset, target: float, each: int, seed: int) -> list[Split]:
    """Makes splits of about `each` parts. Where the parts cannot be small, there are fewer splits instead."""
    total = sum(file.size for file in files)
    size = max(target / each, min(_LEAST_PART_BYTES, target / 32), total / _MOST_PARTS)
    count, parts = round(total / size / each), []
    if count > 1:
        parts = [part for file in files for part in _cut_file(file, data, size)]
        count = min(count, 2 * total // (each * max(part.size for part in parts)))
    if count <= 1:
        count, parts = 1, [Split(file.path, 0, file.size, file.size, file.modified) for file in files]
    draws = random.Random(seed)  # unlike `shuffle`, `random` gives the same in every Python version
    hands: list[list[Split]] = [[] for _ in range(count)]
    # Neighbours tend to be alike, so consecutive parts are dealt to different splits.
    for first in range(0, len(parts), count):
        hands.sort(key=lambda _: draws.random())
        for hand, part in zip(hands, parts[first : first + count], strict=False):
            hand.append(part)
    return [part._replace(mixed_with=tuple(others)) for part, *others in hands]


def _cut_file(file: DataFile, data: Dataset, target: float) -> list[Split]:
    ranges = pairwise(_boundaries(file, data, max(target, 1)))
    return [Split(file.path, start, stop, file.size, file.modified) for start, stop in ranges]


def _boundaries(file: DataFile, data: Dataset, target: float) -> list[int]:
    """Opens the file only if it is larger than `target` bytes."""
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


def with_cap(splits: list[Split], batches: int) -> list[Split]:
    """Divides a cap on batches among splits by their size. The shares add up to exactly `batches`."""
    ends = [0, *accumulate(split.size for split in splits)]
    shares = [-(-batches * end // max(ends[-1], 1)) for end in ends]
    return [split._replace(max_batches=shares[at + 1] - shares[at]) for at, split in enumerate(splits)]
