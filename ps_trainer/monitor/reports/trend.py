"""Averages over runs of passes, since one pass of a few rows says little."""

from collections.abc import Sequence

from ps_trainer.monitor.wording import Summary


def quality_metrics(regression: bool) -> dict[str, str]:
    """The keys and names of the two metrics that show how good a model is, the main one first."""
    return {"rmse": "RMSE", "mae": "MAE"} if regression else {"auc": "AUC", "logloss": "log loss"}


def total(passes: Sequence[Summary], key: str) -> float:
    return sum(each[key] for each in passes)


def mean(passes: Sequence[Summary], key: str) -> float | None:
    """The mean of a metric, weighted by rows, over the passes where it is defined."""
    defined = [each for each in passes if each["rows"] and each[key] is not None]
    rows = total(defined, "rows")
    return sum(each[key] * each["rows"] for each in defined) / rows if rows else None


def calibration(passes: Sequence[Summary]) -> float | None:
    """The predicted rate over the actual one, which is 1 for a calibrated model."""
    actual, predicted = mean(passes, "actual_rate"), mean(passes, "predicted_rate")
    return predicted / actual if actual and predicted is not None else None


def days(passes: Sequence[Summary]) -> list[Summary]:
    """The metrics pooled over each day, with its `day` and `start`, as its last pass recorded them."""
    pooled = {
        each["day"]: {**each["day_metrics"], "day": each["day"], "start": each["start"]}
        for each in passes
        if each["day_metrics"] and each["day_metrics"]["rows"]
    }
    return list(pooled.values())
