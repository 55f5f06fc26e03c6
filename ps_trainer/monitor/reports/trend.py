"""Averages over runs of passes, since one pass of a few rows says little."""

from collections.abc import Sequence

from ps_trainer.monitor.wording import Summary


def mean(passes: Sequence[Summary], key: str) -> float | None:
    """Weighted by rows, over the passes where the metric is defined."""
    defined = [each for each in passes if each["rows"] and each[key] is not None]
    rows = sum(each["rows"] for each in defined)
    return sum(each[key] * each["rows"] for each in defined) / rows if rows else None


def calibration(passes: Sequence[Summary]) -> float | None:
    """Predicted over actual rate: 1 is right."""
    actual, predicted = mean(passes, "actual_rate"), mean(passes, "predicted_rate")
    return predicted / actual if actual and predicted is not None else None


def days(passes: Sequence[Summary]) -> list[Summary]:
    """The metrics pooled over each day, with its `day` and `start`. A day's last entry holds all of it."""
    pooled = {
        each["day"]: {**each["day_metrics"], "day": each["day"], "start": each["start"]}
        for each in passes
        if each["day_metrics"] and each["day_metrics"]["rows"]
    }
    return list(pooled.values())
