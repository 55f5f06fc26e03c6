"""`join` among the other commands, beside live logs, and in a store."""

import json
import signal
import subprocess
import sys
from threading import Event

import fsspec
import pyarrow.parquet as pq
import pytest

from ps_trainer.config import load
from ps_trainer.errors import DamageError
from ps_trainer.join import loop, settings
from tests.cli.conftest import run  # noqa: F401
from tests.data.reading import read
from tests.join.events import HOUR, START, configure, days, deliver, join, mark, written
from tests.waiting import wait_until

HISTORY = {"name": "history", "of": "click", "by": "user", "value": "item", "length": 2}


def test_init_writes_the_labels_losses_and_history_that_fit(tmp_path, run):  # noqa: F811
    shown = [{"time": int(START.timestamp()) + at, "user": at % 7, "item": f"i{at % 11}"} for at in range(60)]
    for log, rows in ("shown", shown), ("click", shown[::3]), ("buy", shown[::6]):
        (tmp_path / "log.jsonl").write_text("\n".join(map(json.dumps, rows)))
        run(f"partition log.jsonl --time-column time --out {log} --minutes 1")
    buy = {"name": "buy", "path": "buy/%Y%m%d/%H%M", "given": "click", "late": "repeat", "window": "7d"}
    labels = [{"name": "click", "path": "click/%Y%m%d/%H%M"}, buy]
    configure(tmp_path, impressions={"path": "shown/%Y%m%d/%H%M"}, labels=labels, history=HISTORY)
    (tmp_path / "all.yaml").write_text("extends: events.yaml\ndata: {on_missing: skip}")
    assert "20240101/00: 70 rows, 30 with click, 10 with buy\n" in run("join all.yaml").out

    (tmp_path / "job.yaml").write_text(run("init rows").out)
    config = load(tmp_path / "job.yaml")
    data = config.dataset
    assert [(each.name, each.given, each.is_late) for each in data.labels] == [
        ("click", None, False),
        ("buy", "click", True),
    ]
    assert [(each.name, each.table_name, each.sequence) for each in data.sparse] == [
        ("user", "user", None),
        ("item", "item", None),
        ("history", "item", 2),
    ]
    assert config.model.name == "mmoe"
    labels = read(tmp_path / "rows/20240101/00/part-00000.parquet", data).joined.labels
    assert [((own == 0).sum(), (own == 1).sum()) for own in labels.T] == [(40, 20), (20, 10)]


def test_it_follows_the_logs_and_keeps_the_latest_histories(tmp_path):
    def latest():
        path = tmp_path / "rows/_history/history.parquet"
        return path.exists() and pq.read_table(path).to_pylist()

    deliver(tmp_path, "shown", 0, [{"time": at, "user": "007", "item": at} for at in range(3)])
    deliver(tmp_path, "click", 0, [{"time": 9 - at, "item": at} for at in range(3)])
    command = [
        sys.executable,
        "-m",
        "ps_trainer",
        "join",
        configure(tmp_path, days="20240101+", history=HISTORY),
    ]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            assert "shown/20240101/01/_SUCCESS is overdue; waiting on" in process.stderr.readline()
            assert not written(tmp_path)
            deliver(tmp_path, "shown", 1, [{"time": HOUR, "user": 7, "item": "new"}])
            deliver(tmp_path, "click", 1, [{"time": HOUR + 1, "item": "new"}])
            wait_until(latest, "the histories are written")
        finally:
            process.terminate()
    assert process.returncode == 128 + signal.SIGTERM
    assert latest() == [{"user": "7", "history": ["0", "new"]}]
    assert [len(rows) for rows in written(tmp_path).values()] == [3]


def test_the_state_does_not_grow_with_the_age_of_the_join(tmp_path, monkeypatch):
    monkeypatch.setattr("ps_trainer.join.state._MERGED_AT_ONCE", 4)
    for hour in range(17):
        for log in "shown", "click":
            deliver(
                tmp_path, log, hour, [{"time": hour * HOUR + at, "user": 1, "item": at} for at in range(9)]
            )
    join(
        tmp_path,
        days=days(16),
        history=HISTORY,
        labels=[{"name": "click", "late": "repeat"}],
        data={"late_hours": 0},
    )
    progress = json.loads((tmp_path / "rows/_join/progress.json").read_text())
    assert all(sum(file["rows"] for file in files) <= 4 * 9 for files in progress["tables"].values())
    assert all(len(position["files"]) <= 2 for position in progress["positions"].values())
    files = list((tmp_path / "rows/_join/files").iterdir())
    assert len(files) == sum(map(len, progress["tables"].values()))

    for file in files:
        file.write_bytes(file.read_bytes()[:-1])
    with pytest.raises(DamageError, match="is missing or cut short"):
        join(tmp_path, days=days(17), history=HISTORY, labels=[{"name": "click", "late": "repeat"}])


def test_logs_rows_and_state_may_lie_in_a_store(tmp_path, s3):
    deliver(tmp_path, "logs/shown", 0, [{"time": 0, "user": 1, "item": 1}])
    deliver(tmp_path, "logs/click", 1, [{"time": HOUR, "item": 1}])
    mark(tmp_path, "logs/shown", [1]), mark(tmp_path, "logs/click", [0])
    system, root = fsspec.url_to_fs(s3.url, **s3.options)
    for path in (tmp_path / "logs").glob("*/*/*/*"):
        system.pipe_file(f"{root}/{path.relative_to(tmp_path)}", path.read_bytes())
    path = configure(
        tmp_path,
        out=f"{s3.url}/rows",
        impressions={"path": f"{s3.url}/logs/shown/%Y%m%d/%H"},
        labels=[
            {"name": "click", "path": f"{s3.url}/logs/click/%Y%m%d/%H", "window": "2h", "late": "repeat"}
        ],
        history=HISTORY,
        data={"storage_options": s3.options},
    )
    for hours in 1, 2:
        loop.run(settings.load(path, {"days": days(hours)}), Event())
        with system.open(f"{root}/rows/20240101/0{hours - 1}/part-00000.parquet") as file:
            assert pq.read_table(file)["click"].to_pylist() == [hours - 1]
    assert system.exists(f"{root}/rows/20240101/01/_SUCCESS") and system.exists(
        f"{root}/rows/_history/history.parquet"
    )
