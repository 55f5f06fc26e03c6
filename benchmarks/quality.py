"""How well we predict each pass before training on it, beside Vowpal Wabbit and LightGBM, each tuned.

    python benchmarks/quality.py [flights] [movielens]
    python benchmarks/quality.py FOLDER --label NAME --sparse NAME ... [--dense NAME ...]

FOLDER holds CSV or Parquet files under DAY/ or DAY/HOUR/, as `ps-trainer partition` writes them. Figures pool
the last 80% of the passes that have rows. We run at our defaults. A peer's setting is chosen from its grid
on the very rows that are reported, which favours it.
"""

import argparse
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from datetime import datetime
from pathlib import Path
from typing import NamedTuple

import boosted_trees
import numpy as np
import pandas as pd
import vowpalwabbit
from datasets import movielens_ratings, once
from live_job import COMMAND, WORK
from sklearn.metrics import log_loss, roc_auc_score

from ps_trainer.cli.flights import YEAR_END, YEAR_START, Flights
from ps_trainer.config.days import MinuteRange

_CONSTANT = "--sgd --power_t 0"  # a rate that does not fall, which follows drift
GRID = [
    *(f"{_CONSTANT} -l {rate}" for rate in (0.01, 0.03, 0.1, 0.3, 1)),
    *(f"-l {rate}" for rate in (0.1, 0.3, 1, 3)),
    "--ftrl --ftrl_alpha 0.1 --ftrl_beta 1",
    *(f"{_CONSTANT} -l {rate} -q ::" for rate in (0.003, 0.03)),
    *(f"-l {rate} -q ::" for rate in (0.1, 0.5, 1)),
]


class DataSet(NamedTuple):
    folder: Path
    label: str
    sparse: list[str]
    dense: list[str]
    since: tuple[str, ...] | None = None  # the first partition that is reported

    def partitions(self) -> dict[tuple[str, ...], list[Path]]:
        """The files of each partition that has some, by its day and perhaps its hour, in order."""
        found: dict[tuple[str, ...], list[Path]] = {}
        for file in sorted(self.folder.rglob("*")):
            if file.suffix in (".csv", ".parquet"):
                found.setdefault(file.parent.relative_to(self.folder).parts, []).append(file)
        if not found:
            sys.exit(f"{self.folder} holds no CSV or Parquet files")
        return found

    def frames(self) -> Iterator[tuple[tuple[str, ...], pd.DataFrame]]:
        as_text = dict.fromkeys(self.sparse, str)
        for name, files in self.partitions().items():
            read = (
                pd.read_csv(f, dtype=as_text) if f.suffix == ".csv" else pd.read_parquet(f) for f in files
            )
            yield name, pd.concat(read, ignore_index=True)


def flights() -> DataSet:
    """The demo's data: the 2013 departures from New York, by the hour."""
    folder = once("flights", lambda into: Flights().write_partitions(into, MinuteRange(YEAR_START, YEAR_END)))
    return DataSet(
        folder,
        "delayed",
        ["carrier", "flight", "tailnum", "origin", "dest", "hour", "weekday"],
        [],
        ("20130315", "09"),
    )


def movielens() -> DataSet:
    """GroupLens's MovieLens-100k by the day."""

    def make(folder: Path) -> None:
        ratings = movielens_ratings()
        for day, rows in ratings.groupby(ratings.day.dt.strftime("%Y%m%d")):
            (folder / day).mkdir(exist_ok=True)
            rows[["liked", "user", "item"]].to_csv(folder / day / "ratings.csv", index=False)

    return DataSet(once("movielens", make), "liked", ["user", "item"], [])


def ours(data: DataSet, since: tuple[str, ...], overrides: list[str]) -> tuple[np.ndarray, np.ndarray]:
    """The labels and our scores, from a real job."""
    first, *_, last = data.partitions()
    days = (datetime.strptime(last[0], "%Y%m%d") - datetime.strptime(first[0], "%Y%m%d")).days + 1
    minutes, template = (60, "%Y%m%d/%H") if len(first) > 1 else (1440, "%Y%m%d")
    with tempfile.TemporaryDirectory(dir=WORK) as scratch:
        config = Path(scratch, "config.yaml")
        config.write_text(f"""
            output: output
            passes: {{days: {first[0]}+{days}, minutes: {minutes}, save_predictions: true,
                      checkpoint_every: {1440 // minutes}, dump_every: {1440 // minutes}}}
            data: {{path: "{data.folder.resolve()}/{template}", partition_minutes: {minutes},
                    ready_marker: null, on_missing: skip, label: {data.label},
                    sparse: {data.sparse}, dense: {data.dense}}}
            train: {{score: pass}}
        """)
        job = subprocess.run([*COMMAND, "train", config, *overrides], capture_output=True, text=True)
        if job.returncode:
            sys.exit(job.stderr[-3000:])
        start = since[0], int(since[1]) + 1 if len(since) > 1 else 1
        files = sorted(Path(scratch).glob("output/predictions/*/*/*"))
        scored = pd.concat(pd.read_parquet(f) for f in files if (f.parts[-3], int(f.parts[-2])) >= start)
    return scored["label"].to_numpy(), scored["score"].to_numpy()


