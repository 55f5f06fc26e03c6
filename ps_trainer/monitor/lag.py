"""How far behind the present a pass is."""

import time
from zoneinfo import ZoneInfo

from ps_trainer.clock import to_datetime


def lag_seconds(end: int, timezone: str) -> float:
    """The time since the wall-clock minute `end` in the job's timezone; 0 if that is still to come."""
    # A minute that daylight saving repeats is over after its second time.
    last_minute = to_datetime(end - 1).replace(tzinfo=ZoneInfo(timezone), fold=1)
    return max(0.0, time.time() - (last_minute.timestamp() + 60))
