"""Averages over runs of passes, since one pass of a few rows says little."""

from collections.abc import Sequence

from ps_trainer.monitor.wording import Summary

NAMES = {"auc": "AUC", "logloss": "log loss", "rmse": "RMSE", "mae": "MAE"}
NAMES |= {"gauc": "grouped AUC", "ndcg": "NDCG", "mrr": "MRR"}
_RECALLS = {"recall_at_10": "recall at 10", "recall_at_50": "recall at 50"}
NAMES |= _RECALLS
_TELLING_ROWS = 500
_OF_A_LABEL = (*NAMES, "pr_auc", "gauc_by_rows", "actual_rate", "predicted_rate")


def is_regression(passes: Sequence[Summary], default: bool = False) -> bool:
    """Whether a label's metrics are those of a regression. Without rows they do not tell."""
    return next((each["logloss"] is None for each in reversed(passes) if each["rmse"] is not None), default)


def quality_metrics(passes: Sequence[Summary], regression: bool = False) -> list[str]:
    """The keys of the metrics that show how good a model is for one label, the main one first."""
    if any("recall_at_10" in each for each in passes):
        return list(_RECALLS)
    regression, grouped = is_regression(passes, regression), any("ndcg" in each for each in passes)
    overall, within_groups = (
        (["rmse", "mae"], ["ndcg"]) if regression else (["auc", "logloss"], ["gauc", "ndcg", "mrr"])
    )
    return overall + within_groups if grouped else overall


def by_label(passes: Sequence[Summary]) -> dict[str, list[Summary]]:
    """The passes as if each of the latest one's labels were the only one. A single label has no name."""
    names = passes[-1].get("labels") if passes else None
    return (
        {name: [of_label(each, name) for each in passes] for name in names} if names else {"": list(passes)}
    )


def of_label(metrics: Summary, name: str) -> Summary:
    """Puts a label's metrics in the place of the first label's, in all that is nested too."""
    own = metrics | (metrics.get("labels", {}).get(name) or dict.fromkeys(_OF_A_LABEL))
    for key in ("holdout", "day_metrics"):
        if metrics.get(key):
            own[key] = of_label(metrics[key], name)
    return own


def slices(passes: Sequence[Summary], label: str = "") -> dict[str, dict[str, list[Summary]]]:
    """By column and value, a slice's metrics in each pass that has it. Large slices come first."""
    found: dict[str, dict[str, list[Summary]]] = {}
    for each in passes:
        for column, values in each.get("slices", {}).items():
            for value, metrics in values.items():
                own = of_label(metrics, label) if label else metrics
                found.setdefault(column, {}).setdefault(value, []).append(own)
    return {
        column: dict(sorted(values.items(), key=lambda item: -total(item[1], "rows")))
        for column, values in found.items()
    }


def total(passes: Sequence[Summary], key: str) -> float:
    return sum(each[key] for each in passes)


def mean(passes: Sequence[Summary], key: str) -> float | None:
    """The mean of a metric, weighted by rows, over the passes where it is defined."""
    defined = [each for each in passes if each["rows"] and each.get(key) is not None]
    rows = total(defined, "rows")
    return sum(each[key] * each["rows"] for each in defined) / rows if rows else None


def worst(passes: Sequence[Summary], key: str) -> float | None:
    """The worst value of a metric, which a mean would hide. Small healthy passes are left out, as noise."""
    judged = (each for each in passes if each["rows"] >= _TELLING_ROWS or each["unhealthy"])
    values = [each[key] for each in judged if each.get(key) is not None]
    return (max if key == "rmse" else min)(values, default=None)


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