def examples(data: DataSet) -> Iterator[tuple[tuple[str, ...], list[int], list[str]]]:
    """Each partition's labels, and its rows in the peer's text format, with a namespace for each feature."""
    for name, rows in data.frames():
        lines = pd.Series("", index=rows.index)
        for number, column in enumerate(data.sparse):
            ids = rows[column].astype(str).str.replace(r"[\s:|]", "_", regex=True)
            lines += (f" |{chr(ord('A') + number)} " + ids).where(rows[column].notna(), "")
        for column in data.dense:
            values = rows[column].fillna(0)
            lines += f" |z {column}:" + (np.sign(values) * np.log1p(values.abs())).astype(str)
        yield name, rows[data.label].astype(int).tolist(), lines.tolist()


def vowpal_wabbit(data: DataSet, since: tuple[str, ...]) -> Iterator[tuple[str, list[int], list[float]]]:
    """For each setting of the grid, the labels and its scores."""
    passes = list(examples(data))
    reported = [label for name, labels, _ in passes if name >= since for label in labels]
    for setting in GRID:
        learner = vowpalwabbit.Workspace(f"--quiet -b 24 --loss_function logistic --link logistic {setting}")
        scores: list[float] = []
        for name, labels, lines in passes:
            scores += map(learner.predict, lines if name >= since else ())
            for label, line in zip(labels, lines, strict=True):
                learner.learn(f"{1 if label else -1}{line}")
        learner.finish()
        yield setting, reported, scores


def light_gbm(data: DataSet, since: tuple[str, ...]) -> Iterator[tuple[str, np.ndarray, np.ndarray]]:
    names, frames = zip(*((name, rows) for name, rows in data.frames() if len(rows)), strict=True)
    times = pd.to_datetime(["".join(name).ljust(10, "0") for name in names], format="%Y%m%d%H")
    numbers = (times - times[0]) // pd.Timedelta(hours=1 if len(names[0]) > 1 else 24)
    rows, passes = pd.concat(frames, ignore_index=True), np.repeat(numbers, list(map(len, frames))).to_numpy()
    start = sum(len(frame) for name, frame in zip(names, frames, strict=True) if name < since)
    labels = rows[data.label].to_numpy(int)
    for setting, scores in boosted_trees.grid_scores(
        rows[data.sparse], rows[data.dense], labels, passes, start
    ):
        yield setting, labels[start:], scores


def measure(labels: np.ndarray | list[int], scores: np.ndarray | list[float]) -> tuple[float, float]:
    return roc_auc_score(labels, scores), log_loss(labels, np.clip(scores, 1e-7, 1 - 1e-7))


def compare(name: str, data: DataSet, overrides: list[str], with_peer: bool) -> None:
    partitions = list(data.partitions())
    since = data.since or partitions[len(partitions) // 5]
    labels, scores = ours(data, since, overrides)
    print(f"{name}: {len(labels):,} rows from {'/'.join(since)} on")
    print("  ps-trainer: AUC {:.4f}, log loss {:.4f}".format(*measure(labels, scores)), flush=True)
    for title, peer in {"Vowpal Wabbit": vowpal_wabbit, "LightGBM": light_gbm}.items() if with_peer else ():
        found = {setting: measure(*scored) for setting, *scored in peer(data, since)}
        for what, setting in (
            ("AUC", max(found, key=found.get)),
            ("log loss", min(found, key=lambda s: found[s][1])),
        ):
            auc, loss = found[setting]
            print(f"  {title}, best by {what}: AUC {auc:.4f}, log loss {loss:.4f} ({setting})", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("sets", nargs="*", default=["flights", "movielens"])
    parser.add_argument("--label")
    parser.add_argument("--sparse", nargs="+", default=[])
    parser.add_argument("--dense", nargs="+", default=[])
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE", help="changes to our config")
    parser.add_argument("--no-peer", action="store_true")
    options = parser.parse_args()
    WORK.mkdir(exist_ok=True)
    for each in options.sets:
        if known := {"flights": flights, "movielens": movielens}.get(each):
            compare(each, known(), options.set, not options.no_peer)
        elif options.label and options.sparse:
            own = DataSet(Path(each), options.label, options.sparse, options.dense)
            compare(each, own, options.set, not options.no_peer)
        else:
            parser.error(f"a folder such as {each} needs --label and --sparse")
