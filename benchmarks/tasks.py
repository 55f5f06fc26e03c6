"""Ranking losses, retrieval and late labels on real data, each beside the plain way to do the same.

    python benchmarks/tasks.py ranking retrieval
    python benchmarks/tasks.py late --orders FILE

The first two use MovieLens-100k. FILE is a Parquet file of orders, with the columns time, customer, item,
country, quantity, price, and reordered_at: when the customer bought the item again within 28 days, or null.
Passes are days. Figures pool the last 80% of them, each scored by the model of the day before.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from datasets import movielens_ratings
from live_job import COMMAND, WORK, Settings
from sklearn.metrics import log_loss, roc_auc_score

from ps_trainer.serving.dumps import DumpFollower
from ps_trainer.serving.files import read_rows
from ps_trainer.serving.model import ServedModel
from ps_trainer.store.output import Output

DAY, WINDOW_DAYS, DEPTH, HISTORY = pd.Timedelta(days=1), 28, 50, 20
_SLOWER_KEYS, _FASTER_NET = {"embedding.optimizer.lr": 0.02}, {"train.optimizer.lr": 0.004}
RATES = ({}, _SLOWER_KEYS, _FASTER_NET, _SLOWER_KEYS | _FASTER_NET)


@contextmanager
def trained(rows: pd.DataFrame, settings: Settings) -> Iterator[Path]:
    """Trains each row on its `day`, and yields the output with every day's dump."""
    WORK.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=WORK) as scratch:
        for day, own in rows.groupby("day"):
            (folder := Path(scratch, f"{day:%Y%m%d}")).mkdir()
            own.drop(columns="day").to_parquet(folder / "rows.parquet")
        settings = {
            "output": "output",
            "passes": {"days": f"{rows.day.min():%Y%m%d}..{rows.day.max():%Y%m%d}", "minutes": 1440},
            "data": {"path": "%Y%m%d", "partition_minutes": 1440, "ready_marker": None, "on_missing": "skip"},
            "retention.dumps": 1000,
            "train.strategy": "sync",
        } | settings
        Path(scratch, "config.yaml").write_text("seed: 0")
        _run(scratch, "train", "config.yaml", *_overrides(settings))
        yield Path(scratch, "output")


def _overrides(settings: Settings) -> list[str]:
    return [f"{key}={json.dumps(value)}" for key, value in settings.items()]


def _run(folder: str, *arguments: str) -> str:
    command = subprocess.run([*COMMAND, *arguments], cwd=folder, capture_output=True, text=True)
    if command.returncode:
        sys.exit(command.stderr[-3000:])
    return command.stdout


