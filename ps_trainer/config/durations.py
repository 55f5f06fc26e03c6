"""Parses durations such as `90s`, `10m`, `2h` and `7d`."""

import re

_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400}
_DURATION = re.compile(r"(\d{1,7}(?:\.\d{1,6})?) ?([smhd])", re.ASCII)


def parse_duration(text: str) -> float:
    """Returns the seconds."""
    if not (match := _DURATION.fullmatch(text.strip())):
        raise ValueError(f'"{text}" is not a duration; write a number and its unit, as in 90s, 10m, 2h or 7d')
    return float(match[1]) * _SECONDS[match[2]]
