"""Reads a column of times as microseconds since 1970."""

import time
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from functools import lru_cache
from zoneinfo import ZoneInfo

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ps_trainer.data.formats.arrow import as_text
from ps_trainer.data.partition.times import NO_TIME, to_minutes

_EPOCH, _MINUTE, _YEAR = datetime(1970, 1, 1, tzinfo=UTC), 60_000_000, 366 * 86400e6
_NUMBER = r"^\d+(\.\d*)?([eE]\+?\d+)?$"
_SECONDS = r"(?:(?:[T ]|\d{4}:)\d?\d:\d\d:|^\d{12}|\dT\d{4})(?P<seconds>[0-6]\d(?:[.,]\d+)?)"


def to_micros(values: pa.Array, pattern: str | None, zone: ZoneInfo) -> np.ndarray:
    """A value that is no time gives NO_TIME. A time without a zone is one of `zone`."""
    if pa.types.is_temporal(values.type):
        return _of_stored(values, zone)
    if pattern:
        distinct = _texts(values).dictionary_encode()
        parsed = [_by_pattern(text, pattern, zone) for text in distinct.dictionary.to_pylist()]
        return np.array(parsed, np.int64)[distinct.indices.to_numpy()]
    if not pa.types.is_integer(values.type) and values.type != pa.float64():
        values = _texts(values)
        numbers = pc.if_else(pc.match_substring_regex(values, _NUMBER), values, None)
    else:
        numbers = values
    times = _of_epochs(numbers.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False))
    if (others := times == NO_TIME).any():
        times[others] = _of_dates(_texts(values.filter(others)), zone)
    return times


def _texts(values: pa.Array) -> pa.Array:
    return pc.utf8_trim_whitespace(as_text(values).cast(pa.string())).fill_null("")


def _of_stored(values: pa.Array, zone: ZoneInfo) -> np.ndarray:
    has_zone = getattr(values.type, "tz", None)
    values = values.cast(pa.timestamp("us", "UTC" if has_zone else None), safe=False)
    if not has_zone and zone.key != "UTC":
        values = pc.assume_timezone(values, zone.key, ambiguous="earliest", nonexistent="latest")
    return np.maximum(values.cast(pa.int64()).fill_null(NO_TIME).to_numpy(), NO_TIME)


def _of_epochs(numbers: np.ndarray) -> np.ndarray:
    """Tries each unit, of which at most one gives a plausible date."""
    times = np.full(len(numbers), NO_TIME)
    for micros in numbers * 1e6, numbers * 1e3, numbers, numbers / 1e3:
        is_plausible = (micros >= 20 * _YEAR) & (micros <= time.time() * 1e6 + _YEAR)
        times[is_plausible] = micros[is_plausible].round()
    return times


def _of_dates(texts: pa.Array, zone: ZoneInfo) -> np.ndarray:
    """Arrow reads ISO 8601 quickly. Other spellings get their minute from `partition`, plus the seconds."""
    for kind in pa.timestamp("ns"), pa.timestamp("ns", "UTC"):
        with suppress(pa.ArrowInvalid):
            texts[:1].cast(kind)  # A cast takes long to fail for many values.
            return _of_stored(texts.cast(kind), zone)
    minutes = to_minutes(texts, None, ZoneInfo("UTC"))
    has_no_zone = minutes == to_minutes(texts, None, zone)
    local = _of_stored(pa.array(minutes * _MINUTE, pa.timestamp("us")), zone)
    seconds = pc.replace_substring(pc.struct_field(pc.extract_regex(texts, _SECONDS), 0), ",", ".")
    within = (seconds.cast(pa.float64()).fill_null(0).to_numpy() * 1e6).round().astype(np.int64)
    return np.where(minutes == NO_TIME, NO_TIME, np.where(has_no_zone, local, minutes * _MINUTE) + within)


@lru_cache(maxsize=1 << 17)
def _by_pattern(text: str, pattern: str, zone: ZoneInfo) -> int:
    try:
        moment = datetime.strptime(text, pattern)
    except ValueError:
        return NO_TIME
    return max((moment.replace(tzinfo=moment.tzinfo or zone) - _EPOCH) // timedelta(microseconds=1), NO_TIME)
