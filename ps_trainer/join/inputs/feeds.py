"""Waits for the partitions of one log, and finds the files in them that have not been read."""

import logging
import time
from collections.abc import Callable
from threading import Event

from ps_trainer.clock import MINUTES_PER_DAY, end_timestamp, start_micros, to_datetime
from ps_trainer.data.arrival.frontier import Frontier
from ps_trainer.data.arrival.growth import QUIET_SECONDS, Growth, age_of
from ps_trainer.data.arrival.lookups import (
    LOCAL_POLL_SECONDS,
    REMOTE_POLL_SECONDS,
    await_root,
    first_stored,
    kind_of,
    list_if_there,
    ready_path,
    require_root,
)
from ps_trainer.data.arrival.template import Template
from ps_trainer.data.features.columns import folder_columns
from ps_trainer.data.files import DataFile
from ps_trainer.data.partition.folder import read_layout
from ps_trainer.errors import UserError
from ps_trainer.join.inputs.staging import Delivery
from ps_trainer.join.settings import JoinConfig, LogSettings
from ps_trainer.join.state import LogPosition
from ps_trainer.storage import is_url, redact

log = logging.getLogger("ps_trainer")

# Late files are looked for in the newest partitions each time, and in the older ones by turns.
_NEWEST, _LOCAL_LOOKS_A_SECOND, _REMOTE_LOOKS_A_SECOND = 3, 1000, 0.5


class Stopped(Exception):
    """The join was told to stop while it waited."""


class EndOfLog(Exception):
    """A partition from after the last of `days` is needed, and overdue. The argument names it."""


