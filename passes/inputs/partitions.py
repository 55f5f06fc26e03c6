"""Waits until the partitions of a pass are ready, and lists their files."""

import logging
import time
from collections.abc import Callable
from contextlib import suppress
from threading import Event
from typing import NamedTuple
from zoneinfo import ZoneInfo

from passes.inputs.late import LateWarnings, OnLate, TrainedPartition, TrainedPartitions, log_late
from passes.inputs.lookups import await_root, first_stored, kind_of, require_root, unreadable
from passes.inputs.template import Template, refuse_repeats
from passes.schedule import Ending, ending
from ps_trainer import progress
from ps_trainer.clock import Pass, to_datetime
from ps_trainer.config import Config
from ps_trainer.config.data import DataSettings
from ps_trainer.config.days import MinuteRange, parse_pass
from ps_trainer.data.files import DataFile, list_files
from ps_trainer.data.sources.opening import changed
from ps_trainer.errors import Failure, UserError
from ps_trainer.outages import follows_commit, single_attempt
from ps_trainer.storage import is_url, redact

logger = logging.getLogger("ps_trainer")

LOCAL_POLL_SECONDS = 0.25
REMOTE_POLL_SECONDS = 2.0

OnWait = Callable[[str, float], None]  # called with what is awaited, and since when


class Arrival(NamedTuple):
    files: list[DataFile]
    missing: list[str]  # partitions that were overdue, and are skipped
    sources: dict[str, str]  # by a file's path: the template that led to it


class _Partition(NamedTuple):
    template: Template
    start: int
    path: str
    ending: Ending | None


