"""Draws the report's plots as SVG. Passes are gathered into at most a few hundred points a line."""

import io
import itertools
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial

import numpy as np

from ps_trainer.clock import MINUTES_PER_DAY
from ps_trainer.errors import UserError
from ps_trainer.monitor.reports import trend
from ps_trainer.monitor.wording import Summary

try:
    import matplotlib.style
    from matplotlib import dates, ticker
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
except ImportError:
    raise UserError("The report needs an extra: pip install 'ps-trainer[report]'") from None

MARKS = {"restart": "#6b7280", "hold": "#ca8a04", "rollback": "#dc2626", "skip": "#9333ea"}
_BLUE, _ORANGE, _GREEN = "#2563eb", "#ea580c", "#059669"
_MOST_POINTS, _FEWEST_POINTS, _STEADY_ROWS = 200, 12, 500
_STYLE = {
    "svg.fonttype": "none",
    "svg.hashsalt": "ps-trainer",
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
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

    def draw(self, regression: bool) -> Iterator[tuple[str, str]]:
        """Each plot's title and SVG."""
        for key, name in trend.quality_metrics(regression).items():
            yield name[0].upper() + name[1:], self._svg(partial(self._quality, key=key))
        yield f"Predicted and actual {'mean' if regression else 'rate'}", self._svg(self._rates)
        yield "Rows a second", self._svg(self._speed)
        yield "Keys", self._svg(partial(self._level, key="keys", unit=""))
        yield "Memory of the servers", self._svg(partial(self._level, key="memory_bytes", unit="B"))
        yield "Rows a pass", self._svg(self._rows)
        yield "Where a pass's time goes", self._svg(self._time)

    def _quality(self, axes: Axes, key: str) -> None:
        means = [trend.mean(group, key) for group in self._groups]
        self._line(axes, means, _BLUE, "within a pass")
        if self.gathered:
            low, high = np.array([_spread(group, key) for group in self._groups]).T
            axes.fill_between(self._times, low, high, color=_BLUE, alpha=0.12, linewidth=0)
        days = trend.days(self._passes)
        if key == "auc" and len(days) > 1:  # AUC pooled over a day is not the mean of its passes' AUC
            runs = _grouped(days, max(self.width, MINUTES_PER_DAY))
            middles = [(int(_date(run[0]["start"])) + int(_date(run[-1]["start"])) + 1) / 2 for run in runs]
            pooled = _floats([trend.mean(run, key) for run in runs])
            axes.plot(middles, pooled, color=_ORANGE, label="pooled over a day")
        held_out = [[each["holdout"] for each in group if each["holdout"]] for group in self._groups]
        if any(held_out):
            self._line(axes, [trend.mean(group, key) for group in held_out], _GREEN, "held-out data")

    def _rates(self, axes: Axes) -> None:
        for name, color in (("actual", _BLUE), ("predicted", _ORANGE)):
            self._line(axes, [trend.mean(group, f"{name}_rate") for group in self._groups], color, name)

    def _speed(self, axes: Axes) -> None:
        trained = [[each for each in group if each["rows"]] for group in self._groups]
        seconds = [trend.total(group, "train_seconds") for group in trained]
        rates = [
            trend.total(group, "rows") / s if s else None for group, s in zip(trained, seconds, strict=True)
        ]
        self._line(axes, rates, _BLUE)
        _from_zero(axes, "")

    def _level(self, axes: Axes, key: str, unit: str) -> None:
        self._line(axes, [max(each[key] for each in group) for group in self._groups], _BLUE)
        _from_zero(axes, unit)

    def _rows(self, axes: Axes) -> None:
        self._line(axes, self._per_pass("rows"), _BLUE, "trained")
        if any(bad := self._per_pass("bad_rows")):
            self._line(axes, bad, _ORANGE, "bad")
        _from_zero(axes, "")

    def _time(self, axes: Axes) -> None:
        """Waiting for data is left out, since in a live job it would dwarf the rest."""
        edges = [*(group[0]["start"] for group in self._groups), self._passes[-1]["end"]]
        layers = [self._per_pass(key) for key in ("train_seconds", "save_seconds")]
        axes.stackplot(
            [_date(edge) for edge in edges],
            [[*layer, layer[-1]] for layer in layers],
            labels=["reading and training", "saving"],
            colors=[_BLUE, _ORANGE],
            alpha=0.7,
            step="post",
        )
        _from_zero(axes, "s")

    def _per_pass(self, key: str) -> list[float]:
        return [trend.total(group, key) / len(group) for group in self._groups]

    def _line(self, axes: Axes, values: Sequence[float | None], color: str, label: str | None = None) -> None:
        """Draws dots too, since a line alone would hide a value between two undefined ones."""
        dot = 2.5 if len(values) <= 60 else 1.2
        axes.plot(self._times, _floats(values), "o-", color=color, label=label, linewidth=1.3, markersize=dot)

    def _svg(self, draw: Callable[[Axes], None]) -> str:
        with matplotlib.style.context(["default", _STYLE]):
            figure = Figure(figsize=(6, 2.5))
            axes = figure.add_axes((0.1, 0.15, 0.87, 0.74))
            draw(axes)
            if len(axes.get_legend_handles_labels()[1]) > 1:
                axes.legend(loc="lower right", bbox_to_anchor=(1, 0.98), ncols=3, frameon=False, borderpad=0)
            self._mark(axes)
            axes.set_xlim(_date(self._passes[0]["start"]), _date(self._passes[-1]["end"]))
            locator = dates.AutoDateLocator(minticks=3, maxticks=8)
            axes.xaxis.set(major_locator=locator, major_formatter=dates.ConciseDateFormatter(locator))
            text = io.StringIO()
            figure.savefig(text, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
        return re.sub(r' xmlns(:xlink)?="[^"]*"', "", text.getvalue()[text.getvalue().index("<svg") :])

    def _mark(self, axes: Axes) -> None:
        """Marks incidents, at most once a point and behind the data, which a month of holds would hide."""
        for kind, minutes in self._marks.items():
            times = [_date(minute) for minute in {m // self.width: m for m in minutes}.values()]
            lines = axes.vlines(times, 0, 1, MARKS[kind], transform=axes.get_xaxis_transform(), zorder=1)
            lines.set(gid=f"mark-{kind}", linewidth=1, alpha=0.8 if len(times) < 20 else 0.3)


def _date(minute: int) -> float:
    """Matplotlib counts days from the same origin as the job's clock."""
    return minute / MINUTES_PER_DAY


def _grouped(passes: Sequence[Summary], minutes: int) -> list[list[Summary]]:
    return [list(run) for _, run in itertools.groupby(passes, key=lambda each: each["start"] // minutes)]


def _floats(values: Sequence[float | None]) -> np.ndarray:
    return np.array(values, dtype=float)


def _spread(passes: Sequence[Summary], key: str) -> Sequence[float]:
    values = [each[key] for each in passes if each[key] is not None]
    return np.quantile(values, (0.25, 0.75)).tolist() if values else (np.nan, np.nan)


def _from_zero(axes: Axes, unit: str) -> None:
    axes.set_ylim(0, axes.get_ylim()[1] * 1.05)
    axes.yaxis.set_major_formatter(ticker.EngFormatter(unit, sep=" " if unit else ""))