class Feed:
    def __init__(self, config: JoinConfig, key: str, settings: LogSettings, stopping: Event) -> None:
        self._config, self._key, self._data, self._stopping = config, key, config.data.to_dataset(), stopping
        self._template = Template(settings.path, f"{key}.path")
        require_root(self._template, self._data)
        self._minutes = self._partition_minutes(settings)
        self._is_remote = is_url(settings.path)
        self._frontier, self._growth = Frontier(), Growth()
        self._fresh: list[int] = []  # the partitions that `advance` has found ready
        self._looked: float | None = None  # when late files were last looked for
        self._turn = 0

    def first_position(self) -> LogPosition:
        return LogPosition(self._config.span.start - self._config.span.start % self._minutes)

    def advance(self, position: LogPosition, needed: int, wanted: int, on_poll: Callable[[], None]) -> None:
        """Waits for the partitions up to the time `needed`, and takes the ready ones up to `wanted`."""
        if position.minute % self._minutes:
            raise UserError(
                f"{self._key}.partition_minutes: the log goes on from {to_datetime(position.minute)}, in the "
                f"middle of a partition of {self._minutes} minutes; keep the old value until that day is over"
            )
        while (start := self._micros(position.minute)) < wanted:
            if self._is_ready(position.minute) or (
                start < needed and self._wait_for(position.minute, on_poll)
            ):
                self._refuse_finer_partitions(position.minute)
                self._fresh.append(position.minute)
            elif start >= needed:
                return
            position.files[position.minute], self._growth = {}, Growth()
            position.minute += self._minutes

    def take(self, position: LogPosition, horizon: int, is_last: bool) -> list[Delivery]:
        """The files of the partitions that `advance` found, and late files. They then count as read."""
        fresh, self._fresh = set(self._fresh), []
        for start in [start for start in position.files if start not in fresh]:
            if self._micros(start + self._minutes) > horizon:
                break
            del position.files[start]
        late = self._late_files(position, [start for start in position.files if start not in fresh], is_last)
        deliveries = []
        for start, files in (
            *late.items(),
            *((start, self._unread(position, start)) for start in sorted(fresh)),
        ):
            times = self._micros(start), self._micros(start + self._minutes)
            for file in files:
                position.files[start][name := self._name_of(file, start)] = file.size
                deliveries.append(Delivery(file, folder_columns(name), times))
        return deliveries

    def _late_files(
        self, position: LogPosition, starts: list[int], is_last: bool
    ) -> dict[int, list[DataFile]]:
        """A file that has grown is read again as a whole, since rows that come twice are left out anyway."""
        now, older = time.monotonic(), starts[:-_NEWEST]
        if self._looked is not None and not is_last and older:
            rate = _REMOTE_LOOKS_A_SECOND if self._is_remote else _LOCAL_LOOKS_A_SECOND
            turns = range(self._turn, self._turn + min(int((now - self._looked) * rate) + 1, len(older)))
            self._turn = turns.stop % len(older)
            starts = sorted(older[turn % len(older)] for turn in turns) + starts[-_NEWEST:]
        self._looked = now
        found = {
            start: files
            for start in starts
            if (files := self._unread(position, start)) and self._is_there(start)
        }
        # No marker says that a late file is whole, so a new one is watched for a while.
        if (age := age_of([file for files in found.values() for file in files], time.time())) < QUIET_SECONDS:
            self._sleep(QUIET_SECONDS - age)
            return {
                start: sorted(set(files) & set(self._unread(position, start)))
                for start, files in found.items()
            }
        return found

    def _unread(self, position: LogPosition, start: int) -> list[DataFile]:
        files = list_if_there(self._template.name(start), self._data)
        return [file for file in files if position.files[start].get(self._name_of(file, start)) != file.size]

    def _name_of(self, file: DataFile, start: int) -> str:
        return file.path.removeprefix(self._template.name(start))

    def _is_there(self, start: int) -> bool:
        return kind_of(ready_path(self._template.name(start), self._data), self._data) is not None

    def _is_ready(self, start: int) -> bool:
        now, end = time.time(), self._end(start)
        # When the clock is set back, an hour's marker may be from the first time that the hour passed.
        is_repeated = end - self._micros(start) / 1e6 > 60 * self._minutes
        if (now < end and (is_repeated or not self._data.ready_marker)) or not self._is_there(start):
            return False
        if self._data.ready_marker:
            return True
        files = list_if_there(self._template.name(start), self._data)
        return self._growth.has_stopped(
            files, now, is_live=now < end + 60 * self._config.data.overdue_minutes
        )

    def _wait_for(self, start: int, on_poll: Callable[[], None]) -> bool:
        """True once the partition is ready, and False if the join goes on without it."""
        if self._micros(start) == self._micros(start + self._minutes):  # daylight saving skips it
            return False
        path, deadline = self._template.name(start), self._end(start) + 60 * self._config.data.overdue_minutes
        has_warned = has_announced = False
        while True:
            # The clock is read before the store, so a partition is overdue only if absent after its deadline.
            is_late = time.time() >= deadline
            if self._is_ready(start):
                return True
            # Without markers, a partition that exists is not missing, but still being written.
            if is_late and (self._data.ready_marker or not kind_of(path, self._data)):
                if self._is_given_up(start, has_warned):
                    return False
                has_warned = True
            elif not has_announced:
                has_announced = True
                log.info("waiting for %s", redact(ready_path(path, self._data)))
            on_poll()
            self._sleep(REMOTE_POLL_SECONDS if self._is_remote else LOCAL_POLL_SECONDS)

    def _is_given_up(self, start: int, has_warned: bool) -> bool:
        """Applies `data.on_missing` to an overdue partition."""
        path, last, choice = self._template.name(start), self._config.span.end, self._config.data.on_missing
        await_root(self._template, self._data)
        shown = redact(ready_path(path, self._data))
        if last is not None and start >= last and choice != "skip":
            raise EndOfLog(shown)
        problem = f"{shown} is overdue"
        if is_unmarked := kind_of(path, self._data) is not None:
            problem += (
                " (the partition is there; if its writer leaves no marker, set data.ready_marker to null)"
            )
        if choice == "fail":
            raise UserError(f"{problem}; supply it and run again, or set data.on_missing to wait or skip")
        # A join without an end that skipped all that is overdue would race past the data.
        latest = int(time.time() // 60) + MINUTES_PER_DAY  # in any time zone
        if choice == "skip" and (
            last is not None
            or self._frontier.is_past(start, path, [self._template], self._minutes, self._data, latest)
        ):
            if is_unmarked:
                log.warning("%s; its files are left out", problem)
            return True
        if not has_warned:
            advice = "With data.on_missing=skip it would count as empty"
            log.warning(
                "%s; waiting on. %s",
                problem,
                advice if choice == "wait" else "It is skipped once a later one is there",
            )
        return False

    def _partition_minutes(self, settings: LogSettings) -> int:
        template, config = self._template, self._config
        layout = read_layout(template.root, self._data.storage_options)
        if layout and layout.timezone != config.timezone:
            raise UserError(f"timezone: {redact(template.root)} was cut in {layout.timezone}; set it to that")
        implied = config.minutes
        if implied % template.resolution or (template.resolution == 60 and implied == MINUTES_PER_DAY):
            implied = 60 if template.resolution == 60 else MINUTES_PER_DAY
        minutes = settings.partition_minutes or (layout.minutes if layout else implied)
        start = config.span.start - config.span.start % minutes
        later = {start + minutes, *(start + days * MINUTES_PER_DAY for days in (1, 28, 29, 30, 31))}
        if template.name(start) in map(template.name, later):
            raise UserError(
                f"{template.key}: {template} gives several partitions of {minutes} minutes one name; put the "
                "date and time in it, as in clicks/%Y%m%d/%H. `ps-trainer partition` cuts a flat log so"
            )
        return minutes

    def _refuse_finer_partitions(self, start: int) -> None:
        # The previous partition is checked too, since in a live run its later minutes have just landed.
        starts = {start, max(start - self._minutes, self._config.span.start)}
        names = {name for each in starts for name in self._template.names_between(each, self._minutes)}
        if unread := first_stored(names, self._data):
            raise UserError(
                f"{self._key}.partition_minutes: {redact(unread)} lies between two partitions of "
                f"{self._minutes} minutes, so its rows would never be read; set it to what one holds"
            )

    def _micros(self, minute: int) -> int:
        return start_micros(minute, self._config.timezone)

    def _end(self, start: int) -> float:
        return end_timestamp(start + self._minutes, self._config.timezone)

    def _sleep(self, seconds: float) -> None:
        if self._stopping.wait(seconds):
            raise Stopped
