"""The report: one HTML page with no script and nothing to fetch. `_text` escapes every text in it."""

import bisect
import html
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from ps_trainer.errors import UserError
from ps_trainer.monitor.reports import trend
from ps_trainer.monitor.reports.answers import Status, answers, incidents
from ps_trainer.monitor.reports.plots import MARKS, Plots
from ps_trainer.monitor.reports.screen import pass_table, slice_table
from ps_trainer.monitor.reports.status import read_status
from ps_trainer.monitor.wording import (
    PHASES,
    Summary,
    count,
    decimal,
    duration,
    moment,
    pass_name,
    percent,
    plural,
    printable,
)
from ps_trainer.store.output import Output

_PASSES, _INCIDENTS = 24, 100
_POLICY = "default-src 'none'; style-src 'unsafe-inline'"
_STYLE = """
body { font: 14px/1.5 system-ui, sans-serif; color: #111827; background: #fff;
       max-width: 1180px; margin: 24px auto; padding: 0 20px; overflow-wrap: anywhere }
h1 { font-size: 20px; margin: 0 } h2 { font-size: 16px; margin: 28px 0 6px }
.note { color: #6b7280; margin: 4px 0 }
.tiles { display: flex; flex-wrap: wrap; gap: 10px; margin: 16px 0 }
.tiles div { flex: 1 0 auto; background: #f3f4f6; border-radius: 6px; padding: 8px 14px; color: #4b5563 }
.tiles b { display: block; font-size: 20px; color: #111827 }
.plots { display: grid; gap: 10px 24px;
         grid-template-columns: repeat(auto-fit, minmax(min(440px, 100%), 1fr)) }
figure { margin: 0 } figcaption { font-weight: 600 } svg { width: 100%; height: auto }
.mark { border-left: 3px solid; padding-left: 5px; margin-right: 12px; white-space: nowrap }
.scroll { overflow-x: auto } table { border-collapse: collapse; font-variant-numeric: tabular-nums }
td, th { padding: 2px 18px 2px 0; text-align: right; vertical-align: top; white-space: nowrap }
:is(td, th):first-child { text-align: left; color: #4b5563 }
:is(td, th):last-child { text-align: left; white-space: pre-wrap; min-width: 16em }
"""


def write_report(output: Output, out: Path) -> None:
    page = _page(output.url, read_status(output, limit=None, brief=True))
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        out.write_text(page, encoding="utf-8")
    except OSError as error:
        raise UserError(f"{out} cannot be written: {error.strerror}. Name another file with --out.") from None


def _page(name: str, status: Status) -> str:
    passes, found = status["passes"], incidents(status)
    parts = [
        '<!doctype html><html lang="en"><meta charset="utf-8">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">',
        f"<title>{_text(name)}</title><style>{_STYLE}</style><h1>{_text(name)}</h1>",
        f'<p class="note">ps-trainer report of {moment(time.time())}</p>',
    ]
    if passes:
        parts += [_tiles(passes, status["regression"]), _plots(status)]
    parts += ["<h2>Status</h2>", _table(list(answers(status).items()))]
    if found:
        rows = [(moment(when), text) for when, text in reversed(found[-_INCIDENTS:])]
        shown = f"The last {len(rows)} of {len(found):,} incidents" if len(rows) < len(found) else "Incidents"
        parts += [f"<h2>{shown}</h2>", _table(rows)]
    if passes:
        parts += _features(passes)
        header, *rows_of_passes = pass_table(passes[-_PASSES:], status["regression"])
        labels = len(rows_of_passes) // len(passes[-_PASSES:])
        starts = range(len(rows_of_passes) - labels, -1, -labels)
        newest_first = [row for start in starts for row in rows_of_passes[start : start + labels]]
        parts += ["<h2>The last passes</h2>", _table(newest_first, header), *_slices(passes)]
    return "\n".join([*parts, "</html>\n"])


def _recent(passes: Sequence[Summary]) -> tuple[Sequence[Summary], str]:
    """The metrics of the last week, pooled by day, and a name for them. Until a day is over, all passes."""
    days = trend.days(passes)[-7:]
    return (days, f"last {plural(len(days), 'day')}") if days else (passes, "so far")


def _slices(passes: Sequence[Summary]) -> Iterator[str]:
    recent, when = _recent(passes)
    for label in trend.by_label(passes[-1:]):
        for column, values in trend.slices(recent, label).items():
            header, *rows = ([*row, ""] for row in slice_table(column, values))
            title = f"{f'{label} by' if label else 'By'} {column}, {when}"
            yield f"<h2>{_text(title)}</h2>{_table(rows, header)}"


