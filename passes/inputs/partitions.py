"""Waits until the partitions of a pass are ready, and lists their files."""

import logging
import time
from collections.abc import Callable
from threading import Event
from typing import Any, NamedTuple
from zoneinfo import ZoneInfo

from passes.inputs.late import LateFiles
from passes.inputs.template import Template, refuse_repeats
from passes.schedule import Ending, ending
from ps_trainer import progress
from ps_trainer.clock import Pass, to_datetime
from ps_trainer.config import Config
from ps_trainer.config.data import DataSettings
from ps_trainer.config.days import MinuteRange, parse_pass
from ps_trainer.data.files import DataFile, list_files
from ps_trainer.errors import UserError
from ps_trainer.storage import describe, is_url, open_url, redact, retrying

logger = logging.getLogger("ps_trainer")

LOCAL_POLL_SECONDS = 0.25
REMOTE_POLL_SECONDS = 2.0

OnWait = Callable[[str, float], None]  # is told what is awaited, and since when


class Arrival(NamedTuple):
    files: list[DataFile]
    missing: list[str]  # partitions that were overdue, and are skipped


class _Partition(NamedTuple):
    template: Template
    start: int
    path: str
    ending: Ending | None


class Partitions:
    def __init__(self, config: Config, now: Callable[[], float] = time.time) -> None:
        self._zone = ZoneInfo(config.passes.timezone)
        self._first = config.passes.span.start
        self._now = now
        self._late = LateFiles()
        self._found: set[str] = set()
        for paths, span in _paths_by_stage(config):
            refuse_repeats([Template(path) for path in paths], span, config.data.partition_minutes)

    def wait(self, pass_: Pass, data: DataSettings, on_wait: OnWait, stopping: Event) -> Arrival | None:
        """`data` is that of the pass's stage. Returns None if `stopping` is set while it waits."""
        partitions = self._of(pass_, data)
        for partition in partitions:
            self._late.forget(partition.path)
            if partition.template.root not in self._found:
                _require_root(partition.template, data)
                self._found.add(partition.template.root)
        self._late.look_if_due()
        ready = []
        for partition in partitions:
            found = self._is_ready(partition, data) or self._wait_for(partition, data, on_wait, stopping)
            if found is None:
                return None
            ready.append(found)
        # Listed only now, so that what landed while a later partition was awaited is trained too.
        arrival = Arrival([], [])
        for partition, found in zip(partitions, ready, strict=True):
            self._refuse_finer_partitions(partition, data)
            try:
                files = list_files(partition.path, data) if found else []
            except OSError as error:
                raise _unreadable(partition.path, data, error) from None
            arrival.files.extend(files)
            if not found and partition.ending:
                arrival.missing.append(redact(partition.path))
            self._late.watch(partition.path, files, data)
        return arrival

    def warn_of_late_files(self) -> None:
        """`wait` does this now and then. Call it once more when the run ends."""
        self._late.look()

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
        return _kind(_ready_path(partition, data), data) is not None

    def _wait_for(
        self, partition: _Partition, data: DataSettings, on_wait: OnWait, stopping: Event
    ) -> bool | None:
        """True once it is ready, False if the pass goes on without it, None when stopping."""
        if partition.ending is None:
            return False
        _refuse_marker_in_file(partition, data)
        self._refuse_finer_partitions(partition, data)
        deadline = partition.ending.time + data.overdue_minutes * 60
        announced = overdue = False
        while True:
            # The time is read first: only what is absent after the deadline is overdue.
            is_late = self._now() >= deadline
            if self._is_ready(partition, data):
                self._late.look()
                return True
            if is_late and not overdue:
                overdue = True
                if _give_up(partition, data):
                    return False
            if not announced:
                announced = True
                on_wait(redact(_ready_path(partition, data)), self._now())
            self._late.look_if_due()
            with progress.waiting():
                if stopping.wait(REMOTE_POLL_SECONDS if is_url(partition.path) else LOCAL_POLL_SECONDS):
                    return None

    def _refuse_finer_partitions(self, partition: _Partition, data: DataSettings) -> None:
        """Refuses folders between two partitions' names, which `%H%M` allows and nothing would read."""
        minutes = data.partition_minutes
        # The previous partition is checked again, since in a live run its later minutes have just landed.
        starts = {partition.start, max(partition.start - minutes, self._first)}
        names = {name for start in starts for name in partition.template.names_between(start, minutes)}
        if unread := _first_stored(names, data):
            raise UserError(
                f"data.partition_minutes: {redact(unread)} lies between two partitions of {minutes} minutes, "
                "so its rows would never be trained; set it to what one partition holds"
            )


