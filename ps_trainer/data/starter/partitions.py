"""Recognizes the time partitions that a data file lies in."""

import glob
import re
from collections.abc import Collection
from contextlib import suppress
from datetime import datetime, timedelta
from math import gcd
from typing import NamedTuple

from ps_trainer.clock import MINUTES_PER_DAY, to_minute
from ps_trainer.data.features.columns import folder_columns
from ps_trainer.data.files import MARKER
from ps_trainer.storage import open_url

_FOLDER = re.compile(
    r"(?P<before>.*[/=])(?:19|20)\d\d(?P<month>[-_]?|/(?:\w+=)?)[01]\d(?P<day>[-_]?|/(?:\w+=)?)[0-3]\d"
    r"(?:(?P<hour>[-_T]?|/(?:\w+=)?)[0-2]\d(?:(?P<minute>[-_]?|/(?:\w+=)?)[0-5]\d)?)?"
)
_HIVE_VALUE = re.compile(r"(?<==)[^/]*(?=/)")


class Partitioning(NamedTuple):
    templates: list[str]  # several where folders such as `country=de` stand above the times
    first: datetime
    last: datetime
    minutes: int
    has_markers: bool
    has_gaps: bool  # whether a partition is absent before the end of the last day
    columns: set[str]  # the names in its folders that stand for the time, such as `dt` and `hour`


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
    system, marker = open_url(f"{match.string}/{MARKER}")
    each = [_starts(top, times) for top in alike]
    starts = sorted({start for own in each for start in own})
    if not starts:
        return None
    coarsest = 60 if match["hour"] is not None else MINUTES_PER_DAY
    minutes = gcd(coarsest, *map(to_minute, starts))
    end = starts[-1].replace(hour=0, minute=0) + timedelta(days=1)
    return Partitioning(
        [top.replace("%", "%%") + times for top in alike],
        starts[0],
        starts[-1],
        minutes,
        system.exists(marker),
        min(map(len, each)) < (end - starts[0]) // timedelta(minutes=minutes),
        set(folder_columns(f"{match['before'].rpartition('/')[2]}{times}/")),
    )


def _partition_of(file: str) -> re.Match[str] | None:
    """Finds the folder that is named by a time. Only Hive's folders may stand between it and the file."""
    folder = file.rpartition("/")[0]
    while not (match := _FOLDER.fullmatch(folder)) and "=" in folder.rpartition("/")[2]:
        folder = folder.rpartition("/")[0]
    return match


def _starts(top: str, times: str) -> list[datetime]:
    system, path = open_url(top + "x")
    before, starts = path.removesuffix("x"), []
    for name in system.glob(glob.escape(before) + re.sub("%.", "[0-9]" * 2, times.replace("%Y", "%y%y"))):
        with suppress(ValueError):  # digits that are no date
            starts.append(datetime.strptime(name.removeprefix(before), times))
    return starts