def _features(passes: Sequence[Summary]) -> Iterator[str]:
    if recorded := [each for each in passes if each["features"]][-_PASSES:]:
        rows = []
        for name, latest in recorded[-1]["features"].items():
            own = [each["features"].get(name, {}) | {"rows": each["rows"]} for each in recorded]
            coverage, unknown, drift = (trend.mean(own, key) for key in ("coverage", "unknown", "drift"))
            note = "gone empty" if latest["empty"] else ""
            rows.append([name, percent(coverage), percent(unknown), decimal(drift, 2), note])
        yield f"<h2>Features, last {plural(len(recorded), 'pass', 'passes')}</h2>"
        yield _table(rows, ["Feature", "coverage", "unknown ids", "drift", ""])


def _tiles(passes: Sequence[Summary], regression: bool) -> str:
    tiles = {
        "passes": f"{len(passes):,}",
        "rows trained": count(trend.total(passes, "rows")),
        "keys": count(passes[-1]["keys"]),
    }
    for label, own in trend.by_label(passes).items():
        recent, when = _recent(own)
        for key in trend.quality_metrics(own, regression)[:3]:
            tiles[f"{label} {trend.NAMES[key]}, {when}".strip()] = decimal(trend.mean(recent, key))
        tiles[f"{label} predicted / actual".strip()] = decimal(trend.calibration(own), 2)
    cells = "".join(f"<div><b>{_text(value)}</b>{_text(name)}</div>" for name, value in tiles.items())
    return f'<div class="tiles">{cells}</div>'


def _plots(status: Status) -> str:
    passes, marks = status["passes"], _marks(status)
    plots, drawn = Plots(passes, marks), dict[str, str]()
    for label, own in trend.by_label(passes).items():
        of_label = Plots(own, marks).of_quality(status["regression"], label)
        drawn |= {f"{label}: {title}" if label else title: svg for title, svg in of_label.items()}
    drawn |= plots.of_system()
    figures = (f"<figure><figcaption>{_text(name)}</figcaption>{svg}</figure>" for name, svg in drawn.items())
    span = f"{pass_name(passes[0])} to {pass_name(passes[-1])}"
    note = f"Passes {span}, in the data's time ({status['timezone']})."
    if plots.gathered:
        note += f" A point stands for {_interval(plots.width)}, a band for the middle half of its passes."
    legend = "".join(
        f' <span class="mark" style="color: {MARKS[kind]}">{plural(len(minutes), kind)}</span>'
        for kind, minutes in marks.items()
    )
    spent = ", ".join(
        f"{duration(trend.total(passes, f'{phase}_seconds'))} {doing}" for phase, doing in PHASES.items()
    )
    return (
        f'<p class="note">{_text(note)}</p><p>{legend}</p><div class="plots">{"".join(figures)}</div>'
        f'<p class="note">In all: {spent}.</p>'
    )


def _marks(status: Status) -> dict[str, list[int]]:
    """For each kind of incident that happened, the middle minutes of the passes in which it did."""
    passes = status["passes"]
    by_name, finished = {pass_name(each): each for each in passes}, [each["finished_at"] for each in passes]

    def hit(event: dict[str, Any]) -> Summary:
        next_to_finish = min(bisect.bisect(finished, event["time"]), len(passes) - 1)
        return by_name.get(pass_name(event), passes[next_to_finish])

    hits = {
        kind: [hit(event) for event in status["events"] if event["kind"] == kind]
        for kind in ("restart", "rollback")
    }
    rolled_back = {each["start"] for each in hits["rollback"]}
    hits["hold"] = [each for each in passes if each["held"]]
    hits["skip"] = [
        each for each in passes if (each["skipped"] or each["missing"]) and each["start"] not in rolled_back
    ]
    return {kind: [(each["start"] + each["end"]) // 2 for each in hit] for kind, hit in hits.items() if hit}


def _interval(minutes: int) -> str:
    unit, name = next(pair for pair in ((1440, "day"), (60, "hour"), (1, "minute")) if minutes % pair[0] == 0)
    return plural(minutes // unit, name)


def _table(rows: Sequence[Sequence[str]], header: Sequence[str] = ()) -> str:
    lines = [[f"<th>{_text(cell)}</th>" for cell in header]] if header else []
    lines += [[f"<td>{_text(cell)}</td>" for cell in row] for row in rows]
    body = "\n".join(f"<tr>{''.join(cells)}</tr>" for cells in lines)
    return f'<div class="scroll"><table>{body}</table></div>'


def _text(text: str) -> str:
    return html.escape(printable(text))
