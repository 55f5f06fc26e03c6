"""Draws the report's plots as SVG. Passes are gathered into at most a few hundred points a line."""

import io
import itertools
import re
import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, cast

import numpy as np

from ps_trainer.clock import MINUTES_PER_DAY
from ps_trainer.errors import UserError
from ps_trainer.monitor.reports import trend
from ps_trainer.monitor.wording import PHASES, Summary, printable

try:
    import matplotlib.style
    from matplotlib import dates, ticker
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
except ImportError:
    raise UserError("The report needs an extra: pip install 'ps-trainer[report]'") from None

MARKS = {"restart": "#6b7280", "hold": "#ca8a04", "rollback": "#dc2626", "skip": "#9333ea"}
_MOST_POINTS, _FEWEST_POINTS, _STEADY_ROWS = 200, 12, 500
_MOST_LINES, _LONGEST_NAME, _FEWEST_DAYS = 5, 12, 4
_LEGEND: dict[str, Any] = {
    "loc": "lower right",
    "bbox_to_anchor": (1, 0.98),
    "frameon": False,
    "borderpad": 0,
}
_STYLE = {
    "text.parse_math": False,
    "legend.columnspacing": 1.2,
    "legend.handlelength": 1.2,
    "legend.handletextpad": 0.4,
    "svg.fonttype": "none",
    "svg.hashsalt": "ps-trainer",
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.prop_cycle": "cycler(color=['#2563eb', '#ea580c', '#059669', '#9333ea', '#64748b'])",
    "axes.edgecolor": "#9ca3af",
    "axes.grid": True,
    "axes.grid.axis": "y",
    "axes.axisbelow": True,
    "axes.formatter.useoffset": False,
    "grid.color": "#e5e7eb",
}


def minutes_per_point(passes: Sequence[Summary]) -> int:
    """The shortest round interval that gives a steady line of few enough points."""
    span = passes[-1]["end"] - passes[0]["start"]
    shortest = max(each["end"] - each["start"] for each in passes)
    rows_a_minute = trend.total(passes, "rows") / span
    # A long run skips the widths between an hour and a day, which would only show the daily rhythm.
    hours = (60,) if span >= _FEWEST_POINTS * MINUTES_PER_DAY else (60, 180, 360)
    whole_days = (MINUTES_PER_DAY * days for days in itertools.chain((1, 2), itertools.count(7, 7)))
    return next(
        width
        for width in itertools.chain((shortest, 5, 15), hours, whole_days)
        if width % shortest == 0
        and span / width <= _MOST_POINTS
        and (rows_a_minute * width >= _STEADY_ROWS or span / width < 4 * _FEWEST_POINTS)
    )