class Partitions:
    def __init__(
        self, config: Config, now: Callable[[], float] = time.time, on_late: OnLate = log_late
    ) -> None:
        self._zone = ZoneInfo(config.passes.timezone)
        self._first = config.passes.span.start
        self._now = now
        self._data, self._late = config.data, LateWarnings(config.data, on_late)
        self._templates = [Template(path) for paths, _ in _paths_with_spans(config) for path in paths]
        self._minute = self._first  # the start of the pass that is awaited, or that comes next
        # The files that the current pass reads from each partition, and the record of those trained so far.
        self._taken: dict[str, list[DataFile]] = {}
        self._trained: TrainedPartitions = {}
        self._sources: dict[str, str] = {}
        self._found: set[str] = set()
        for paths, span in _paths_with_spans(config):
            refuse_repeats([Template(path) for path in paths], span, config.data.partition_minutes)

    def wait(
        self,
        pass_: Pass,
        data: DataSettings,
        on_wait: OnWait,
        stopping: Event,
        trained: TrainedPartitions | None = None,
        on_poll: Callable[[], None] = lambda: None,
    ) -> Arrival | None:
        """Returns None if `stopping` is set while it waits.

        `data` is that of the pass's stage, and `trained` is what `finish` returned for the pass before.
        """
        partitions, self._minute = self._of(pass_, data), pass_.start
        find_root = await_root if follows_commit() and not self._found else require_root
        for partition in partitions:
            self._late.forget(partition.path)
            if partition.template.root not in self._found:
                find_root(partition.template, data)
                self._found.add(partition.template.root)
        self._late.look_if_due(pass_.start)
        ready = []
        for partition in partitions:
            found = self._is_ready(partition, data) or self._wait_for(
                partition, data, on_wait, stopping, on_poll
            )
            if found is None:
                return None
            ready.append(found)
        # Files are listed after all the waiting, so that those that landed meanwhile are trained too.
        self._taken, self._trained, self._sources, missing = {}, {}, {}, []
        for file, own in self._take_late_files(pass_.start, trained or {}):
            logger.info("%s landed after pass %s; pass %s trains it", file, own, pass_)
        for partition, found in zip(partitions, ready, strict=True):
            self._refuse_finer_partitions(partition, data)
            files = _list_partition(partition, data) if found else []
            if not found and partition.ending:
                missing.append(redact(partition.path))
            end = partition.start + data.partition_minutes
            self._take(partition.template, TrainedPartition(partition.start, end, pass_, {}), files)
        self._minute = pass_.end
        return Arrival([file for files in self._taken.values() for file in files], missing, self._sources)

    def finish(self) -> TrainedPartitions:
        """Raises if a file has changed since `wait` listed it. Returns what the next pass needs to know.

        A worker sees only a local file change under it, and not one that changes between two of its splits.
        """
        for path, files in self._taken.items():
            if files:
                now = {file.path: file for file in self._list_if_there(path)}
                for file in files:
                    if now.get(file.path, file) != file:
                        raise changed(file)
        return {
            path: each
            for path, each in self._trained.items()
            if each.takes_late_files(self._minute, self._data)
        }

    def leave_out(self, pass_: Pass, trained: TrainedPartitions) -> TrainedPartitions:
        """Replaces `wait` and `finish` for a pass that is left out. Its late files are left out too."""
        self._taken, self._trained, self._minute = {}, {}, pass_.end
        for file, own in self._take_late_files(pass_.start, trained):
            logger.warning("%s landed after pass %s, and is left out with pass %s", file, own, pass_)
        return dict(self._trained)

    def warn_of_late_files(self, trained: TrainedPartitions) -> None:
        """Call it when the run ends, with what `finish` returned last."""
        self._late.look(self._minute)
        with suppress(Failure), single_attempt():
            for file, own in self._take_late_files(self._minute, trained):
                logger.warning("%s landed after pass %s; to train it, add a day to passes.days", file, own)

    def _take(self, template: Template, partition: TrainedPartition, files: list[DataFile]) -> None:
        path = template.name(partition.start)
        self._taken[path] = files
        self._sources |= {file.path: template.text for file in files}
        self._trained[redact(path)] = partition = partition.with_files(path, files)
        self._late.watch(path, partition)

    def _take_late_files(self, minute: int, trained: TrainedPartitions) -> list[tuple[str, Pass]]:
        """Adds late files to the pass that starts at this minute. Returns their names and own passes."""
        found = []
        for shown, partition in trained.items():
            # A partition that no template in data.path matches any more is forgotten.
            template = next(
                (each for each in self._templates if redact(each.name(partition.start)) == shown), None
            )
            if not template or not partition.takes_late_files(minute, self._data):
                continue
            path = template.name(partition.start)
            # A partition that was skipped as overdue is not read until it has its marker.
            is_ready = partition.sizes or kind_of(_ready_path(path, self._data), self._data)
            files = self._list_if_there(path) if is_ready else []
            if partition.was_rewritten(path, files):
                self._take(template, partition, [])
                self._late.warn(path, files)
                continue
            self._take(template, partition, late := partition.unknown(path, files))
            found += [(redact(file.path), partition.pass_) for file in late]
        return found

    def _list_if_there(self, path: str) -> list[DataFile]:
        """A partition that is gone has no files, since users delete old data."""
        with suppress(FileNotFoundError):
            return list_files(path, self._data)
        return []

    def _of(self, pass_: Pass, data: DataSettings) -> list[_Partition]:
        minutes = data.partition_minutes
        if pass_.start % minutes:
            raise UserError(
                f"data.partition_minutes: the run goes on from {to_datetime(pass_.start):%Y-%m-%d %H:%M}, in "
                f"the middle of a partition of {minutes} minutes; keep the old value until that day is over"
            )
        return [
            _Partition(template, start, template.name(start), ending(start, start + minutes, self._zone))
            for start in range(pass_.start, pass_.end, minutes)
            for template in map(Template, data.path)
        ]

    def _is_ready(self, partition: _Partition, data: DataSettings) -> bool:
        end = partition.ending
        # When the clock is set back, an hour's marker may be from the first time that the hour passed.
        if end and (data.ready_marker is None or end.repeated) and self._now() < end.time:
            return False
        return kind_of(_ready_path(partition.path, data), data) is not None

    def _wait_for(
        self,
        partition: _Partition,
        data: DataSettings,
        on_wait: OnWait,
        stopping: Event,
        on_poll: Callable[[], None],
    ) -> bool | None:
        """True once it is ready, False if the pass goes on without it, None when stopping."""
        if partition.ending is None:
            return False
        _refuse_marker_in_file(partition, data)
        self._refuse_finer_partitions(partition, data)
        deadline = partition.ending.time + data.overdue_minutes * 60
        announced = overdue = False
        while True:
            # The clock is read before the store, so a partition is overdue only if absent after its deadline.
            is_late = self._now() >= deadline
            if is_late and not overdue:
                await_root(partition.template, data)
            if self._is_ready(partition, data):
                self._late.look(self._minute)
                return True
            if is_late and not overdue:
                overdue = True
                if _give_up(partition, data):
                    return False
            if not announced:
                announced = True
                on_wait(redact(_ready_path(partition.path, data)), self._now())
            self._late.look_if_due(self._minute)
            on_poll()
            with progress.waiting():
                if stopping.wait(REMOTE_POLL_SECONDS if is_url(partition.path) else LOCAL_POLL_SECONDS):
                    return None

    def _refuse_finer_partitions(self, partition: _Partition, data: DataSettings) -> None:
        """Refuses folders between two partitions' names, which `%H%M` allows and nothing would read."""
        minutes = data.partition_minutes
        # The previous partition is checked again, since in a live run its later minutes have just landed.
        starts = {partition.start, max(partition.start - minutes, self._first)}
        names = {name for start in starts for name in partition.template.names_between(start, minutes)}
        if unread := first_stored(names, data):
            raise UserError(
                f"data.partition_minutes: {redact(unread)} lies between two partitions of {minutes} minutes, "
                "so its rows would never be trained; set it to what one partition holds"
            )


