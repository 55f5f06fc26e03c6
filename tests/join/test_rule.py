"""`join` writes what a plain statement of its rule does, on messy logs and through kills."""

import random
import signal
import subprocess
import sys

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.join.events import HOUR, World, configure, days, deliver, join, mark, moment, written

# Runs the join again and again, each time in a fork that is killed just before one of its changes to `out`.
KILLED_UNTIL_DONE = """
import os, random, re, signal, sys
from threading import Event
from ps_trainer.data.features.convert import convert
from ps_trainer.data.features.columns import Columns
from ps_trainer.data.formats import arrow
from ps_trainer.join.loop import run
from ps_trainer.join.settings import load

def count_down(event, arguments):
    global left
    is_change = event in ("os.rename", "os.remove") and not re.search("/(lease|scratch)/", str(arguments[0]))
    if is_change and not (left := left - 1):
        os.kill(os.getpid(), signal.SIGKILL)

for block in arrow.blocks([{"id": [1]}], Columns.as_ids(["id"]), ""):  # loads Numba once for all forks
    convert(block, Columns.as_ids(["id"]))
rng = random.Random(sys.argv[2])
while left := rng.randrange(3, 13):
    if not (pid := os.fork()):
        sys.addaudithook(count_down)
        run(load(sys.argv[1]), Event())
        os._exit(0)
    print(status := os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]), flush=True)
    if status != -signal.SIGKILL:
        break
"""


@pytest.fixture(autouse=True)
def _small_limits(monkeypatch):
    """Files are merged, and rows sorted in slices, as they otherwise are only in large joins."""
    monkeypatch.setattr("ps_trainer.join.database._SAMPLE_ROWS", 12)
    monkeypatch.setattr("ps_trainer.join.database._SORTED_SHARE", 3e-6)
    monkeypatch.setattr("ps_trainer.join.state._MERGED_AT_ONCE", 3)


@pytest.mark.parametrize("seed", [0, 3, 6])
def test_messy_logs_give_the_rows_of_the_rule(tmp_path, seed):
    world = World(seed, hours=7, stops=(2, 5))
    for number, stop in enumerate(world.stops):
        world.deliver(tmp_path, number)
        counts = join(tmp_path, **world.settings(stop))
    assert world.actual(tmp_path) == world.expected()
    assert all(counts["impressions"][word] for word in ("twice", "out of order", "late"))
    assert counts["rows"]["labels[0]"] and counts["labels[0]"]["without an impression"]


def test_kills_lose_and_repeat_nothing(tmp_path):
    world, statuses, seen = World(2, hours=3, stops=(1,)), [], {}
    for number, stop in enumerate(world.stops):
        world.deliver(tmp_path, number)
        command = [
            sys.executable,
            "-c",
            KILLED_UNTIL_DONE,
            configure(tmp_path, **world.settings(stop)),
            str(number),
        ]
        statuses += map(int, subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout.split())
        assert statuses[-1] == 0
        assert all(path.stat().st_mtime_ns == time for path, time in seen.items())
        seen = {path: path.stat().st_mtime_ns for path in tmp_path.glob("rows/2*/*/*")}
    assert statuses.count(-signal.SIGKILL) >= 4
    assert world.actual(tmp_path) == world.expected()
    assert not list(tmp_path.glob("rows/2*/*/.*"))


@pytest.mark.parametrize("seed", range(2))
def test_no_history_or_side_value_is_from_the_future(tmp_path, seed):
    """Each value is its own time, and the logs are read far ahead of the rows that are written."""
    rng, hours = random.Random(seed), 4

    def times(count):
        return [60 * rng.randrange(60 * (hours + 2)) for _ in range(count)]

    shown = [
        {"id": at, "time": time, "at": time, "user": rng.randrange(3)} for at, time in enumerate(times(300))
    ]
    clicks = [
        {"id": row["id"], "time": (time := row["time"] + rng.choice([0, 60, HOUR])), "clicked_at": time}
        for row in rng.sample(shown, 150)
    ]
    for log, rows in ("shown", shown), ("click", clicks):
        for hour in range(hours + 2):
            deliver(tmp_path, log, hour, [row for row in rows if row["time"] // HOUR == hour])
    versions = [{"user": rng.randrange(3), "from": moment(time), "changed_at": time} for time in times(200)]
    pq.write_table(pa.Table.from_pylist(versions), tmp_path / "users.parquet")
    mark(tmp_path, "buy", range(hours + 2))
    join(
        tmp_path,
        days=days(hours),
        labels=[
            {"name": "click", "keys": "id", "window": "1h", "late": "repeat"},
            {"name": "buy", "keys": "id", "window": "2h"},
        ],
        history={"name": "history", "of": "click", "by": "user", "value": "clicked_at"},
        tables={"path": "users.parquet", "keys": "user", "time": "from"},
    )
    rows = [row for own in written(tmp_path).values() for row in own]
    assert sum(len(row["history"]) == 20 for row in rows) > 10 and sum(row["click"] for row in rows) > 50
    assert any(row["changed_at"] == int(row["at"]) for row in rows)
    for row in rows:
        assert all(int(time) < int(row["at"]) for time in row["history"])
        assert (row["changed_at"] or 0) <= int(row["at"])
