"""`features`: each feature's coverage, unknown ids and drift by pass, and its importance on files."""

from collections.abc import Sequence
from typing import Any

from ps_trainer.monitor.reports.screen import aligned
from ps_trainer.monitor.reports.status import read_status
from ps_trainer.monitor.wording import Summary, decimal, pass_name, percent, plural, printable
from ps_trainer.store.output import Output

_PASSES = 6


def read_features(output: Output) -> dict[str, Any]:
    """The JSON object of `features --json`, as far as it comes from the last 1,000 passes."""
    recorded = [each for each in read_status(output)["passes"] if each["features"]]
    passes = [{key: each[key] for key in ("day", "pass", "rows", "features")} for each in recorded]
    return {"features": passes[-1]["features"] if passes else {}, "passes": passes, "files": None}


def features_screen(found: dict[str, Any]) -> str:
    parts = _by_pass(found["passes"][-_PASSES:]) or [["No pass has recorded its features yet."]]
    if empty := [name for name, own in found["features"].items() if own["empty"]]:
        parts.append([f"Gone empty: {', '.join(empty)}"])
    if files := found["files"]:
        rows = plural(files["rows"], "row")
        if files["sampled_rows"] < files["rows"]:
            rows = f"{files['sampled_rows']:,} of {rows}"
        heading = f"The dump of {pass_name(files['dump'])}, on {rows} of the files"
        note = "Importance is the rise in log loss, or in RMSE, when a feature's values are shuffled."
        parts.append([heading, *aligned(_importance(files["features"])), note])
    return printable("\n\n".join("\n".join(lines) for lines in parts))


def _by_pass(passes: Sequence[Summary]) -> list[list[str]]:
    tables = []
    for key, title in (("coverage", "Coverage"), ("unknown", "Unknown ids"), ("drift", "Drift")):
        table = [[title, *map(pass_name, passes)]]
        for name in passes[-1]["features"] if passes else ():
            values = [each["features"].get(name, {}).get(key) for each in passes]
            if any(value is not None for value in values):
                table.append([name, *(decimal(v, 2) if key == "drift" else percent(v) for v in values)])
        if table[1:]:
            tables.append(aligned(table))
    return tables


def _importance(features: dict[str, Any]) -> list[list[str]]:
    others = list(next(iter(features.values())).get("labels", ()))[1:]
    table = [
        [
            "Feature",
            "coverage",
            "unknown",
            "importance",
            "auc drop",
            *(f"{name} importance" for name in others),
        ]
    ]
    for name, own in sorted(features.items(), key=lambda item: -(item[1]["importance"] or 0)):
        losses = [own["importance"], own["auc_drop"], *(own["labels"][each]["importance"] for each in others)]
        table.append([name, percent(own["coverage"]), percent(own["unknown"]), *map(decimal, losses)])
    return table
