"""Measures `serve --items` over a million items, with a model that was trained on a made-up log.

python benchmarks/retrieval.py
"""

import socket
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import cycle
from pathlib import Path

import datasets
import faiss
import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from serving import ask, comparison, latencies, post, running
from threadpoolctl import threadpool_limits

import ps_trainer
from ps_trainer.serving.dumps import DumpFollower
from ps_trainer.serving.retrieval.catalogue import read_catalogue
from ps_trainer.serving.retrieval.index import ItemIndex
from ps_trainer.store.output import Output
from ps_trainer.table.system.memory import Pages

ITEMS, USERS, CATEGORIES, BRANDS = 1_000_000, 100_000, 500, 20_000
PASSES, PASS_ROWS, HISTORY = 6, 400_000, 8
K, QUERIES = 50, 300


def make_and_train(folder: Path) -> None:
    """Each user has three categories, and takes their items by a long-tailed popularity."""
    rng = np.random.default_rng(0)
    ranks = np.arange(1, ITEMS // CATEGORIES + 1)
    popularity = ranks**-0.8 / (ranks**-0.8).sum()
    tastes = (CATEGORIES * rng.random((USERS, 3)) ** 2).astype(int)
    catalogue = pa.table(
        {
            "item": np.arange(ITEMS),
            "category": np.arange(ITEMS) % CATEGORIES,
            "brand": (BRANDS * rng.random(ITEMS) ** 3).astype(int),
            "price": rng.lognormal(3, 1, ITEMS).round(2),
        }
    )

    def log(rows: int) -> pa.Table:
        users = rng.integers(0, USERS, (rows, 1))
        shape = rows, 1 + HISTORY
        items = (
            CATEGORIES * rng.choice(len(ranks), shape, p=popularity)
            + tastes[users, rng.integers(0, 3, shape)]
        )
        history = pa.FixedSizeListArray.from_arrays(items[:, 1:].ravel(), HISTORY)
        return (
            catalogue.take(items[:, 0]).append_column("user", [users[:, 0]]).append_column("history", history)
        )

    for hour in range(PASSES):
        (partition := folder / f"data/20240101/{hour:02}").mkdir(parents=True, exist_ok=True)
        pq.write_table(log(PASS_ROWS), partition / "rows.parquet", row_group_size=50_000)
        (partition / "_SUCCESS").touch()
    pq.write_table(catalogue, folder / "items.parquet")
    pq.write_table(log(1000), folder / "test.parquet")
    towers = {"user": ["user", "history"], "item": ["item", "category", "brand", "price"]}
    config = ps_trainer.Config(
        output=str(folder / "output"),
        passes={"days": f"20240101..20240101{PASSES:02}00"},
        data={
            "path": str(folder / "data/%Y%m%d/%H"),
            "dense": [{"name": "price", "log": True}],
            "sparse": [
                "user",
                "item",
                "category",
                "brand",
                {"name": "history", "table": "item", "pooling": "mean"},
            ],
        },
        model={"name": "two_tower", "args": {"towers": towers}},
    )
    ps_trainer.train(config)


def building(folder: Path) -> str:
    """What the loader does for a new catalogue, and then again for each dump."""
    model, process = DumpFollower(Output(folder / "output")).model, psutil.Process()
    model.warm_up()
    before, start = process.memory_info().rss, time.perf_counter()
    catalogue = read_catalogue(model, folder / "items.parquet")
    loaded, read = process.memory_info().rss, time.perf_counter()
    peak = loaded
    with ThreadPoolExecutor(1) as pool:
        built = pool.submit(ItemIndex, model, catalogue, Pages)
        while not built.done():
            peak = max(peak, process.memory_info().rss)
            time.sleep(0.02)
    return (
        f"Reading {built.result().size:,} items takes {read - start:.1f} s "
        f"and {(loaded - before) / 1e6:.0f} MB. "
        f"Building their index takes {time.perf_counter() - read:.1f} s and {(peak - loaded) / 1e6:.0f} MB."
    )


def searching(folder: Path) -> list[str]:
    """An item counts as found if its exact score reaches that of the exact K-th best."""
    rows, predictor = (
        pq.read_table(folder / "test.parquet")[:QUERIES].to_pylist(),
        ps_trainer.Predictor(folder / "output"),
    )
    queries, items = predictor.embed(rows, "user"), predictor.embed(folder / "items.parquet", "item")
    singles = [post({"rows": [row]}) for row in rows]
    searches = [
        post({"context": {name: row[name] for name in ("user", "history")}, "k": K}, "/retrieve")
        for row in rows
    ]
    command = [
        "ps_trainer",
        "serve",
        str(folder / "output"),
        "--processes=1",
        "--items",
        str(folder / "items.parquet"),
    ]
    with running(command, singles[0]) as address, socket.create_connection(address) as connection:
        shares, exact_seconds = [], []
        for query, search in zip(queries, searches, strict=True):
            start = time.perf_counter()
            least = np.partition(scores := items @ query, -K)[-K]
            exact_seconds.append(time.perf_counter() - start)
            shares.append(np.sum(scores[ask(connection, search)["items"]] >= least) / K)
        next_search, next_single = cycle(searches).__next__, cycle(singles).__next__
        ours, single = latencies(
            lambda: ask(connection, next_search()), lambda: ask(connection, next_single())
        )
    return [
        "| Request | Median | 99th percentile | Beside | Its median | Ratio |",
        "|---" * 6 + "|",
        comparison(f"`/retrieve`, the best {K}", ours, "`/predict`, one row", single),
        "",
        f"It finds {np.mean(shares):.2%} of the exact best {K}, and {min(shares):.0%} for the worst "
        f"of {QUERIES} queries. An exact search in NumPy takes {np.median(exact_seconds) * 1e3:.1f} ms.",
    ]


def main() -> None:
    folder = datasets.once("retrieval", make_and_train)
    torch.set_num_threads(1)
    faiss.omp_set_num_threads(1)
    with threadpool_limits(1):
        print(building(folder), "", *searching(folder), sep="\n")


if __name__ == "__main__":
    main()
