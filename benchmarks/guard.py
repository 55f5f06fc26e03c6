"""What the default guard lets through when labels break, and what it costs when they do not.

    python benchmarks/guard.py [flights] [movielens]
    python benchmarks/guard.py LOG.parquet --time NAME --label NAME --sparse NAME ... [--dense NAME ...]

Each set is trained in hourly and in daily passes: untouched with no guard, untouched with the guard, and with
breaks of each kind put in. Jobs run under `sync`, so the untouched ones learn the same weights.
"""

import argparse
import subprocess
import sys
import tempfile
from collections.abc import Callable
from itertools import product, takewhile
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from datasets import movielens_ratings
from live_job import COMMAND, WORK

from ps_trainer import status
from ps_trainer.cli.flights import YEAR_END, YEAR_START, Flights
from ps_trainer.clock import to_minute

Summary = dict[str, Any]

KINDS: dict[str, Callable[[np.ndarray, np.random.Generator], np.ndarray]] = {
    "flipped": lambda labels, _: 1 - labels,
    "zeros": lambda labels, _: 0 * labels,
    "ones": lambda labels, _: 0 * labels + 1,
    "90% lost": lambda labels, draws: labels * (draws.random(len(labels)) < 0.1),
}
LENGTHS = (1, 4)  # in passes that have rows
NO_GUARD = ["guard.action=warn", "train.score=pass", "passes.dump_every=24"]


class Log(NamedTuple):
    rows: pd.DataFrame  # with a column "time"
    label: str
    sparse: list[str]
    dense: list[str]


def flights() -> Log:
    table, sparse = Flights(), ["carrier", "flight", "tailnum", "origin", "dest", "hour", "weekday"]
    hours = [
        table.between(start, start + 60).to_pandas().assign(time=pd.Timestamp(start, unit="m"))
        for start in range(YEAR_START, YEAR_END, 60)
    ]
    return Log(pd.concat(hours, ignore_index=True), "delayed", sparse, [])


def movielens() -> Log:
    ratings = movielens_ratings()
    return Log(ratings.assign(time=pd.to_datetime(ratings.time, unit="s")), "liked", ["user", "item"], [])


def train(
    log: Log, passes: dict[pd.Timestamp, pd.DataFrame], minutes: int, overrides: list[str]
) -> list[Summary]:
    """The summaries of the passes that have rows."""
    template, first, last = "%Y%m%d/%H" if minutes == 60 else "%Y%m%d", min(passes), max(passes)
    with tempfile.TemporaryDirectory(dir=WORK) as scratch:
        for start, rows in passes.items():
            (folder := Path(scratch, "data", f"{start:{template}}")).mkdir(parents=True)
            rows[[log.label, *log.sparse, *log.dense]].to_csv(folder / "rows.csv", index=False)
        (config := Path(scratch, "config.yaml")).write_text(f"""
            output: output
            passes: {{days: {first:%Y%m%d}..{last:%Y%m%d}, minutes: {minutes}, checkpoint_every: 24}}
            data: {{path: "data/{template}", partition_minutes: {minutes}, ready_marker: null,
                    on_missing: skip, label: {log.label}, sparse: {log.sparse}, dense: {log.dense}}}
            train: {{strategy: sync}}
            cluster: {{workers: 1}}
        """)
        job = subprocess.run([*COMMAND, "train", config, *overrides], capture_output=True, text=True)
        if job.returncode:
            sys.exit(job.stderr[-3000:])
        every = status(Path(scratch, "output"), all_passes=True)["passes"]
    days = {each["day"]: each["day_metrics"] for each in every if each["day_metrics"]}
    return [each | {"day_metrics": days[each["day"]]} for each in every if each["rows"]]


def mean(passes: list[Summary], key: str) -> float:
    known = [each for each in passes if each[key] is not None]
    return float(np.average([each[key] for each in known], weights=[each["rows"] for each in known]))


def auc_by_day(passes: list[Summary]) -> float:
    return mean(list({each["day"]: each["day_metrics"] for each in passes}.values()), "auc")


def measure(name: str, log: Log, minutes: int, days: int | None) -> None:
    rows = log.rows[log.rows.time < log.rows.time.min().normalize() + pd.Timedelta(days=days or 9999)]
    passes = dict(iter(rows.groupby(rows.time.dt.floor(f"{minutes}min"))))
    unguarded, guarded = (train(log, passes, minutes, overrides) for overrides in (NO_GUARD, []))
    held, sizes = sum(bool(each["held"]) for each in guarded), [len(each) for each in passes.values()]
    print(f"\n{name}, {len(passes):,} passes of {minutes} minutes, median {np.median(sizes):,.0f} rows")
    print(
        f"  untouched: {held} held ({held / len(passes):.2%}); served AUC {auc_by_day(guarded):.4f}, "
        f"and {auc_by_day(unguarded):.4f} with no guard"
    )

    # Each break begins with a pass of at least the median size, and they are evenly spread.
    cases, starts, draws = list(product(LENGTHS, KINDS)), list(passes), np.random.default_rng(0)
    room, broken = len(starts) // (len(cases) + 1), dict(passes)
    places = [
        next(at for at in range(room * number, len(starts)) if sizes[at] >= np.median(sizes))
        for number in range(1, len(cases) + 1)
    ]
    for (length, kind), place in zip(cases, places, strict=True):
        for start in starts[place : place + length]:
            labels = KINDS[kind](passes[start][log.label].to_numpy(), draws)
            broken[start] = passes[start].assign(**{log.label: labels})
    found = train(log, broken, minutes, [])
    assert [each["start"] for each in found] == [to_minute(each.to_pydatetime()) for each in starts]
    print("  break      passes  rows  published (rows)  held after  served after: AUC, log loss (untouched)")
    for (length, kind), place, end in zip(cases, places, [*places[1:], len(starts)], strict=True):
        within, later = found[place : place + length], slice(place + length, min(place + length + 24, end))
        published = [each["rows"] for each in within if each["published"]]
        held = len(list(takewhile(lambda each: each["held"], found[later.start :])))
        figures = "{:.3f} {:.3f} ({:.3f} {:.3f})".format(
            *(mean(run[later], key) for run in (found, unguarded) for key in ("auc", "logloss"))
        )
        size = sum(each["rows"] for each in within)
        print(
            f"  {kind:10} {length:6} {size:5} {len(published):10} ({sum(published):4}) {held:11}  {figures}",
            flush=True,
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("sets", nargs="*", default=["flights", "movielens"])
    parser.add_argument("--time", default="time")
    parser.add_argument("--label")
    parser.add_argument("--sparse", nargs="+", default=[])
    parser.add_argument("--dense", nargs="+", default=[])
    parser.add_argument("--minutes", nargs="+", type=int, choices=(60, 1440), default=[1440, 60])
    parser.add_argument("--days", type=int, help="only the first so many")
    options = parser.parse_args()
    WORK.mkdir(exist_ok=True)
    for each in options.sets:
        if known := {"flights": flights, "movielens": movielens}.get(each):
            log = known()
        elif options.label and options.sparse:
            frame = pd.read_parquet(each).rename(columns={options.time: "time"}).astype({options.label: int})
            log = Log(frame, options.label, options.sparse, options.dense)
        else:
            parser.error(f"a file such as {each} needs --label and --sparse")
        for length in options.minutes:
            measure(Path(each).stem, log, length, options.days)
