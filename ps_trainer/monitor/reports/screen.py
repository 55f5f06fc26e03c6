"""Lays out a status as plain text that fits one screen."""

from collections.abc import Sequence

from ps_trainer.monitor.reports import trend
from ps_trainer.monitor.reports.answers import Status, answers, incidents
from ps_trainer.monitor.wording import (
    Summary,
    count,
    decimal,
    duration,
    moment,
    outcome,
    pass_name,
    printable,
)

_PASSES, _INCIDENTS, _TREND_COLUMNS = 6, 5, 7
_INDENT = " " * 12


def screen(status: Status, every_pass: bool = False) -> str:
    passes, regression = status["passes"], status["regression"]
    lines = [f"{name:12}{_hanging(answer)}" for name, answer in answers(status).items()]
    if table := _trend(passes, regression):
        lines += ["", *_aligned(table)]
    if passes:
        table = pass_table(passes if every_pass else passes[-_PASSES:], regression)
        notes = [row.pop() for row in table]
        lines += ["", *(f"{row}  {note}".rstrip() for row, note in zip(_aligned(table), notes, strict=True))]
    if found := incidents(status):
        shown = found if every_pass else found[-_INCIDENTS:]
        more = f" (the last {len(shown)} of {len(found):,}; see --all)" if len(shown) < len(found) else ""
        lines += ["", f"Incidents{more}", *(f"{moment(when)}  {_hanging(text)}" for when, text in shown)]
    return printable("\n".join(lines))


def pass_table(passes: Sequence[Summary], regression: bool) -> list[list[str]]:
    """A header, and then one row for each pass."""
    quality = trend.quality_metrics(regression)
    table = [["Pass", "rows", *quality, "actual", "predicted", "train", "save", ""]]
    for each in passes:
        metrics = [decimal(each[key]) for key in (*quality, "actual_rate", "predicted_rate")]
        seconds = [duration(s) if s >= 0.0005 else "-" for s in (each["train_seconds"], each["save_seconds"])]
        table.append([pass_name(each), count(each["rows"]), *metrics, *seconds, outcome(each)])
    return table


def _trend(passes: Sequence[Summary], regression: bool) -> list[list[str]]:
    """A table of quality over time: by day once there are two days, and until then by runs of passes."""
    groups: Sequence[Sequence[Summary]]
    if len(days := trend.days(passes)) >= 2:
        groups = [[day] for day in days[-_TREND_COLUMNS:]]
        header = ["By day", *(group[0]["day"] for group in groups)]
    else:
        trained = [each for each in passes if each["rows"]]
        if len(trained) <= _PASSES:
            return []
        length = -(-len(trained) // 4)
        groups = [trained[start : start + length] for start in range(0, len(trained), length)]
        header = ["Mean up to", *(pass_name(group[-1]) for group in groups)]
    quality = "rmse" if regression else "auc"
    return [
        header,
        [quality, *(decimal(trend.mean(group, quality)) for group in groups)],
        ["pred/actual", *(decimal(trend.calibration(group), 2) for group in groups)],
    ]


def _aligned(table: list[list[str]]) -> list[str]:
    first, *widths = (max(map(len, column)) for column in zip(*table, strict=True))
    return ["  ".join([row[0].ljust(first), *map(str.rjust, row[1:], widths)]) for row in table]


def _hanging(text: str) -> str:
    return text.strip().replace("\n", f"\n{_INDENT}")
