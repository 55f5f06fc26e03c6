"""What a job remembers of the partitions that it has trained, and when it lists them again. All is pure."""

import math
from functools import cache
from itertools import islice

from msgspec import Struct
from msgspec.structs import replace

from ps_trainer.clock import Pass
from ps_trainer.data.files import DataFile

WATCHED_PARTITIONS = 24  # that are too old to give late files, and still get a warning for one
FINGERPRINTS = 8  # that are kept however old their partitions are
_IN_MANIFEST = 100  # the latest so many partitions, which are all that an hourly job remembers by default


class TrainedPartition(Struct, frozen=True, rename={"pass_": "pass"}, omit_defaults=True):
    """Checkpoints store it under these field names."""

    start: int
    end: int
    pass_: Pass
    sizes: dict[str, int]  # of the files that were trained, by their paths within the partition
    closed: bool = False  # whether it has been searched for late files for the last time
    fingerprint: tuple[str, str] | None = None  # one of those paths, and a checksum of the file's start

    def with_files(self, path: str, files: list[DataFile]) -> "TrainedPartition":
        return replace(self, sizes=self.sizes | _sizes(path, files)) if files else self

    def unknown(self, path: str, files: list[DataFile]) -> list[DataFile]:
        """Those of the files that are new, or have another size by now."""
        return [file for file in files if self.sizes.get(name_within(path, file)) != file.size]

    def was_rewritten(self, path: str, files: list[DataFile]) -> bool:
        """If a trained file is gone or has changed, a new one may hold its rows again."""
        return not self.sizes.items() <= _sizes(path, files).items()

    def is_recent(self, minute: int, late_hours: float) -> bool:
        return minute - self.end < 60 * late_hours

    def takes_late_files(self, minute: int, late_hours: float) -> bool:
        """Whether a pass that starts at this minute still trains the partition's late files.

        Only a trained pass closes a partition, so passes that are left out cost it no late file.
        """
        return late_hours > 0 and (not self.closed or self.is_recent(minute, late_hours))


TrainedPartitions = dict[str, TrainedPartition]  # by path, without any login, oldest first


def due_for_listing(trained: TrainedPartitions, pass_: Pass, late_hours: float, always: int) -> list[str]:
    """The partitions that this pass lists again, which include those whose window it ends.

    The first `2 * always` passes after a partition do, then every second one for as long again, then every
    fourth, and so on. So a window that is twice as long costs a pass only `always` more passes' listings.
    """
    ages, (start, end, minutes) = _ages_to_list(always), pass_
    closing = math.floor(end - 60 * late_hours)
    return [
        path for path, each in trained.items() if (start - each.end) // minutes in ages or each.end <= closing
    ]


@cache
def _ages_to_list(always: int) -> frozenset[int]:
    later = (step << power for power in range(32) for step in range(always, 2 * always))
    return frozenset([*range(always), *later])


def past_their_window(trained: TrainedPartitions, minute: int, late_hours: float) -> list[str]:
    """Those that are no longer recent. Every pass asks this of thousands, if partitions are a minute long."""
    last_end = math.floor(minute - 60 * late_hours)
    return [path for path, each in trained.items() if each.end <= last_end]


def remembered(trained: TrainedPartitions, minute: int, late_hours: float) -> TrainedPartitions:
    """What a job keeps after the pass that ends at this minute."""
    old = past_their_window(trained, minute, late_hours)
    kept = trained | {path: replace(trained[path], closed=True) for path in old}
    for path in set(old[:-WATCHED_PARTITIONS]).difference(newest_fingerprinted(trained)):
        del kept[path]
    return kept


def newest_fingerprinted(trained: TrainedPartitions) -> list[str]:
    """Oldest first."""
    return list(islice((path for path in reversed(trained) if trained[path].fingerprint), FINGERPRINTS))[::-1]


def split_for_storage(trained: TrainedPartitions) -> tuple[TrainedPartitions, TrainedPartitions]:
    """The partitions that a checkpoint keeps in a file, and those that stand in its manifest."""
    latest = {*list(trained)[-_IN_MANIFEST:], *newest_fingerprinted(trained)}
    return (
        {path: each for path, each in trained.items() if path not in latest},
        {path: each for path, each in trained.items() if path in latest},
    )


def name_within(path: str, file: DataFile) -> str:
    return file.path.removeprefix(path.rstrip("/")).lstrip("/")


def _sizes(path: str, files: list[DataFile]) -> dict[str, int]:
    return {name_within(path, file): file.size for file in files}
