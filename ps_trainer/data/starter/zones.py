"""Guesses the clock by which a live folder's partitions are named, from when the newest was written."""

import math
import os
from contextlib import suppress
from datetime import datetime
from zoneinfo import ZoneInfo

from ps_trainer.clock import to_minute

_MOST_DELAY_MINUTES = 120  # with which a writer is still taken to go by this host's clock, or by UTC


def guess_zone(minute: int, written: float, local: str) -> str | None:
    """The zone whose clock had just passed `minute` at the Unix time `written`. None if there is none."""
    for name in (local, "UTC"):
        shown = to_minute(datetime.fromtimestamp(written, ZoneInfo(name)).replace(tzinfo=None))
        if 0 <= shown - minute < _MOST_DELAY_MINUTES:
            return name
    hours = math.ceil((minute - written // 60) / 60)
    return f"Etc/GMT{-hours:+}" if -12 <= hours <= 14 else None  # these names have the sign reversed


def local_zone() -> str:
    for name in (os.environ.get("TZ", "").lstrip(":"), os.path.realpath("/etc/localtime")):
        with suppress(KeyError, ValueError, OSError):
            return ZoneInfo(name.rpartition("zoneinfo/")[2].replace("Etc/UTC", "UTC")).key
    return "UTC"
