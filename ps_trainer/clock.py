"""Passes as intervals of wall-clock minutes, counted from 1970-01-01 00:00 in the job's timezone."""

from datetime import datetime, timedelta
from typing import NamedTuple
from zoneinfo import ZoneInfo

MINUTES_PER_DAY = 1440
_EPOCH = datetime(1970, 1, 1)


def to_minute(moment: datetime) -> int:
    return (moment - _EPOCH) // timedelta(minutes=1)


def to_datetime(minute: int) -> datetime:
    return _EPOCH + timedelta(minutes=minute)


def minute_at(timestamp: float, timezone: str) -> int:
    return to_minute(datetime.fromtimestamp(timestamp, ZoneInfo(timezone)).replace(tzinfo=None))


def end_timestamp(end: int, timezone: str) -> float:
    """When the wall-clock minutes before `end` are over. If daylight saving repeats them: the second time."""
    return to_datetime(end - 1).replace(tzinfo=ZoneInfo(timezone), fold=1).timestamp() + 60


def start_micros(minute: int, timezone: str) -> int:
    """The microseconds since 1970 at which the wall clock first shows this minute, or has jumped past it."""
    moment = to_datetime(minute).replace(tzinfo=ZoneInfo(timezone))
    while moment.timestamp() > moment.replace(fold=1).timestamp():  # as only a skipped minute's readings are
        moment += timedelta(minutes=1)
    return int(moment.timestamp()) * 1_000_000


class Pass(NamedTuple):
    """The minutes [start, end). The first pass after `minutes` was changed may be shorter than that."""

    start: int
    end: int
    minutes: int

    @property
    def day(self) -> str:
        return f"{to_datetime(self.start):%Y%m%d}"

    @property
    def day_number(self) -> int:
        return self.start // MINUTES_PER_DAY

    @property
    def number(self) -> int:
        """Counts from 1 each day."""
        return self.start % MINUTES_PER_DAY // self.minutes + 1

    @property
    def ends_day(self) -> bool:
        return self.end % MINUTES_PER_DAY == 0

    def __str__(self) -> str:
        return f"{self.day}/{self.number}"
