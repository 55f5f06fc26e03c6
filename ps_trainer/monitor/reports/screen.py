"""Lays out a status, which fits one screen, and an evaluation as plain text."""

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
        lines += ["", *aligned(table)]
    if passes:
        table = pass_table(passes if every_pass else passes[-_PASSES:], regression)
        notes = [row.pop() for row in table]
        lines += ["", *(f"{row}  {note}".rstrip() for row, note in zip(aligned(table), notes, strict=True))]
    if found := incidents(status):
        shown = found if every_pass else found[-_INCIDENTS:]
        more = f" (the last {len(shown)} of {len(found):,}; see --all)" if len(shown) < len(found) else ""
        lines += ["", f"Incidents{more}", *(f"{moment(when)}  {_hanging(text)}" for when, text in shown)]
    return printable("\n".join(lines))


def evaluation_screen(metrics: Summary) -> str:
    width = max(18, *map(len, metrics)) + 2
    lines = [
        f"{'dump':<{width}}{pass_name(metrics['dump'])}",
        f"{'bad_rows':<{width}}{metrics['bad_rows']:,}",
    ]
    if metrics.get("group_share", 1) < 1:
        lines.append(f"{'group_share':<{width}}{metrics['group_share']:g}")
    for label, (own,) in trend.by_label([metrics]).items():
        lines += ["", label] if label else []
        for name, value in own.items():
            if isinstance(value, int | float) and name not in ("bad_rows", "group_share"):
                lines.append(
                    f"{name:<{width}}{value:,}" if isinstance(value, int) else f"{name:<{width}}{value:.4f}"
                )
        for column, values in trend.slices([metrics], label).items():
            lines += ["", *aligned(slice_table(column, values))]
    return printable("\n".join(lines))


def pass_table(passes: Sequence[Summary], regression: bool) -> list[list[str]]:
    """A header, and then one row for each pass and label. The pass's own figures stand in its first row."""
    labels = trend.by_label(passes)
    keys = list(
        dict.fromkeys(key for own in labels.values() for key in trend.quality_metrics(own, regression))
    )
    table = [["Pass", "label", "rows", *keys, "actual", "predicted", "train", "save", ""]]
    for number, each in enumerate(passes):
        seconds = [duration(s) if s >= 0.0005 else "-" for s in (each["train_seconds"], each["save_seconds"])]
        name, rest = pass_name(each), [*seconds, outcome(each)]
        for label, own in labels.items():
            metrics = [decimal(own[number].get(key)) for key in (*keys, "actual_rate", "predicted_rate")]
            table.append([name, label, count(own[number]["rows"]), *metrics, *rest])
            name, rest = "", ["", "", ""]
    return table if len(labels) > 1 else [[row[0], *row[2:]] for row in table]


def slice_table(column: str, values: dict[str, list[Summary]]) -> list[list[str]]:
    """A header, and then each value's means."""
    keys = trend.quality_metrics([each for own in values.values() for each in own])
    table = [[column, "rows", *keys, "actual", "predicted"]]
    for value, own in values.items():
        means = [decimal(trend.mean(own, key)) for key in (*keys, "actual_rate", "predicted_rate")]
        table.append([value or "(empty)", count(trend.total(own, "rows")), *means])
    return table


def _trend(passes: Sequence[Summary], regression: bool) -> list[list[str]]:
    """A table of quality over time: by day once there are two days, and until then by runs of passes."""
    groups: Sequence[Sequence[Summary]]
    if len(days := trend.days(passes)) >= 2:
        groups = [[day] for day in days[-_TREND_COLUMNS:]]
        members = [[each for each in passes if each["day"] == day["day"]] for (day,) in groups]
        table = [["By day", *(group[0]["day"] for group in groups)]]
    else:
        trained = [each for each in passes if each["rows"]]
        if len(trained) <= _PASSES:
            return []
        length = -(-len(trained) // 4)
        groups = members = [trained[start : start + length] for start in range(0, len(trained), length)]
        table = [["Mean up to", *(pass_name(group[-1]) for group in groups)]]
    for label, own in trend.by_label(passes[-_PASSES:]).items():
        runs = [[trend.of_label(each, label) if label else each for each in group] for group in groups]
        for key in trend.quality_metrics(own, regression)[:3:2]:  # the main one overall, and within groups
            table.append([f"{label} {key}".strip(), *(decimal(trend.mean(run, key)) for run in runs)])
        table.append([f"{label} pred/actual".strip(), *(decimal(trend.calibration(run), 2) for run in runs)])
        key = trend.quality_metrics(own, regression)[0]
        worst = [
            trend.worst([trend.of_label(each, label) if label else each for each in run], key)
            for run in members
        ]
        if any(each is not None for each in worst):
            table.append([f"{label} worst {key}".strip(), *map(decimal, worst)])
    if any(unhealthy := [sum(bool(each["unhealthy"]) for each in run) for run in members]):
        table.append(["unhealthy passes", *map(str, unhealthy)])
    return table


def aligned(table: list[list[str]]) -> list[str]:
    """A line for each row, with the first column to the left and the others to the right."""
    table = [[printable(cell).replace("\n", "\\n") for cell in row] for row in table]
    first, *widths = (max(map(len, column)) for column in zip(*table, strict=True))
    return ["  ".join([row[0].ljust(first), *map(str.rjust, row[1:], widths)]) for row in table]


def _hanging(text: str) -> str:
    return text.strip().replace("\n", f"\n{_INDENT}")
