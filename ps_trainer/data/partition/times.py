"""Reads the times of a log's rows as minutes on the clock that partitions are named by."""

import time
from datetime import datetime
from functools import lru_cache
from zoneinfo import ZoneInfo

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ps_trainer.clock import to_minute
from ps_trainer.data.formats.arrow import as_text
from ps_trainer.data.partition.dates import to_iso
from ps_trainer.errors import UserError

NO_TIME = -1
_YEAR_SECONDS = 366 * 86400
_EARLIEST_EPOCH = 20 * _YEAR_SECONDS
_NUMBER = r"^\d+(\.\d*)?([eE]\+?\d+)?$"
# Ten digits of this kind are not read, since they could be epoch seconds.
_COMPACT = {
    r"^((?:19|20)\d\d)(\d\d)(\d\d)$": r"\1-\2-\3",
    r"^((?:19|20)\d\d)(\d\d)(\d\d)(\d\d)(\d\d)(\d\d)?$": r"\1-\2-\3T\4:\5",
}
_SECONDS = r"((?:[T ]|\d{4}:)\d?\d:\d\d):[0-6]\d([.,]\d+)?"


def to_minutes(values: pa.Array, pattern: str | None, zone: ZoneInfo) -> np.ndarray:
    """A value that is no time gives NO_TIME. A time without a zone is taken to be in `zone` already."""
    try:
        texts = pc.utf8_trim_whitespace(as_text(values).cast(pa.string())).fill_null("")
    except pa.ArrowException:
        raise UserError(f"--time-column: is of type {values.type}; name a column of times") from None
    if not pattern:  # seconds are dropped first, so that few distinct values are left for Python to parse
        for compact, iso in _COMPACT.items():
            texts = pc.replace_substring_regex(texts, compact, iso)
        is_number = pc.match_substring_regex(texts, _NUMBER)
        epochs = _epoch_minutes(pc.if_else(is_number, texts, "0").cast(pa.float64()).to_numpy())
        without_seconds = pc.replace_substring_regex(texts, _SECONDS, r"\1")
        texts = pc.if_else(is_number, pa.array(epochs).cast(pa.string()), without_seconds)
    distinct = texts.dictionary_encode()
    minutes = [_to_minute(text, pattern, zone) for text in distinct.dictionary.to_pylist()]
    return np.array(minutes, np.int64)[distinct.indices.to_numpy()]


def why_no_time(value: object, column: str, pattern: str | None) -> str:
    if value is None:
        return f'there is no value of "{column}"'
    expected = pattern or "epoch seconds or milliseconds, or a date with its year in full"
    return f"{str(value)[:60]!r} is not {expected}; see --time-format"


def _epoch_minutes(numbers: np.ndarray) -> np.ndarray:
    """Tries each unit, of which at most one gives a plausible date. 14102100 is no time, not one in 1970."""
    minutes = np.full(len(numbers), NO_TIME)
    for per_second in 1, 1e3, 1e6, 1e9:
        seconds = numbers / per_second
        is_plausible = (seconds >= _EARLIEST_EPOCH) & (seconds <= time.time() + _YEAR_SECONDS)
        minutes[is_plausible] = seconds[is_plausible] // 60
    return minutes


@lru_cache(maxsize=1 << 17)
def _to_minute(text: str, pattern: str | None, zone: ZoneInfo) -> int:
    try:
        if pattern:
            moment = datetime.strptime(text, pattern)
        elif text.isascii() and text.isdigit():
            moment = datetime.fromtimestamp(60 * int(text), zone)
        else:
            moment = datetime.fromisoformat(to_iso(text) or text.replace(" UTC", "Z"))
        local = moment.astimezone(zone).replace(tzinfo=None) if moment.tzinfo else moment
    except (ValueError, OverflowError):
        return NO_TIME
    return max(to_minute(local), NO_TIME)
