"""Parses days, ranges of days and passes into wall-clock minutes."""

import re
from datetime import date, datetime
from typing import Any, NamedTuple

from ps_trainer.clock import MINUTES_PER_DAY, to_datetime, to_minute

_MOMENT = re.compile(r"(\d{4})([-/]?)(\d\d)\2(\d\d)(?:[T ]?(\d\d)(?::?(\d\d)(?::00)?)?)?", re.ASCII)
_LAST_MINUTE = to_minute(datetime(9999, 1, 1))
_FORMS = "write 20240101+7 for seven days, 20240101+ for no end, or 20240101..20240107"


class MinuteRange(NamedTuple):
    """The minutes [start, end); a run that never ends has no end."""

    start: int
    end: int | None


def as_written(value: Any) -> Any:
    """Undoes YAML's reading of `2024-01-01` as a date and of `{a..b}` as a mapping."""
    if isinstance(value, dict) and list(value.values()) == [None]:
        value = next(iter(value))
    return value.isoformat() if isinstance(value, date) else value


def parse_days(text: str) -> MinuteRange:
    bare = re.sub(r"^\{(.*)\}$", r"\1", text.strip())
    first, sign, rest = (part.strip() for part in bare.partition(".." if ".." in bare else "+"))
    start = _parse_moment(first, _FORMS)
    if not sign:
        return MinuteRange(start, start - start % MINUTES_PER_DAY + MINUTES_PER_DAY)
    if sign == "..":
        end = _parse_moment(rest, _FORMS) + (0 if _has_time(rest) else MINUTES_PER_DAY)
        if end <= start:
            raise ValueError(f'"{text}" ends before it starts; put the earlier day first')
        return MinuteRange(start, end)
    if not rest:
        return MinuteRange(start, None)
    if not rest.isdecimal() or not start < start + int(rest) * MINUTES_PER_DAY < _LAST_MINUTE:
        raise ValueError(f'"{rest}" is not a number of days; {_FORMS}')
    return MinuteRange(start, start + int(rest) * MINUTES_PER_DAY)


def parse_pass(text: str, minutes: int) -> int:
    """Returns the first minute of `DAY` or `DAY/PASS`, for passes of `minutes` minutes."""
    fix = "write DAY or DAY/PASS, such as 20240101/6"
    day, slash, number = text.strip().partition("/")
    if slash and not number.isdecimal():
        raise ValueError(f'"{text}" is not a pass; {fix}')
    start, last = _parse_day(day, fix), MINUTES_PER_DAY // minutes
    if slash and not 1 <= int(number) <= last:
        raise ValueError(f'"{text}" is not a pass; those of a day count from 1 to {last}')
    return start + (int(number or 1) - 1) * minutes


def format_days(start: int, end: int) -> str:
    """The text that `parse_days` reads as the minutes [start, end)."""
    first = f"{to_datetime(start):%Y%m%d%H%M}" if start % MINUTES_PER_DAY else f"{to_datetime(start):%Y%m%d}"
    last = f"{to_datetime(end):%Y%m%d%H%M}" if end % MINUTES_PER_DAY else f"{to_datetime(end - 1):%Y%m%d}"
    return f"{first}..{last}"


def _has_time(text: str) -> bool:
    return sum(map(str.isdigit, text)) > len("YYYYMMDD")


def _parse_day(text: str, fix: str) -> int:
    minute = _parse_moment(text, fix)
    if _has_time(text):
        raise ValueError(f'"{text}" has a time of day; {fix}')
    return minute


def _parse_moment(text: str, fix: str) -> int:
    match = _MOMENT.fullmatch(text)
    if not match:
        raise ValueError(f'"{text}" is not a day; {fix}')
    year, month, day, hour, minute = (int(part or 0) for part in match.group(1, 3, 4, 5, 6))
    try:
        return to_minute(datetime(year, month, day, hour, minute))
    except ValueError as error:
        raise ValueError(f'"{text}" is not in the calendar ({error}); write year, month, day') from None
