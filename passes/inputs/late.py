"""Notices files that land in a partition after it was trained."""

import logging
import time
from contextlib import suppress

from ps_trainer.config.data import DataSettings
from ps_trainer.data.files import DataFile, list_files
from ps_trainer.errors import Failure
from ps_trainer.storage import redact

logger = logging.getLogger("ps_trainer")

WATCHED_PARTITIONS = 24
LEAST_PAUSE_SECONDS, MOST_PAUSE_SECONDS = 2.0, 300.0
SHARE_OF_TIME = 0.004


class LateFiles:
    """Watches the latest partitions, and warns once of each file that is new or has changed its size."""

    def __init__(self) -> None:
        self._watched: dict[str, tuple[DataSettings, dict[str, int]]] = {}  # with the size of each file
        self._next_look = 0.0

    def watch(self, partition: str, files: list[DataFile], data: DataSettings) -> None:
        self._watched[partition] = data, {file.path: file.size for file in files}
        if len(self._watched) > WATCHED_PARTITIONS:
            del self._watched[next(iter(self._watched))]

    def forget(self, partition: str) -> None:
        """For a partition that is about to be trained again, with all the files that it holds by now."""
        self._watched.pop(partition, None)

    def look_if_due(self) -> None:
        if self._watched and time.monotonic() >= self._next_look:
            self.look()

    def look(self) -> None:
        began = time.monotonic()
        for partition, (data, sizes) in self._watched.items():
            # Old data may be cleared away, and a warning is not worth a failure.
            with suppress(OSError, Failure):
                self._compare(partition, data, sizes)
        # Remote listings cost more, so they are taken less often.
        pause = (time.monotonic() - began) / SHARE_OF_TIME
        self._next_look = time.monotonic() + min(max(pause, LEAST_PAUSE_SECONDS), MOST_PAUSE_SECONDS)

    def _compare(self, partition: str, data: DataSettings, sizes: dict[str, int]) -> None:
        if late := [file for file in list_files(partition, data) if sizes.get(file.path) != file.size]:
            sizes.update((file.path, file.size) for file in late)
            logger.warning(
                "%s%s landed or changed late, after its partition's pass; the new rows are not trained. "
                "Have the writer finish a partition before it marks it ready",
                redact(late[0].path),
                f" and {len(late) - 1} more" if len(late) > 1 else "",
            )
