"""Which passes a run consists of, what is due after each, and when an interval is over in real time."""

from collections.abc import Iterator
from datetime import datetime
from typing import NamedTuple
from zoneinfo import ZoneInfo

from ps_trainer.clock import Pass, to_datetime
from ps_trainer.config.passes import PassSettings


class Due(NamedTuple):
    checkpoint: bool
    dump: bool


class Ending(NamedTuple):
    time: float  # Unix time
    repeated: bool  # the clock is set back, and shows minutes of the interval twice


def passes_from(settings: PassSettings, minute: int | None) -> Iterator[Pass]:
    """The passes from a minute on. If the minute lies within a pass, the first is the rest of that pass."""
    first, last = settings.span
    start = first if minute is None else max(minute, first)
    while last is None or start < last:
        end = start - start % settings.minutes + settings.minutes
        if last is not None:
            end = min(end, last)
        yield Pass(start, end, settings.minutes)
        start = end


def is_closing(settings: PassSettings, pass_: Pass) -> bool:
    """Whether it is the last of its day or of the run."""
    return pass_.ends_day or pass_.end == settings.span.end


def due(settings: PassSettings, pass_: Pass) -> Due:
    closing = is_closing(settings, pass_)
    return Due(
        checkpoint=closing or pass_.number % settings.passes_per_checkpoint == 0,
        dump=closing or pass_.number % settings.dump_every == 0,
    )


def ending(start: int, end: int, zone: ZoneInfo) -> Ending | None:
    """The real time at which the wall-clock minutes [start, end) end. None if daylight saving skips them."""
    for minute in reversed(range(start, end)):
        wall = to_datetime(minute)
        first, second = _unix_time(wall, zone, fold=0), _unix_time(wall, zone, fold=1)
        if first <= second:  # the two readings of a skipped minute come in the wrong order
            return Ending(second + 60, repeated=first < second)
    return None


def _unix_time(wall: datetime, zone: ZoneInfo, fold: int) -> float:
    return wall.replace(tzinfo=zone, fold=fold).timestamp()
