"""The time and memory of `join`, as the rows grow tenfold, and as a join grows older.

    python benchmarks/join.py [--rows 10000000] [size] [age]

Requests of ten impressions get clicks within 10 minutes, and orders within 7 days that are given the click
and repeat their row. Each row also gets its user's last 20 clicks, and its item's price at the time.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from datetime import UTC, datetime, timedelta
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from live_job import COMMAND, WORK

START, HOUR_MS, ITEMS = datetime(2024, 1, 1, tzinfo=UTC), 3_600_000, 100_000
CLICK_RATE, ORDER_RATE, ROWS_PER_USER, ROWS_PER_FILE = 0.05, 0.1, 100, 500_000


def write_logs(folder: Path, hours: int, rows_an_hour: int) -> None:
    """Each hour brings new users, who keep coming back. Events lie in the partitions of their own times."""
    rng, origin = np.random.default_rng(0), int(START.timestamp() * 1000)

    def write(log: str, name: str, rows: pa.Table) -> None:
        own_hours = (rows["time"].to_numpy() - origin) // HOUR_MS
        for hour in np.unique(own_hours[own_hours <= hours]).tolist():
            pq.write_table(rows.filter(own_hours == hour), partition(log, hour) / f"{name}.parquet")

    def partition(log: str, hour: int) -> Path:
        return folder / log / f"{START + timedelta(hours=hour):%Y%m%d/%H}"

    def later(rows: pa.Table, share: float, mean_ms: float) -> pa.Table:
        rows = rows.filter(rng.random(len(rows)) < share)
        return rows.set_column(
            0, "time", [rows["time"].to_numpy() + rng.exponential(mean_ms, len(rows)).astype(int)]
        )

    for log in "shown", "clicks", "orders":
        for hour in range(hours + 1):
            partition(log, hour).mkdir(parents=True)
            (partition(log, hour) / "_SUCCESS").touch()
    count = min(rows_an_hour, ROWS_PER_FILE)
    for first in range(0, hours * rows_an_hour, count):
        numbers = first + np.arange(0, count, 10)
        users = rng.integers((first // rows_an_hour + 1) * rows_an_hour // ROWS_PER_USER, size=len(numbers))
        shown = pa.table(
            {
                "time": (origin + numbers * HOUR_MS // rows_an_hour).repeat(10),
                "request": pa.array(rng.integers(2**63, size=len(numbers)).repeat(10)).cast(pa.string()),
                "user": users.repeat(10),
                "item": (ITEMS * rng.random(count) ** 3).astype(int),
                "position": np.arange(count) % 10,
                "device": rng.choice(["phone", "tablet", "desktop"], len(numbers)).repeat(10),
                "score": rng.random(count, np.float32),
            }
        )
        clicks = later(shown, CLICK_RATE, 60_000)
        write("shown", str(first), shown)
        write("clicks", str(first), clicks.select(["time", "request", "item"]))
        write("orders", str(first), later(clicks, ORDER_RATE, HOUR_MS).select(["time", "user", "item"]))
    since = origin + np.append(np.zeros(ITEMS, int), rng.integers(hours * HOUR_MS, size=ITEMS))
    items = {"item": np.arange(2 * ITEMS) % ITEMS, "valid_from": since, "price": rng.random(2 * ITEMS)}
    pq.write_table(pa.table(items), folder / "items.parquet")


def join(hours: int, rows_an_hour: int, window: str = "7d") -> tuple[float, float, np.ndarray]:
    """Returns the seconds, the peak memory in MB, and the seconds of each partition after the first."""
    click = {"name": "click", "path": "clicks/%Y%m%d/%H", "keys": ["request", "item"], "window": "10m"}
    buy = {"name": "buy", "path": "orders/%Y%m%d/%H", "keys": ["user", "item"], "window": window}
    settings = {
        "out": "rows",
        "days": f"20240101..{START + timedelta(hours=hours):%Y%m%d%H%M}",
        "impressions": {"path": "shown/%Y%m%d/%H"},
        "labels": [click, buy | {"given": "click", "late": "repeat"}],
        "history": [{"name": "history", "of": "click", "by": "user", "value": "item", "length": 20}],
        "tables": [{"path": "items.parquet", "keys": ["item"], "time": "valid_from"}],
    }
    WORK.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=WORK) as scratch:
        write_logs(folder := Path(scratch), hours, rows_an_hour)
        (folder / "events.yaml").write_text(json.dumps(settings))
        began = time.monotonic()
        process = subprocess.Popen([*COMMAND, "join", folder / "events.yaml"], stdout=subprocess.DEVNULL)
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.monotonic() - began
        rows = sum(pq.read_metadata(file).num_rows for file in folder.glob("rows/2*/*/*.parquet"))
        if status or rows < 0.999 * hours * rows_an_hour:  # A request may show an item twice.
            sys.exit(f"the join wrote {rows:,} rows, and ended with {status}")
        ends = sorted(marker.stat().st_mtime for marker in folder.glob("rows/2*/*/_SUCCESS"))
    return seconds, usage.ru_maxrss / 1024, np.diff(ends)


def size(rows: int) -> None:
    for hours in 10, 1:
        (few, _, _), (seconds, memory, _) = (join(hours, count // hours) for count in (rows // 10, rows))
        print(f"{rows:,} rows in {hours} h: {seconds:.1f} s, {memory:,.0f} MB", end="; ")
        print(f"that is {seconds / few:.1f} times the {few:.1f} s of a tenth of them", flush=True)


def age(rows: int) -> None:
    """With a window of 2 hours and the default `late_hours`, the state is full after 26 hours."""
    _, memory, seconds = join(hours := 90, rows // 1000, window="2h")
    means = ", ".join(f"{seconds[at : at + 29].mean():.2f}" for at in range(0, hours, 30))
    print(f"{hours} x {rows // 1000:,} rows: {means} s a partition in each 30 hours, {memory:,.0f} MB")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", default=["size", "age"], metavar="size|age")
    parser.add_argument("--rows", type=int, default=10_000_000)
    options = parser.parse_args()
    for part in options.parts:
        {"size": size, "age": age}[part](options.rows)
