"""How numbers and passes are put into words, the same in the log, in `status` and in the report."""

import re
from datetime import datetime
from typing import Any

from ps_trainer.clock import Pass

Summary = dict[str, Any]
"""What the pass loop records of one pass, as `status --json` lists it."""

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def printable(text: str) -> str:
    """Spells out control characters, so that a file name or a cell cannot steer a terminal."""
    return _CONTROL.sub(lambda found: ascii(found[0])[1:-1], text)


def decimal(value: float | None, places: int = 4) -> str:
    return "-" if value is None else f"{value:.{places}f}"


def count(value: float) -> str:
    """9,000 and 1.25M."""
    if value < 1e6:
        return f"{value:,.0f}"
    return f"{value / 1e6:.2f}M" if value < 1e9 else f"{value / 1e9:.2f}B"


def rate(rows: float, seconds: float) -> str:
    per_second = rows / seconds
    return f"{per_second / 1000:,.0f}k rows/s" if per_second >= 10_000 else f"{per_second:,.0f} rows/s"


def plural(number: int, one: str, many: str | None = None) -> str:
    return f"{number:,} {one if number == 1 else many or one + 's'}"


def size(nbytes: float) -> str:
    return f"{nbytes / 1e6:.0f} MB" if nbytes < 1e9 else f"{nbytes / 1e9:.1f} GB"


def duration(seconds: float) -> str:
    """12ms, 3.4s, 5m 07s, 2h 05m and 3d 4h."""
    if seconds < 0.9995:
        return f"{max(seconds, 0) * 1000:.0f}ms"
    if seconds < 59.95:
        return f"{seconds:.1f}s"
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    days, hours = divmod(hours, 24)
    if days:
        return f"{days:,}d {hours}h"
    return f"{hours}h {minutes:02}m" if hours else f"{minutes}m {seconds:02}s"


def moment(unix_time: float) -> str:
    return f"{datetime.fromtimestamp(unix_time).astimezone():%Y-%m-%d %H:%M:%S %Z}"


def place_of(pass_: Pass) -> dict[str, Any]:
    return {"day": pass_.day, "pass": pass_.number}


def pass_name(place: Summary) -> str:
    """`DAY/PASS`, as `rollback` and `stages` take it."""
    return f"{place['day']}/{place['pass']}"


def outcome(summary: Summary) -> str:
    """What became of a pass: what was saved, or why not."""
    if summary["skipped"]:
        return f"skipped: {summary['skipped']}"
    words = {
        "missing": f"{plural(len(summary['missing']), 'partition')} missing",
        "checkpointed": "checkpoint",
        "published": "dump",
        "held": f"held: {summary['held']}",
    }
    return ", ".join(text for key, text in words.items() if summary[key])


def scores(metrics: Summary, regression: bool) -> str:
    if regression:
        quality = f"rmse {decimal(metrics['rmse'])}  mae {decimal(metrics['mae'])}  mean"
    else:
        quality = f"auc {decimal(metrics['auc']):6}  logloss {decimal(metrics['logloss'])}  rate"
    actual, predicted = metrics["actual_rate"], metrics["predicted_rate"]
    places = 5 if 0 < (actual or 0) < 0.01 else 3
    return f"{quality} {decimal(actual, places)} pred {decimal(predicted, places)}"


def pass_line(summary: Summary, regression: bool) -> str:
    """Columns that every pass has come first, so that lines align; the rest shows only when it applies."""
    parts = [f"{pass_name(summary):11}", f"rows {count(summary['rows']):>7}"]
    if summary["rows"]:
        parts += [scores(summary, regression), f"keys {count(summary['keys'])}", _speed(summary)]
    for name, metrics in list(summary.get("labels", {}).items())[1:]:
        parts.append(f"{name} {_headline(metrics, regression)}")
    if summary["holdout"]:
        parts.append(f"holdout {_headline(summary['holdout'], regression)}")
    if summary["left_out"]:
        reasons = (f"{count(rows)} {reason}" for reason, rows in summary["left_out"].items() if rows)
        parts.append(f"left out: {', '.join(reasons)}")
    if summary["evicted"]:
        parts.append(f"evicted {count(summary['evicted'])}")
    return "  ".join([*parts, outcome(summary)]).rstrip()


def day_line(summary: Summary, regression: bool) -> str:
    day = summary["day_metrics"]
    return f"{summary['day']} day rows {count(day['rows']):>7}  {scores(day, regression)}"


def _headline(metrics: Summary, regression: bool) -> str:
    return f"rmse {decimal(metrics['rmse'])}" if regression else f"auc {decimal(metrics['auc'])}"


def _speed(summary: Summary) -> str:
    rows, seconds = summary["rows"], summary["train_seconds"]
    # The rate of a tiny pass would only measure its fixed cost.
    return rate(rows, seconds) if rows >= 1000 else duration(seconds)
