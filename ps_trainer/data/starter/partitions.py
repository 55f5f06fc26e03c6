"""Recognizes the time partitions that a data file lies in."""

import glob
import re
import time
from collections.abc import Collection
from contextlib import suppress
from datetime import datetime
from math import gcd
from typing import NamedTuple

from ps_trainer.clock import MINUTES_PER_DAY, to_datetime, to_minute
from ps_trainer.data.features.columns import folder_columns
from ps_trainer.data.files import DEFAULTS, MARKER, list_files
from ps_trainer.data.partition.folder import read_layout
from ps_trainer.data.starter.zones import guess_zone, local_zone
from ps_trainer.storage import open_url

_FOLDER = re.compile(
    r"(?P<before>.*[/=])(?:19|20)\d\d(?P<month>[-_]?|/(?:\w+=)?)[01]\d(?P<day>[-_]?|/(?:\w+=)?)[0-3]\d"
    r"(?:(?P<hour>[-_T]?|/(?:\w+=)?)[0-2]\d(?:(?P<minute>[-_]?|/(?:\w+=)?)[0-5]\d)?)?"
)
_HIVE_VALUE = re.compile(r"(?<==)[^/]*(?=/)")


class Partitioning(NamedTuple):
    templates: list[str]  # several where folders such as `country=de` stand above the times
    start: int  # the first minute of the first partition
    end: int  # of the last one that is ready
    minutes: int
    timezone: str | None  # None if nothing shows it
    has_markers: bool
    has_gaps: bool  # whether a partition between those two is absent, or lacks its marker
    columns: set[str]  # the names in its folders that stand for the time, such as `dt` and `hour`
    root: str  # the folder above the times


def find_partitioning(file: str, others: Collection[str]) -> Partitioning | None:
    """Infers the partitions from the folders of a file. `others` are the files that it was chosen from."""
    match = _partition_of(file)
    if not match:
        return None
    # Folders that differ only in the values of Hive's columns are parts of the same data.
    tops = {other["before"] for other in map(_partition_of, {match.string + "/", *others}) if other}
    alike = sorted(top for top in tops if _HIVE_VALUE.sub("", top) == _HIVE_VALUE.sub("", match["before"]))
    fields = {"month": "%m", "day": "%d", "hour": "%H", "minute": "%M"}
    times = "%Y" + "".join(match[name] + field for name, field in fields.items() if match[name] is not None)
    present = [_starts(top, times) for top in alike]
    starts = sorted(set().union(*present))
    if not starts:
        return None
    marked = [_starts(top, f"{times}/{MARKER}") for top in alike]
    has_markers = uses_markers(present, marked)
    ready = marked if has_markers else present
    layout = read_layout(root := match["before"].rpartition("/")[0])
    minutes = gcd(60 if match["hour"] is not None else MINUTES_PER_DAY, *starts)
    if layout and layout.template == times and not any(start % layout.minutes for start in starts):
        minutes = layout.minutes
    end = max(set().union(*ready)) + minutes
    top = next(top for top, own in zip(alike, present, strict=True) if starts[-1] in own)
    newest = top + to_datetime(starts[-1]).strftime(times)
    is_over = has_markers and end > starts[-1]
    return Partitioning(
        [top.replace("%", "%%") + times for top in alike],
        starts[0],
        end,
        minutes,
        layout.timezone if layout else _zone_of(newest, starts[-1], minutes, is_over),
        has_markers,
        any(not own.issuperset(range(starts[0], end, minutes)) for own in ready),
        set(folder_columns(f"{match['before'].rpartition('/')[2]}{times}/")),
        root,
    )


def uses_markers(present: list[set[int]], marked: list[set[int]]) -> bool:
    """Whether the writer marks what it has finished. Its newest partitions may be unfinished."""
    if not (newest := max(set().union(*marked), default=None)):
        return False
    finished = sum(start <= newest for own in present for start in own)
    return 2 * sum(map(len, marked)) > finished


def _zone_of(newest: str, start: int, minutes: int, is_over: bool) -> str | None:
    files = list_files(f"{newest}/{MARKER}" if is_over else newest, DEFAULTS)
    written = max((file.modified for file in files), default=0)
    if minutes > 60 or time.time() - written > 3 * 3600:  # only a live folder shows its clock
        return None
    return guess_zone(start + minutes * is_over, written, local_zone())


def _partition_of(file: str) -> re.Match[str] | None:
    """Finds the folder that is named by a time. Only Hive's folders may stand between it and the file."""
    folder = file.rpartition("/")[0]
    while not (match := _FOLDER.fullmatch(folder)) and "=" in folder.rpartition("/")[2]:
        folder = folder.rpartition("/")[0]
    return match


def _starts(top: str, times: str) -> set[int]:
    system, path = open_url(top + "x")
    before, starts = path.removesuffix("x"), set()
    # s3fs would send the start of a name, such as "dt=", as a prefix, which S3's directory buckets refuse.
    folder, slash, stem = before.rpartition("/")
    digits = re.sub("%.", "[0-9]" * 2, times.replace("%Y", "%y%y"))
    for name in system.glob(glob.escape(folder + slash) + "?" * len(stem) + digits):
        with suppress(ValueError):  # another stem, or digits that are no date
            starts.add(to_minute(datetime.strptime(name.removeprefix(before), times)))
    return starts
