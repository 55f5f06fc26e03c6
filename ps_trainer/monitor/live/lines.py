"""Formats the log lines for a pass in progress, a finished pass and a finished day."""

from ps_trainer.monitor.reports.trend import quality_metrics
from ps_trainer.monitor.state import JobState
from ps_trainer.monitor.wording import (
    Summary,
    count,
    decimal,
    duration,
    outcome,
    pass_name,
    printable,
    scores,
)

_BAR_WIDTH = 20


def progress_line(state: JobState, seconds: float, bar: bool) -> str:
    assert state.current is not None
    parts = [f"{pass_name(state.current)} {state.activity}"]
    if state.progress is None:
        return printable(f"{parts[0]} for {duration(seconds)}")
    rows, share = state.progress["rows"], min(state.progress["share"], 1.0)
    if bar:
        parts.append(f"[{'#' * int(share * _BAR_WIDTH):-<{_BAR_WIDTH}}]")
    parts += [f"{share:.0%}", f"{count(rows)} rows", _rate(rows / seconds)]
    if 0 < share < 1:
        parts.append(f"{duration(seconds * (1 - share) / share)} left")
    return printable("  ".join(parts))


def pass_line(summary: Summary, regression: bool) -> str:
    """Columns that every pass has come first, so that lines align; the rest shows only when it applies."""
    parts = [f"{pass_name(summary):11}", f"rows {count(summary['rows']):>7}"]
    if rows := summary["rows"]:
        seconds = summary["train_seconds"]
        speed = _rate(rows / seconds) if rows >= 1000 else duration(seconds)  # a tiny pass is all fixed cost
        parts += [scores(summary, regression), f"keys {count(summary['keys'])}", speed]
    for name, metrics in list(summary.get("labels", {}).items())[1:]:
        parts.append(f"{name} {_headline(metrics, regression)}")
    if summary["holdout"]:
        parts.append(f"holdout {_headline(summary['holdout'], regression)}")
    if summary["left_out"]:
        reasons = (f"{count(n)} {reason}" for reason, n in summary["left_out"].items() if n)
        parts.append(f"left out: {', '.join(reasons)}")
    if summary["evicted"]:
        parts.append(f"evicted {count(summary['evicted'])}")
    return "  ".join([*parts, outcome(summary)]).rstrip()


def day_line(summary: Summary, regression: bool) -> str:
    day = summary["day_metrics"]
    return f"{summary['day']} day rows {count(day['rows']):>7}  {scores(day, regression)}"


def _headline(metrics: Summary, regression: bool) -> str:
    key = quality_metrics([metrics], regression)[0]
    return f"{key} {decimal(metrics[key])}"


def _rate(per_second: float) -> str:
    return f"{per_second / 1000:,.0f}k rows/s" if per_second >= 10_000 else f"{per_second:,.0f} rows/s"
