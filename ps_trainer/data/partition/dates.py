"""Rewrites the usual spellings of a date and time as ISO 8601, and refuses those with two meanings."""

import re

from ps_trainer.errors import UserError

_MONTHS = "january february march april may june july august september october november december"
_NUMBERS = {name[:size]: at for at, name in enumerate(_MONTHS.split(), 1) for size in (3, 4, None)}
_TIME = (
    r"(?:(?:,? +|[T:])(?P<hour>\d\d?):(?P<minute>\d\d)(?: ?(?P<half>[AP])M)?"
    r" ?(?P<zone>Z|UTC|GMT|[-+]\d\d(?::?\d\d)?)?)?"
)
_WEEKDAY = r"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,? )?"
_SPELLINGS = [
    re.compile(_WEEKDAY + date + _TIME, re.IGNORECASE | re.ASCII)
    for date in (
        r"(?P<year>\d{4})(?P<mark>[-/.])(?P<month>\d\d?)(?P=mark)(?P<day>\d\d?)",
        r"(?P<day>\d\d?)\.(?P<month>\d\d?)\.(?P<year>\d{4})",  # dots put the day first wherever they are used
        r"(?P<day>\d\d?)\.?[-/ ]?(?P<month>[a-z]{3,9})\.?,?[-/ ]?(?P<year>\d{4})",
        r"(?P<month>[a-z]{3,9})\.? (?P<day>\d\d?),? (?P<year>\d{4})",
        r"(?P<one>\d\d?)(?P<mark>[-/])(?P<other>\d\d?)(?P=mark)(?P<year>\d{4})",
    )
]


def to_iso(text: str) -> str | None:
    """`text` has no seconds. Returns None if its spelling is not known."""
    match = next(filter(None, (each.fullmatch(text) for each in _SPELLINGS)), None)
    if not match:
        return None
    if "one" in match.re.groupindex:
        month, day = _month_and_day(match)
    else:
        name, day = match["month"].lower(), int(match["day"])
        month = int(name) if name.isdigit() else _NUMBERS.get(name, 0)
    hour, zone = int(match["hour"] or 0), match["zone"] or ""
    if match["half"]:
        hour = hour % 12 + 12 * (match["half"].upper() == "P")
    zone = "Z" if zone.isalpha() else zone
    return f"{match['year']}-{month:02}-{day:02}T{hour:02}:{match['minute'] or '00'}{zone}"


def _month_and_day(match: re.Match[str]) -> tuple[int, int]:
    low, high = sorted((int(match["one"]), int(match["other"])))
    if 0 < low < high <= 12:
        day_first, month_first = (
            match["mark"].join(each) for each in (("%d", "%m", "%Y"), ("%m", "%d", "%Y"))
        )
        raise UserError(
            f'--time-format: the date in "{match.string}" is ambiguous, since the day or the month may come '
            f"first; give a pattern that starts with {day_first} or {month_first}, and add the time of day "
            "as the log has it, such as %H:%M:%S"
        )
    return low, high
