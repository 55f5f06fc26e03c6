"""Finds files that land in a partition after its pass. For `data.late_hours` they are still trained."""

import logging
import time
from collections.abc import Callable
from contextlib import suppress

from msgspec import Struct
from msgspec.structs import replace

from ps_trainer.clock import Pass
from ps_trainer.config.data import DataSettings
from ps_trainer.data.files import DataFile, list_files
from ps_trainer.errors import Failure
from ps_trainer.outages import single_attempt
from ps_trainer.storage import redact

logger = logging.getLogger("ps_trainer")

WATCHED_PARTITIONS = 24
LEAST_PAUSE_SECONDS, MOST_PAUSE_SECONDS = 2.0, 300.0
SHARE_OF_TIME = 0.004

OnLate = Callable[[str, Pass], None]  # called with a warning about untrained files, and their pass


class TrainedPartition(Struct, frozen=True, rename={"pass_": "pass"}):
    """Checkpoints store it under these field names."""

    start: int
    end: int
    pass_: Pass
    sizes: dict[str, int]  # of the files that were trained, by their paths within the partition

    def with_files(self, path: str, files: list[DataFile]) -> "TrainedPartition":
        return replace(self, sizes=self.sizes | _sizes(path, files))

    def unknown(self, path: str, files: list[DataFile]) -> list[DataFile]:
        """Those of the files that are new, or have another size by now."""
        return [file for file in files if self.sizes.get(_name(path, file)) != file.size]

    def was_rewritten(self, path: str, files: list[DataFile]) -> bool:
        """If a trained file is gone or has changed, a new one may hold its rows again."""
        return not self.sizes.items() <= _sizes(path, files).items()

    def takes_late_files(self, minute: int, data: DataSettings) -> bool:
        """Whether a pass that starts at this minute still trains the partition's late files."""
        return data.late_hours > 0 and minute - self.end < 60 * data.late_hours


TrainedPartitions = dict[str, TrainedPartition]  # by path, without any login


class LateWarnings:
    """Watches the latest partitions, and warns once of each late file that no pass will train."""

    def __init__(self, data: DataSettings, on_late: OnLate) -> None:
        self._data, self._on_late = data, on_late
        self._watched: dict[str, TrainedPartition] = {}
        self._next_look = 0.0

    def watch(self, path: str, partition: TrainedPartition) -> None:
        known = self._watched.get(path, partition).sizes
        self._watched[path] = replace(partition, sizes=partition.sizes | known)

    def forget(self, path: str) -> None:
        """For a partition that is about to be trained again, with all the files that it holds by now."""
        self._watched.pop(path, None)

    def look_if_due(self, minute: int) -> None:
        if time.monotonic() >= self._next_look:
            self.look(minute)

    def look(self, minute: int) -> None:
        """Checks the partitions that are too old to give late files to the pass that starts at `minute`."""
        began = time.monotonic()
        closed = [
            path for path, each in self._watched.items() if not each.takes_late_files(minute, self._data)
        ]
        for path in closed[:-WATCHED_PARTITIONS]:
            del self._watched[path]
        for path in closed[-WATCHED_PARTITIONS:]:
            # Users delete old data, and a failed listing must not fail the job just for a warning.
            with suppress(OSError, Failure), single_attempt():
                self.warn(path, list_files(path, self._data))
        # Remote listings cost more, so they are taken less often.
        pause = (time.monotonic() - began) / SHARE_OF_TIME
        self._next_look = time.monotonic() + min(max(pause, LEAST_PAUSE_SECONDS), MOST_PAUSE_SECONDS)

    def warn(self, path: str, files: list[DataFile]) -> None:
        partition = self._watched[path]
        if not (late := partition.unknown(path, files)):
            return
        self._watched[path] = partition.with_files(path, late)
        names = redact(late[0].path) + (f" and {len(late) - 1} more" if len(late) > 1 else "")
        if partition.was_rewritten(path, files):
            fix = "Files that the pass read have changed or gone, so these may repeat their rows"
        else:
            change = "raise" if self._data.late_hours else "set"
            fix = f"Move them into a partition still to come, and {change} data.late_hours for next time"
        text = f"{names} landed or changed after pass {partition.pass_}; the new rows are not trained. {fix}"
        self._on_late(text, partition.pass_)


def log_late(text: str, _: Pass) -> None:
    logger.warning("%s", text)


def _name(path: str, file: DataFile) -> str:
    return file.path.removeprefix(path.rstrip("/")).lstrip("/")


def _sizes(path: str, files: list[DataFile]) -> dict[str, int]:
    return {_name(path, file): file.size for file in files}