def _paths_by_stage(config: Config) -> list[tuple[tuple[str, ...], MinuteRange]]:
    first, last = config.passes.span
    stages = [stage for stage in config.stages if stage.path]
    paths = [config.data.path, *(stage.path or () for stage in stages)]
    starts = [first, *(max(first, parse_pass(stage.start, config.passes.minutes)) for stage in stages)]
    ends = [*(start if last is None else min(start, last) for start in starts[1:]), last]
    return [(path, MinuteRange(start, end)) for path, start, end in zip(paths, starts, ends, strict=True)]


def _ready_path(partition: _Partition, data: DataSettings) -> str:
    """What must exist for the partition to be ready."""
    return f"{partition.path.rstrip('/')}/{data.ready_marker}" if data.ready_marker else partition.path


def _give_up(partition: _Partition, data: DataSettings) -> bool:
    """Applies `data.on_missing` to an overdue partition."""
    _require_root(partition.template, data)  # an unmounted volume must not pass for an empty hour
    _refuse_marker_in_file(partition, data)
    problem = f"{redact(_ready_path(partition, data))} is overdue"
    unmarked = _kind(partition.path, data) is not None
    if unmarked:
        problem += " (the partition is there; if its writer leaves no marker, set data.ready_marker to null)"
    if data.on_missing == "fail":
        raise UserError(f"{problem}; supply it and run again, or set data.on_missing to wait or skip")
    if data.on_missing == "wait":
        logger.warning("%s; waiting on. With data.on_missing=skip the run would go on without it", problem)
    elif unmarked:
        logger.warning("%s; its files are left out", problem)
    return data.on_missing == "skip"


def _require_root(template: Template, data: DataSettings) -> None:
    if _kind(template.root, data) is None:
        raise UserError(
            f"data.path: {redact(template.root)} does not exist; correct the path "
            "(a relative one starts at the config file's folder)"
        )


def _refuse_marker_in_file(partition: _Partition, data: DataSettings) -> None:
    if data.ready_marker and _kind(partition.path, data) == "file":
        raise UserError(
            f"data.ready_marker: {redact(partition.path)} is a file, so it cannot hold "
            f"{data.ready_marker}; set data.ready_marker to null"
        )


def _kind(url: str, data: DataSettings) -> str | None:
    """`file`, `directory` or None. Unlike fsspec's `exists`, it does not take a refusal for absence."""
    return _ask_store(url, data, lambda fs, path: fs.info(path)["type"])


def _first_stored(urls: set[str], data: DataSettings) -> str | None:
    """One listing for each parent folder, instead of one request for each name."""
    urls = {url.rstrip("/") for url in urls}
    for parent in sorted({url.rpartition("/")[0] for url in urls}):
        names = _ask_store(parent, data, lambda fs, path: fs.ls(path, detail=False)) or ()
        if stored := urls & {f"{parent}/{name.rstrip('/').rpartition('/')[2]}" for name in names}:
            return min(stored)
    return None


def _ask_store(url: str, data: DataSettings, request: Callable[[Any, str], Any]) -> Any:
    """Makes a request of a URL's filesystem. Returns None if nothing is there."""
    fs, path = open_url(url, data.storage_options)
    try:
        return retrying(lambda: request(fs, path))
    except (FileNotFoundError, NotADirectoryError):
        return None
    except Exception as error:
        raise _unreadable(url, data, error) from None


def _unreadable(url: str, data: DataSettings, error: Exception) -> UserError:
    cause = describe(error, url, data.storage_options)
    return UserError(f"data.path: cannot read {redact(url)}: {cause}; check the path and who may read it")