def _paths_with_spans(config: Config) -> list[tuple[tuple[str, ...], MinuteRange]]:
    first, last = config.passes.span
    stages = [stage for stage in config.stages if stage.path]
    paths = [config.data.path, *(stage.path or () for stage in stages)]
    starts = [first, *(max(first, parse_pass(stage.start, config.passes.minutes)) for stage in stages)]
    ends = [*(start if last is None else min(start, last) for start in starts[1:]), last]
    own = [(phase.path, config.passes.span) for phase in config.train.phases if phase.path]
    return [
        (path, MinuteRange(start, end)) for path, start, end in zip(paths, starts, ends, strict=True)
    ] + own


def _list_partition(partition: _Partition, data: DataSettings) -> list[DataFile]:
    with suppress(FileNotFoundError):
        return list_files(partition.path, data)
    await_root(partition.template, data)
    try:
        return list_files(partition.path, data)
    except FileNotFoundError as error:
        raise unreadable(partition.path, data, error) from None


def _ready_path(path: str, data: DataSettings) -> str:
    """What must exist for the partition to be ready."""
    return f"{path.rstrip('/')}/{data.ready_marker}" if data.ready_marker else path


def _give_up(partition: _Partition, data: DataSettings) -> bool:
    """Applies `data.on_missing` to an overdue partition."""
    _refuse_marker_in_file(partition, data)
    problem = f"{redact(_ready_path(partition.path, data))} is overdue"
    unmarked = kind_of(partition.path, data) is not None
    if unmarked:
        problem += " (the partition is there; if its writer leaves no marker, set data.ready_marker to null)"
    if data.on_missing == "fail":
        raise UserError(f"{problem}; supply it and run again, or set data.on_missing to wait or skip")
    if data.on_missing == "wait":
        logger.warning("%s; waiting on. With data.on_missing=skip the run would go on without it", problem)
    elif unmarked:
        logger.warning("%s; its files are left out", problem)
    return data.on_missing == "skip"


def _refuse_marker_in_file(partition: _Partition, data: DataSettings) -> None:
    if data.ready_marker and kind_of(partition.path, data) == "file":
        raise UserError(
            f"data.ready_marker: {redact(partition.path)} is a file, so it cannot hold "
            f"{data.ready_marker}; set data.ready_marker to null"
        )