class Plots:
    def __init__(self, passes: Sequence[Summary], marks: Mapping[str, Sequence[int]]) -> None:
        """`marks` holds, for each kind in MARKS, the minutes at which it happened."""
        self._passes, self._marks = passes, marks
        self.width = minutes_per_point(passes)
        self._groups = _grouped(passes, self.width)
        self._times = [_date((group[0]["start"] + group[-1]["end"]) // 2) for group in self._groups]
        self.gathered = len(self._groups) < len(passes)

    def of_quality(self, regression: bool, label: str) -> dict[str, str]:
        """The SVG of each plot about one label, by its title. The passes hold that label's metrics."""
        keys, regression = (
            trend.quality_metrics(self._passes, regression),
            trend.is_regression(self._passes, regression),
        )
        with matplotlib.style.context(["default", _STYLE]):
            plots = {trend.NAMES[key]: self._quality(key) for key in keys}
            rates = {name: self._each(trend.mean, f"{name}_rate") for name in ("actual", "predicted")}
            plots[f"predicted and actual {'mean' if regression else 'rate'}"] = self._lines(rates)
            for column, axes in self._slices(keys[0], label).items():
                plots[f"{trend.NAMES[keys[0]]} by {column}"] = axes
            return {title[0].upper() + title[1:]: self._svg(axes) for title, axes in plots.items()}

    def of_system(self) -> dict[str, str]:
        with matplotlib.style.context(["default", _STYLE]):
            rows = {"trained": self._each(_per_pass, "rows"), "bad": self._each(_per_pass, "bad_rows")}
            most = partial(self._each, lambda passes, key: max(each[key] for each in passes))
            plots = {
                "Rows a second": _from_zero(self._lines({"": self._each(_per_second, "rows")})),
                "Keys": _from_zero(self._lines({"": most("keys")})),
                "Memory of the servers": _from_zero(self._lines({"": most("memory_bytes")}), "B"),
                "Rows a pass": _from_zero(self._lines(rows if rows["bad"].any() else {"": rows["trained"]})),
                "Where a pass's time goes": _from_zero(self._time(), "s"),
            }
            return {title: self._svg(axes) for title, axes in plots.items()}

    def _each(self, measure: Callable[[Sequence[Summary], str], Any], key: str) -> np.ndarray:
        """A value for each point, which is NaN where it is undefined."""
        return np.array([measure(group, key) for group in self._groups], float)

    def _slices(self, key: str, label: str) -> dict[str, Axes]:
        """A plot of each column's largest slices. A slice has few rows, so a long run goes by days."""
        runs, plots = self._groups, {}
        if len(days := trend.days(self._passes)) >= _FEWEST_DAYS:
            runs = _grouped(days, max(self.width, MINUTES_PER_DAY))
        times = self._times if runs is self._groups else _middles_of_days(runs)
        by_run = [trend.slices(run, label) for run in runs]
        for column, values in trend.slices([each for run in runs for each in run], label).items():
            means = {
                name: np.array([trend.mean(own.get(column, {}).get(name, ()), key) for own in by_run], float)
                for name in list(values)[:_MOST_LINES]
            }
            plots[column] = axes = self._lines(means, times)
            # The space keeps Matplotlib from hiding a name that starts with an underscore.
            names = [f" {printable(name or '(empty)')[:_LONGEST_NAME]}" for name in means]
            axes.legend(axes.lines, names, ncols=_MOST_LINES, **_LEGEND)
        return plots

    def _lines(self, lines: Mapping[str, np.ndarray], times: Sequence[float] = ()) -> Axes:
        """Draws dots too, since a line alone would hide a value between two undefined ones."""
        axes = Figure(figsize=(6, 2.5)).add_axes((0.1, 0.15, 0.87, 0.74))
        for label, values in lines.items():
            dot = 2.5 if len(values) <= 60 else 1.2
            axes.plot(times or self._times, values, "o-", label=label, linewidth=1.3, markersize=dot)
        return axes

    def _quality(self, key: str) -> Axes:
        lines = {"within a pass": self._each(trend.mean, key)}
        held_out = [[each["holdout"] for each in group if each["holdout"]] for group in self._groups]
        if any(held_out):
            lines["held-out data"] = np.array([trend.mean(group, key) for group in held_out], float)
        axes = self._lines(lines)
        if self.gathered:
            axes.fill_between(self._times, *self._each(_middle_half, key).T, alpha=0.12, linewidth=0)
        days = trend.days(self._passes)
        if key == "auc" and len(days) > 1:  # AUC pooled over a day is not the mean of its passes' AUC
            runs = _grouped(days, max(self.width, MINUTES_PER_DAY))
            pooled = np.array([trend.mean(run, key) for run in runs], float)
            axes.plot(_middles_of_days(runs), pooled, label="pooled over a day")
        return axes

    def _time(self) -> Axes:
        """Waiting for data is left out, since in a live job it would dwarf the rest."""
        edges = [_date(group[0]["start"]) for group in self._groups] + [_date(self._passes[-1]["end"])]
        layers = [self._each(_per_pass, key) for key in ("train_seconds", "save_seconds")]
        axes, labels = self._lines({}), [PHASES["train"], PHASES["save"]]
        axes.stackplot(edges, [[*each, each[-1]] for each in layers], labels=labels, alpha=0.7, step="post")
        return axes

    def _svg(self, axes: Axes) -> str:
        if len(axes.get_legend_handles_labels()[1]) > 1 and not axes.get_legend():
            axes.legend(ncols=3, **_LEGEND)
        # Incidents are marked at most once a point and behind the data, which a month of holds would hide.
        for kind, minutes in self._marks.items():
            times = [_date(minute) for minute in {m // self.width: m for m in minutes}.values()]
            lines = axes.vlines(times, 0, 1, MARKS[kind], transform=axes.get_xaxis_transform(), zorder=1)
            lines.set(gid=f"mark-{kind}", linewidth=1, alpha=0.8 if len(times) < 20 else 0.3)
        axes.set_xlim(_date(self._passes[0]["start"]), _date(self._passes[-1]["end"]))
        locator = dates.AutoDateLocator(minticks=3, maxticks=8)
        axes.xaxis.set(major_locator=locator, major_formatter=dates.ConciseDateFormatter(locator))
        text, no_metadata = io.StringIO(), dict.fromkeys(("Creator", "Date", "Format", "Type"))
        with warnings.catch_warnings(action="ignore"):  # of letters that its font lacks, but a browser has
            cast(Figure, axes.figure).savefig(text, format="svg", metadata=no_metadata)
        return re.sub(r' xmlns(:xlink)?="[^"]*"', "", text.getvalue()[text.getvalue().index("<svg") :])


def _date(minute: int) -> float:
    """Matplotlib counts days from the same origin as the job's clock."""
    return minute / MINUTES_PER_DAY


def _middles_of_days(runs: Sequence[Sequence[Summary]]) -> list[float]:
    return [(int(_date(run[0]["start"])) + int(_date(run[-1]["start"])) + 1) / 2 for run in runs]


def _grouped(passes: Sequence[Summary], minutes: int) -> list[list[Summary]]:
    return [list(run) for _, run in itertools.groupby(passes, key=lambda each: each["start"] // minutes)]


def _per_pass(passes: Sequence[Summary], key: str) -> float:
    return trend.total(passes, key) / len(passes)


def _per_second(passes: Sequence[Summary], key: str) -> float | None:
    seconds = sum(each["train_seconds"] for each in passes if each["rows"])
    return trend.total(passes, key) / seconds if seconds else None


def _middle_half(passes: Sequence[Summary], key: str) -> np.ndarray:
    return np.quantile([each[key] for each in passes if each.get(key) is not None] or np.nan, (0.25, 0.75))


def _from_zero(axes: Axes, unit: str = "") -> Axes:
    axes.set_ylim(0, axes.get_ylim()[1] * 1.05)
    axes.yaxis.set_major_formatter(ticker.EngFormatter(unit, sep=" " if unit else ""))
    return axes
