"""The times of a log's rows, as minutes on the clock that partitions are named by."""

import time
from datetime import datetime
from zoneinfo import ZoneInfo

import numpy as np
import pyarrow as pa

from ps_trainer.clock import to_minute
from ps_trainer.data.arrow import as_text

NO_TIME = -1
_YEAR_SECONDS = 366 * 86400
_EARLIEST_EPOCH = 20 * _YEAR_SECONDS


def to_minutes(values: pa.Array, pattern: str | None, zone: ZoneInfo) -> np.ndarray:
    """NO_TIME for what is none. A time without a zone is taken to be on that clock already."""
    distinct = as_text(values).dictionary_encode(null_encoding="encode")
    minutes = [_to_minute(text, pattern, zone) for text in distinct.dictionary.to_pylist()]
    return np.array(minutes, np.int64)[distinct.indices.to_numpy()]


def _to_minute(text: str | None, pattern: str | None, zone: ZoneInfo) -> int:
    if not isinstance(text, str):
        return NO_TIME
    try:
        moment = datetime.strptime(text.strip(), pattern) if pattern else _parse(text.strip(), zone)
        return max(
            to_minute(moment.astimezone(zone).replace(tzinfo=None) if moment.tzinfo else moment), NO_TIME
        )
    except (ValueError, OverflowError):
        return NO_TIME


def _parse(text: str, zone: ZoneInfo) -> datetime:
    if text[4:5] == "-" or text[8:9] == "T":
        return datetime.fromisoformat(text.replace(" UTC", "Z"))
    # Only one unit gives a plausible date. So 14102100 and 2024010113 are refused, and not misread.
    number, latest = float(text), time.time() + _YEAR_SECONDS
    for per_second in 1, 1e3, 1e6, 1e9:
        if _EARLIEST_EPOCH <= number / per_second <= latest:
            return datetime.fromtimestamp(number // per_second, zone)
    raise ValueError(text)
