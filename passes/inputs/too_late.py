"""Warns of files that land too late to be trained, or beside trained files that have changed."""

import logging
import time
from collections.abc import Callable
from contextlib import suppress

from msgspec.structs import replace

from passes.inputs.trained import WATCHED_PARTITIONS, TrainedPartition, past_their_window
from ps_trainer.clock import Pass
from ps_trainer.config.data import DataSettings
from ps_trainer.data.files import DataFile, list_files
from ps_trainer.errors import Failure
from ps_trainer.outages import single_attempt
from ps_trainer.storage import redact

logger = logging.getLogger("ps_trainer")

LEAST_PAUSE_SECONDS, MOST_PAUSE_SECONDS = 2.0, 300.0
SHARE_OF_TIME = 0.004

OnLate = Callable[[str, Pass], None]  # called with a warning about untrained files, and their pass


class LateWarnings:
    """Watches the latest partitions, and warns once of each late file that no pass will train."""

    def __init__(self, data: DataSettings, on_late: OnLate) -> None:
        self._data, self._on_late = data, on_late
        self._watched: dict[str, TrainedPartition] = {}
        self._left_out: set[DataFile] = set()
        self._next_look = 0.0

    def watch(self, path: str, partition: TrainedPartition) -> None:
        known = self._watched.get(path, partition).sizes
        self._watched[path] = replace(partition, sizes=partition.sizes | known)

    def close(self, minute: int) -> None:
        """The pass that ends at this minute has searched the older partitions for the last time."""
        for path in past_their_window(self._watched, minute, self._data.late_hours):
            self._watched[path] = replace(self._watched[path], closed=True)

    def forget(self, path: str) -> None:
        """For a partition that is about to be trained again, with all the files that it holds by now."""
        self._watched.pop(path, None)

    def look_if_due(self, minute: int) -> None:
        if time.monotonic() >= self._next_look:
            self.look(minute)

    def look(self, minute: int) -> None:
        """Checks the partitions that are too old to give late files to the pass that starts at `minute`."""
        began = time.monotonic()
        hours = self._data.late_hours
        closed = [path for path, each in self._watched.items() if not each.takes_late_files(minute, hours)]
        for path in closed[:-WATCHED_PARTITIONS]:
            del self._watched[path]
        for path in closed[-WATCHED_PARTITIONS:]:
            # Users delete old data, and a failed listing must not fail the job just for a warning.
            with suppress(OSError, Failure), single_attempt():
                self.warn(path, list_files(path, self._data))
        # Remote listings cost more, so they are taken less often.
        pause = (time.monotonic() - began) / SHARE_OF_TIME
        self._next_look = time.monotonic() + min(max(pause, LEAST_PAUSE_SECONDS), MOST_PAUSE_SECONDS)

    def leave_out(self, file: DataFile, why: str) -> None:
        if file not in self._left_out:
            self._left_out.add(file)
            logger.warning("%s", why)

    def warn(self, path: str, files: list[DataFile]) -> None:
        partition = self._watched.get(path)
        if not partition or not (late := partition.unknown(path, files)):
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
