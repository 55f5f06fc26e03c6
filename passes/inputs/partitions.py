"""Waits until the partitions of a pass are ready, and lists their files."""

import logging
import time
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from threading import Event
from typing import NamedTuple
from zoneinfo import ZoneInfo

from msgspec.structs import replace

from passes.inputs.identity import fingerprint
from passes.inputs.late import LateFiles, LateSearch
from passes.inputs.too_late import LateWarnings, OnLate, log_late
from passes.inputs.trained import TrainedPartition, TrainedPartitions, remembered
from passes.schedule import Ending, ending
from ps_trainer import progress
from ps_trainer.clock import MINUTES_PER_DAY, Pass, to_datetime
from ps_trainer.config import Config
from ps_trainer.config.data import DataSettings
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
    unreadable,
)
from ps_trainer.data.arrival.template import Template, paths_with_spans, refuse_repeats, templates_of
from ps_trainer.data.files import DataFile, list_files
from ps_trainer.data.sources.opening import changed
from ps_trainer.errors import Failure, UserError
from ps_trainer.outages import follows_commit, single_attempt
from ps_trainer.storage import is_url, redact

logger = logging.getLogger("ps_trainer")

OnWait = Callable[[str, float], None]  # called with what is awaited, and since when


class Arrival(NamedTuple):
    files: list[DataFile]
    missing: list[str]  # partitions that were overdue, and are skipped
    sources: dict[str, set[str]]  # by a file's path: the templates that led to it
    late: Sequence[str] = ()  # those of the files that belong to earlier passes, without any login


class _Partition(NamedTuple):
    template: Template
    start: int
    path: str
    ending: Ending | None
    growth: Growth