def later_days(rows: pd.DataFrame, output: Path) -> Iterator[tuple[pd.DataFrame, ServedModel]]:
    days = list(rows.groupby("day"))
    for day, own in days[len(days) // 5 :]:
        yield own, DumpFollower(Output(output), f"{day - DAY:%Y%m%d}/1").model


def ranking(changes: Settings) -> None:
    """Grouped AUC over each user's ratings of a day."""
    rows = movielens_ratings().sort_values(["day", "user"], kind="stable")
    settings = {"data.label": "liked", "data.sparse": ["user", "item"], "data.group": "user"}
    for loss in ("logloss", "pairwise", "softmax"):
        for rates in RATES:
            with trained(rows, settings | {"train.loss": loss} | rates | changes) as output:
                scored = _scored(rows, output)
            groups = (own for _, own in scored.groupby(["day", "user"]) if own.liked.nunique() > 1)
            auc = np.mean([roc_auc_score(own.liked, own.score) for own in groups])
            print(f"{loss}: grouped AUC {auc:.4f} with {rates or 'the defaults'}", flush=True)


def retrieval(changes: Settings) -> None:
    """How often a film is among the 50 best that its user had not rated before it."""
    rows = movielens_ratings().assign(rated=1).reset_index(drop=True)
    earlier = {}
    for _, own in rows.groupby("user"):
        films, counts = own.item.to_numpy(), np.searchsorted(own.time, own.time)
        earlier |= {row: films[:count] for row, count in zip(own.index, counts, strict=True)}
    rows["history"] = [earlier[row][-HISTORY:] for row in rows.index]
    settings = {
        "data.label": "rated",
        "data.sparse": ["user", "item", {"name": "history", "table": "item", "pooling": "mean"}],
        "data.shuffle": True,
        "model": {"name": "two_tower", "args": {"towers": {"user": ["user", "history"], "item": ["item"]}}},
    }
    hits: dict[str, list[bool]] = {}
    with trained(rows, settings | changes) as output:
        for own, model in later_days(rows, output):
            past = rows[rows.day < own.day.iloc[0]]
            catalogue = past.drop_duplicates("item")
            lists = {"two_tower": _vectors(model, "user", own) @ _vectors(model, "item", catalogue).T}
            for days in (7, 14, 30, 365):
                counts = past.item[past.day >= own.day.iloc[0] - days * DAY].value_counts()
                lists[f"most popular in {days} days"] = counts.reindex(
                    catalogue.item, fill_value=0
                ).to_numpy()
            items = catalogue.item.to_numpy()
            is_rated = np.array([np.isin(items, earlier[row]) for row in own.index])
            for name, scores in lists.items():
                best = np.argpartition(np.where(is_rated, np.inf, -scores), DEPTH)[:, :DEPTH]
                hits.setdefault(name, []).extend((items[best] == own.item.to_numpy()[:, None]).any(1))
    for name, found in hits.items():
        print(f"{name}: recall at {DEPTH} {np.mean(found):.4f} over {len(found):,} ratings")


def _vectors(model: ServedModel, tower: str, rows: pd.DataFrame) -> np.ndarray:
    return np.vstack([model.embed(tower, batch) for batch in read_rows(model.spec.data, rows)])


def _scored(rows: pd.DataFrame, output: Path) -> pd.DataFrame:
    def scores(own: pd.DataFrame, model: ServedModel) -> np.ndarray:
        return np.concatenate([model.score(batch)[:, 0] for batch in read_rows(model.spec.data, own)])

    return pd.concat(own.assign(score=scores(own, model)) for own, model in later_days(rows, output))


def late(changes: Settings, file: Path) -> None:
    """Each way gets a label no sooner than it could be known."""
    orders = pd.read_parquet(file)
    orders = orders.assign(day=orders.time.dt.normalize(), again=orders.reordered_at.notna() * 1)
    converted = orders[orders.again == 1]
    stream = pd.concat([orders.assign(again=0), converted.assign(day=converted.reordered_at.dt.normalize())])
    stream = stream.assign(at=stream.time.where(stream.again == 0, stream.reordered_at)).sort_values(
        "at", kind="stable"
    )
    settings = {
        "data.label": "again",
        "data.sparse": ["customer", "item", "country"],
        "data.dense": ["quantity", "price"],
    }
    for name, rows, loss in (
        (f"waiting {WINDOW_DAYS} days", orders.assign(day=orders.day + WINDOW_DAYS * DAY), "logloss"),
        ("fake_negative", stream, "fake_negative"),
        ("log loss on the same stream", stream, "logloss"),
        ("labels known at once, which cannot be had", orders, "logloss"),
    ):
        with trained(rows, settings | {"train.loss": loss} | changes) as output:
            _report_reorders(name, _scored(orders, output))
    with joined_and_trained(orders, changes) as output:
        _report_reorders("join, init and train", _scored(orders, output))


@contextmanager
def joined_and_trained(orders: pd.DataFrame, changes: Settings) -> Iterator[Path]:
    """Splits the orders into two logs, and leaves all else to the commands."""
    events = {
        "out": "rows",
        "days": f"{orders.day.min():%Y%m%d}..{orders.day.max():%Y%m%d}",
        "minutes": 1440,
        "impressions": {"path": "orders/%Y%m%d"},
        "labels": {
            "name": "again",
            "path": "reorders/%Y%m%d",
            "keys": "row_id",
            "window": f"{WINDOW_DAYS}d",
            "late": "repeat",
        },
        "data": {"on_missing": "skip"},
    }
    orders = orders.assign(row_id=np.arange(len(orders)))
    logs = {
        "orders": orders[["row_id", "time", "customer", "item", "country", "quantity", "price"]],
        "reorders": orders[["row_id"]].assign(time=orders.reordered_at).dropna(),
    }
    with tempfile.TemporaryDirectory(dir=WORK) as scratch:
        for name, log in logs.items():
            log.to_parquet(Path(scratch, f"{name}.parquet"), index=False)
            _run(
                scratch,
                "partition",
                f"{name}.parquet",
                "--time-column=time",
                f"--out={name}",
                "--minutes=1440",
            )
        Path(scratch, "events.yaml").write_text(json.dumps(events))
        _run(scratch, "join", "events.yaml")
        Path(scratch, "job.yaml").write_text(_run(scratch, "init", "rows"))
        _run(
            scratch, "train", "job.yaml", *_overrides({"output": "output", "retention.dumps": 1000} | changes)
        )
        yield Path(scratch, "output")


def _report_reorders(name: str, scored: pd.DataFrame) -> None:
    auc, loss = roc_auc_score(scored.again, scored.score), log_loss(scored.again, scored.score)
    rate = scored.score.mean() / scored.again.mean()
    print(f"{name}: AUC {auc:.4f}, log loss {loss:.4f}, predicted over actual {rate:.3f}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("tasks", nargs="+", choices=["ranking", "retrieval", "late"])
    parser.add_argument("--orders", type=Path, metavar="FILE")
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=JSON", help="changes to the configs")
    options = parser.parse_args()
    if "late" in options.tasks and not options.orders:
        parser.error("late needs --orders")
    given: dict[str, Any] = {
        key: json.loads(value) for key, value in (each.split("=", 1) for each in options.set)
    }
    for task in options.tasks:
        late(given, options.orders) if task == "late" else {"ranking": ranking, "retrieval": retrieval}[task](
            given
        )
