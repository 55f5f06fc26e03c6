import json
import time
from datetime import UTC, datetime

import pytest

from ps_trainer.clock import to_minute
from ps_trainer.monitor.state import JobState

VERSION_1 = {
    "version": 1,
    "job": "0123456789abcdef",
    "state": "running",
    "since": 12.5,
    "activity": "training",
    "current": {"day": "20240101", "pass": 3},
    "progress": {"rows": 500, "share": 0.25},
    "error": "none so far",
    "timezone": "Asia/Tokyo",
    "regression": True,
    "processes": [{"role": "server", "index": 0, "host": "a", "pid": 7}],
    "events": [{"time": 3.0, "kind": "restart", "text": "a death", "day": None, "pass": None}],
    "event_counts": {"restart": 1},
}


def test_a_state_file_of_version_1_is_read_and_written_with_the_same_keys(output):
    output.write("logs/state.json", json.dumps(VERSION_1).encode())
    assert json.loads(JobState.read(output).encode()) == VERSION_1 | {"version": 3}


@pytest.mark.parametrize(
    ("end", "in_utc"),
    [
        (datetime(2024, 11, 3, 1), datetime(2024, 11, 3, 5)),
        (datetime(2024, 11, 3, 1, 30), datetime(2024, 11, 3, 6, 30)),
        (datetime(2024, 3, 10, 2), datetime(2024, 3, 10, 7)),
        (datetime(2024, 3, 10, 3), datetime(2024, 3, 10, 7)),
    ],
)
def test_lag_is_right_when_the_clocks_change(end, in_utc, monkeypatch):
    monkeypatch.setattr(time, "time", lambda: in_utc.replace(tzinfo=UTC).timestamp() + 600)
    assert JobState(timezone="America/New_York").lag_seconds(to_minute(end)) == 600