class Partitions:
    def __init__(
        self,
        config: Config,
        now: Callable[[], float] = time.time,
        on_late: OnLate = log_late,
        is_dry_run: bool = False,
    ) -> None:
        self._zone, self._now, self._is_dry_run = ZoneInfo(config.passes.timezone), now, is_dry_run
        self._first, self._last = config.passes.span
        self._data, self._late = config.data, LateWarnings(config.data, on_late)
        self._search, self._frontier = LateSearch(config, templates_of(config), self._late), Frontier()
        self._minute = self._first  # the start of the pass that is awaited, or that comes next
        self._finished: int | None = None  # the end of the pass that `finish` was last called for
        # The files that the current pass reads from each partition, and the record of those trained so far.
        self._taken: dict[str, list[DataFile]] = {}
        self._trained: TrainedPartitions = {}
        self._sources: dict[str, set[str]] = {}
        self._newest: dict[str, str] = {}  # by template: the pass's last own partition with rows
        self._found: set[str] = set()
        self._left_out: set[str] = set()  # the files that were reported as such
        self.late_files: list[str] = []
        """Those of the current pass, as in its `Arrival`."""
        for paths, span in paths_with_spans(config):
            refuse_repeats([Template(path) for path in paths], span, config.data.partition_minutes)

    def wait(
        self,
        pass_: Pass,
        data: DataSettings,
        on_wait: OnWait,
        stopping: Event,
        trained: TrainedPartitions | None = None,
        on_poll: Callable[[], None] = lambda: None,
        left_out: Collection[str] = (),
    ) -> Arrival | None:
        """Returns None if `stopping` is set while it waits.

        `data` is that of the pass's stage, and `trained` is what `finish` returned for the pass before.
        `left_out` are the late files of passes that a rollback has left out.
        """
        partitions, self._minute = self._of(pass_, data), pass_.start
        find_root = await_root if follows_commit() and not self._found else require_root
        for partition in partitions:
            self._late.forget(partition.path)
            if partition.template.root not in self._found:
                find_root(partition.template, data)
                self._found.add(partition.template.root)
        follows_on = pass_.start == self._finished
        known = dict(trained or {}) if follows_on else self._search.take_over(trained or {})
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
        # The last pass of a run searches every partition that still takes late files.
        late = [
            *self._search.find(known, None if pass_.end == self._last else pass_, is_first=not follows_on)
        ]
        if (whole := self._without_growing(late, stopping)) is None:
            return None
        self._taken, self._trained, self._sources, self._newest, missing = {}, known, {}, {}, []
        for each in whole:
            self._take(each.template, each.partition, each.files, left_out)
            for file in self._taken[each.path]:
                text = "%s landed after pass %s; pass %s trains it"
                logger.info(text, redact(file.path), each.partition.pass_, pass_)
        self.late_files = [redact(path) for path in self._sources]
        for partition, found in zip(partitions, ready, strict=True):
            self._refuse_finer_partitions(partition, data)
            files = _list_partition(partition, data) if found else []
            if not found and partition.ending:
                missing.append(redact(partition.path))
            end = partition.start + data.partition_minutes
            self._take(partition.template, TrainedPartition(partition.start, end, pass_, {}), files, left_out)
            if any(file.size for file in self._taken[partition.path]):
                self._newest[partition.template.text] = partition.path
        self._minute = pass_.end
        # A file is listed twice if one phase's path lies within another's.
        distinct = {file.path: file for files in self._taken.values() for file in files}
        return Arrival([*distinct.values()], missing, self._sources, tuple(self.late_files))

    def finish(self) -> TrainedPartitions:
        """Raises if a file has changed since `wait` listed it. Returns what the next pass needs to know.

        A worker sees only a local file change under it, and not one that changes between two of its splits.
        """
        for path, files in self._taken.items():
            if files:
                now = {file.path: file for file in list_if_there(path, self._data)}
                for file in files:
                    if now.get(file.path, file) != file:
                        raise changed(file)
        for path in self._newest.values():
            mark = fingerprint(path, next(file for file in self._taken[path] if file.size), self._data)
            self._trained[redact(path)] = replace(self._trained[redact(path)], fingerprint=mark)
        self._finished = self._minute
        self._late.close(self._minute)
        return remembered(self._trained, self._minute, self._data.late_hours)

    def find_waiting_files(
        self, trained: TrainedPartitions, left_out: Collection[str] = ()
    ) -> list[LateFiles]:
        """The late files that the next pass would train. Call it when the run ends."""
        with suppress(Failure), single_attempt():
            known = self._search.take_over(trained)
            self._late.look(max((each.end for each in known.values()), default=self._minute))
            found = [
                each._replace(files=[file for file in each.files if redact(file.path) not in left_out])
                for each in self._search.find(known, None)
            ]
            return [each for each in found if each.files]
        return []

    def is_intact(self, trained: TrainedPartitions, start: int, end: int) -> bool:
        """Whether the minutes [start, end) can be trained again, since all that they read is still there."""
        own = {shown: each for shown, each in trained.items() if each.start >= start}
        starts = {each.start for each in own.values()}
        return starts == set(range(start, end, self._data.partition_minutes)) and self._search.has_all(own)

    def _take(
        self,
        template: Template,
        partition: TrainedPartition,
        files: list[DataFile],
        left_out: Collection[str],
    ) -> None:
        path = template.name(partition.start)
        self._late.watch(path, partition.with_files(path, files))
        self._taken[path] = []
        for file in files:
            if (shown := redact(file.path)) not in left_out:
                self._taken[path].append(file)
                self._sources.setdefault(file.path, set()).add(template.text)
            elif shown not in self._left_out:
                self._left_out.add(shown)
                logger.warning("%s is left out with the pass that took it; to train it, rename it", shown)
        self._trained[redact(path)] = partition.with_files(path, self._taken[path])

    def _without_growing(self, late: list[LateFiles], stopping: Event) -> list[LateFiles] | None:
        """No marker says that a late file is whole, so a fresh one is watched a while. None on a stop."""
        age = age_of([file for each in late for file in each.files], self._now())
        if age >= QUIET_SECONDS:
            return late
        with progress.waiting():
            if stopping.wait(QUIET_SECONDS - age):
                return None
        return [
            each._replace(files=sorted(set(each.files) & set(list_if_there(each.path, self._data))))
            for each in late
        ]

    def _of(self, pass_: Pass, data: DataSettings) -> list[_Partition]:
        minutes = data.partition_minutes
        if pass_.start % minutes:
            raise UserError(
                f"data.partition_minutes: the run goes on from {to_datetime(pass_.start):%Y-%m-%d %H:%M}, in "
                f"the middle of a partition of {minutes} minutes; keep the old value until that day is over"
            )
        return [
            _Partition(
                template, start, template.name(start), ending(start, start + minutes, self._zone), Growth()
            )
            for start in range(pass_.start, pass_.end, minutes)
            for template in map(Template, data.path)
        ]

    def _is_ready(self, partition: _Partition, data: DataSettings) -> bool:
        end = partition.ending
        # When the clock is set back, an hour's marker may be from the first time that the hour passed.
        if end and (data.ready_marker is None or end.repeated) and self._now() < end.time:
            return False
        if kind_of(ready_path(partition.path, data), data) is None:
            return False
        if data.ready_marker or self._is_dry_run or not end:
            return True
        now, files = self._now(), list_if_there(partition.path, data)
        return partition.growth.has_stopped(files, now, is_live=now < end.time + 60 * data.overdue_minutes)

    def _is_given_up(self, partition: _Partition, data: DataSettings, has_warned: bool) -> bool:
        """Applies `data.on_missing` to an overdue partition."""
        if not has_warned:
            _refuse_marker_in_file(partition, data)
        # A run without an end that skipped all that is overdue would race past the data, and lose it.
        latest = int(self._now() // 60) + MINUTES_PER_DAY  # in any time zone
        templates, step = [Template(each) for each in data.path], data.partition_minutes
        skips = data.on_missing == "skip" and (
            self._last is not None
            or self._frontier.is_past(partition.start, partition.path, templates, step, data, latest)
        )
        if skips or not has_warned:
            _report_overdue(partition, data, skips, self._is_dry_run)
        return skips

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
            # Without markers, a partition that exists is not missing, but still being written.
            if is_late and (data.ready_marker or not kind_of(partition.path, data)):
                if self._is_given_up(partition, data, has_warned=overdue):
                    return False
                overdue = True
            if not announced:
                announced = True
                on_wait(redact(ready_path(partition.path, data)), self._now())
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


def _list_partition(partition: _Partition, data: DataSettings) -> list[DataFile]:
    with suppress(FileNotFoundError):
        return list_files(partition.path, data)
    await_root(partition.template, data)
    try:
        return list_files(partition.path, data)
    except FileNotFoundError as error:
        raise unreadable(partition.path, data, error) from None


def _report_overdue(partition: _Partition, data: DataSettings, skips: bool, is_dry_run: bool) -> None:
    problem = f"{redact(ready_path(partition.path, data))} is overdue"
    unmarked = kind_of(partition.path, data) is not None
    if unmarked:
        problem += " (the partition is there; if its writer leaves no marker, set data.ready_marker to null)"
    if data.on_missing == "fail":
        raise UserError(f"{problem}; supply it and run again, or set data.on_missing to wait or skip")
    waits = "the job would wait for it" if is_dry_run else "waiting on"
    if data.on_missing == "wait":
        logger.warning("%s; %s. With data.on_missing=skip the run would go on without it", problem, waits)
    elif not skips:
        logger.warning("%s; %s. It is skipped once a later partition is there", problem, waits)
    elif unmarked:
        logger.warning("%s; its files are left out", problem)


def _refuse_marker_in_file(partition: _Partition, data: DataSettings) -> None:
    if data.ready_marker and kind_of(partition.path, data) == "file":
        raise UserError(
            f"data.ready_marker: {redact(partition.path)} is a file, so it cannot hold "
            f"{data.ready_marker}; set data.ready_marker to null"
        )
