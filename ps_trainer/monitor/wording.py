"""How numbers and passes are put into words, the same in the log, in `status` and in the report."""

import re
from datetime import datetime
from typing import Any

from ps_trainer.clock import Pass
from ps_trainer.store.history import Summary

PHASES = {"wait": "waiting for data", "train": "reading and training", "save": "saving"}
"""Where a pass's time goes. A summary has each phase's time as `<phase>_seconds`."""

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def printable(text: str) -> str:
    """Spells out control characters, so that a file name or a cell cannot steer a terminal."""
    return _CONTROL.sub(lambda found: ascii(found[0])[1:-1], text)


def decimal(value: float | None, places: int = 4) -> str:
    return "-" if value is None else f"{value:z.{places}f}"


def percent(share: float | None) -> str:
    """Only an exact zero is shown as 0%, since a rare feature must not look empty."""
    return "-" if share is None else "<0.1%" if 0 < share < 0.001 else f"{share:.1%}"


def count(value: float) -> str:
    """Such as 9,000 and 1.25M."""
    if value < 1e6:
        return f"{value:,.0f}"
    return f"{value / 1e6:.2f}M" if value < 1e9 else f"{value / 1e9:.2f}B"


def plural(number: int, one: str, many: str | None = None) -> str:
    return f"{number:,} {one if number == 1 else many or one + 's'}"


def size(nbytes: float) -> str:
    return f"{nbytes / 1e6:.0f} MB" if nbytes < 1e9 else f"{nbytes / 1e9:.1f} GB"


def duration(seconds: float) -> str:
    """Such as 12ms, 3.4s, 5m 07s, 2h 05m and 3d 4h."""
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
    if "recall_at_10" in metrics:
        return "  ".join(f"recall@{k} {decimal(metrics[f'recall_at_{k}'])}" for k in (1, 10, 50))
    if regression:
        quality = f"rmse {decimal(metrics['rmse'])}  mae {decimal(metrics['mae'])}  mean"
    else:
        grouped = f"  gauc {decimal(metrics['gauc']):6}" if "gauc" in metrics else ""
        quality = f"auc {decimal(metrics['auc']):6}{grouped}  logloss {decimal(metrics['logloss'])}  rate"
    actual, predicted = metrics["actual_rate"], metrics["predicted_rate"]
    places = 5 if 0 < (actual or 0) < 0.01 else 3
    return f"{quality} {decimal(actual, places)} pred {decimal(predicted, places)}"
