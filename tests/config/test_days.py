"""Every spelling of `passes.days`."""

from datetime import datetime

import pytest

from ps_trainer.clock import to_minute

NEW_YEAR = to_minute(datetime(2024, 1, 1))


@pytest.mark.parametrize(
    ("days", "first_hour", "last_hour"),
    [
        ("20240101", 0, 24),
        ("2024-01-01", 0, 24),
        ("20240101+7", 0, 168),
        ("2024-01-01 + 7", 0, 168),
        ("20240101+", 0, None),
        ("20240101..20240107", 0, 168),
        ("20240101..20240101", 0, 24),
        ("{20240101..20240107}", 0, 168),
        ("'{20240101..20240107}'", 0, 168),
        ("{2024-01-01..2024-03-01}", 0, 61 * 24),
        ("20240101..202401021300", 0, 37),
        ("202401011300", 13, 24),
        ("202401011300+", 13, None),
        ("202401011300+1", 13, 37),
        ("2024-01-01T13:00..2024-01-02", 13, 48),
        ("2024-01-01 13:00:00", 13, 24),
    ],
)
def test_days_are_read_as_written(loaded, days, first_hour, last_hour):
    span = loaded(f"passes.days={days}").passes.span
    assert span == (NEW_YEAR + first_hour * 60, last_hour and NEW_YEAR + last_hour * 60)


@pytest.mark.parametrize(
    ("days", "expected"),
    [
        ("7", "is not a day"),
        ("01/02/2024", "is not a day"),
        ("[20240101, 20240102]", "is not a day"),
        ("20240101-20240107", "is not a day"),
        ("20230229", "is not in the calendar"),
        ("20240101+0", "is not a number of days"),
        ("20240101+1.5", "is not a number of days"),
        ("20240101+20240107", "is not a number of days"),
        ("20240107..20240101", "ends before it starts"),
        ("20240101..202401021330", "ends in the middle of a partition"),
    ],
)
def test_days_that_could_mean_anything_are_refused(refused, days, expected):
    message = refused(f"passes.days={days}")
    assert "passes.days: " in message
    assert expected in message
