"""Recognizes the time partitions that a data file lies in."""

import glob
import re
from contextlib import suppress
from datetime import datetime, timedelta
from math import gcd
from typing import NamedTuple

from ps_trainer.clock import MINUTES_PER_DAY, to_minute
from ps_trainer.data.files import MARKER
from ps_trainer.storage import open_url

_FOLDER = re.compile(
    r"(?P<before>.*[/=])(?:19|20)\d\d(?P<month>[-_]?|/(?:\w+=)?)[01]\d(?P<day>[-_]?|/(?:\w+=)?)[0-3]\d"
    r"(?:(?P<hour>[-_T]?|/(?:\w+=)?)[0-2]\d(?:(?P<minute>[-_]?|/(?:\w+=)?)[0-5]\d)?)?"
)


class Partitioning(NamedTuple):
    template: str
    first: datetime
    last: datetime
    minutes: int
    has_markers: bool
    has_gaps: bool  # whether a partition is absent before the end of the last day


def find_partitioning(folder: str) -> Partitioning | None:
    """Infers the partitions from the name of one partition's folder and from the others that exist."""
    match = _FOLDER.fullmatch(folder)
    if not match:
        return None
    fields = {"month": "%m", "day": "%d", "hour": "%H", "minute": "%M"}
    times = "%Y" + "".join(match[name] + field for name, field in fields.items() if match[name] is not None)
    system, path = open_url(match["before"] + "x")
    before = path.removesuffix("x")
    pattern = glob.escape(before) + re.sub("%.", "[0-9]" * 2, times.replace("%Y", "%y%y"))
    starts = []
    for name in sorted(system.glob(pattern)):
        with suppress(ValueError):  # digits that are no date
            starts.append(datetime.strptime(name.removeprefix(before), times))
    if not starts:
        return None
    coarsest = 60 if match["hour"] is not None else MINUTES_PER_DAY
    minutes = gcd(coarsest, *map(to_minute, starts))
    end = starts[-1].replace(hour=0, minute=0) + timedelta(days=1)
    return Partitioning(
        match["before"].replace("%", "%%") + times,
        starts[0],
        starts[-1],
        minutes,
        system.exists(f"{before}{folder[match.end('before') :]}/{MARKER}"),
        len(starts) < (end - starts[0]) // timedelta(minutes=minutes),
    )
