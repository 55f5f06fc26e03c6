"""What `join` reads, when it reads it, and what it says about wrong input."""

import gzip
import json
from datetime import UTC, date, datetime
from zoneinfo import ZoneInfo

import pyarrow as pa
import pytest

from ps_trainer.data.partition.times import NO_TIME
from ps_trainer.errors import UserError
from ps_trainer.join.inputs.times import to_micros
from ps_trainer.join.settings import load
from tests.data.reading import ids_of
from tests.join.events import HOUR, START, configure, days, deliver, join, mark, moment, written

EPOCH = int(START.timestamp())
SUMMER = int(datetime(2024, 7, 13, 10, 0, 5, tzinfo=UTC).timestamp()) * 10**6


@pytest.mark.parametrize(
    ("value", "micros"),
    [
        (SUMMER // 10**6, 0),
        (f"{SUMMER // 10**6}.25", 250_000),
        (SUMMER // 1000 + 1, 1000),
        (str(SUMMER * 1000 + 7000), 7),
        ("2024-07-13 12:00:05.000001", 1),
        ("2024-07-13T10:00:05Z", 0),
        ("2024-07-13 10:00:05.5 UTC", 500_000),
        ("13.07.2024 12:00:05,5", 500_000),
        ("7/13/2024 12:00:05 PM", 0),
        (20240713120005, 0),
        (datetime(2024, 7, 13, 12, 0, 5), 0),
        (datetime(2024, 7, 13, 10, 0, 5, tzinfo=UTC), 0),
        (date(2024, 7, 13), -(12 * HOUR + 5) * 10**6),
    ],
)
def test_times_keep_their_seconds_however_they_are_spelt(value, micros):
    zone = ZoneInfo("Europe/Berlin")
    assert to_micros(pa.array([value]), None, zone).tolist() == [SUMMER + micros]
    assert to_micros(pa.array([None, value]), None, zone).tolist() == [NO_TIME, SUMMER + micros]


def test_ids_reach_the_trainer_as_in_the_raw_log(tmp_path):
    texts = ["007", "18446744073709551615", "-1", "1.10", "1" * 30, "true", "2024-01-01", "é"]
    stored = [
        pa.array([2**63 + 1], pa.uint64()),
        pa.array([2**62 + 1]),
        pa.array([3.9], pa.float32()),
        pa.array([7.0]),
    ]
    lines = "".join(f"{EPOCH},{at},{text}\n" for at, text in enumerate(texts))
    deliver(tmp_path, "shown", 0, gzip.compress(f"Time,Item,User ID\n{lines}".encode()))
    deliver(
        tmp_path,
        "shown",
        0,
        f'{{"time": {EPOCH}, "item": 9, "user_id": [9007199254740993, "a b"]}}',
        "part-1",
    )
    for at, array in enumerate(stored):
        deliver(
            tmp_path,
            "shown",
            0,
            pa.table({"time": [START], "item": [10 + at], "user_id": array}),
            f"part-2{at}",
        )
    deliver(tmp_path, "click", 0, f"time;item\n{EPOCH};010\n{EPOCH};0.0\n")
    mark(tmp_path, "click", [1])
    join(tmp_path)
    rows = written(tmp_path)[0]
    raw = [*(pa.array([text]) for text in texts), pa.array([["9007199254740993", "a b"]]), *stored]
    assert ids_of(pa.array([row["User ID"] for row in rows])) == [ids_of(each)[0] for each in raw]
    assert [row["item"] for row in rows if row["click"]] == ["0", "10"]


def test_a_key_that_first_comes_late_in_a_json_file_is_kept(tmp_path):
    rows = [{"time": 0, "item": at, "page": {"nested": 1}} for at in range(3000)]
    assert (
        deliver(tmp_path, "shown", 0, [*rows, {"time": 1, "item": 0, "coupon": "x"}]).stat().st_size > 1 << 17
    )
    mark(tmp_path, "click", [0, 1])
    join(tmp_path, impressions={"path": "shown/%Y%m%d/%H", "columns": "rare"})
    assert written(tmp_path)[0][-1] == {"rare": None} | {
        "time": moment(1).isoformat(),
        "item": "0",
        "coupon": "x",
        "click": 0,
    }


def test_names_and_values_stay_text(tmp_path):
    (folder := tmp_path / "it's [a]* 100% $path").mkdir()
    key, value = 'a"); DROP TABLE x; --', "'); SELECT $1; --"
    deliver(folder, "shown", 0, [{"time": time, key: value, "serial": 1} for time in (0, 9)])
    deliver(folder, "click", 0, [{"time": 1, key: value}])
    mark(folder, "click", [1])
    (folder / "t.jsonl").write_text(json.dumps({key: value, "it's": 5}))
    history = {"name": "../'h", "of": "click", "by": key, "value": key}
    join(
        folder,
        labels=[{"name": "click", "keys": key}],
        history=history,
        tables={"path": "t.jsonl", "keys": key},
    )
    assert [(row["click"], row["../'h"], row["it's"]) for row in written(folder)[0]] == [
        (1, [], "5"),
        (0, [value], "5"),
    ]
    assert [path.name for path in (folder / "rows/_history").iterdir()] == ["..%2F%27h.parquet"]


def test_what_is_left_out_is_counted(tmp_path, caplog):
    shown = [
        {"time": 0, "item": 1},
        {"time": 0, "item": 1},
        {"time": -1, "item": 2},
        {"time": 99 * HOUR, "item": 3},
    ]
    deliver(tmp_path, "shown", 0, shown)
    deliver(tmp_path, "click", 0, f"time,item\nsoon,1\n{EPOCH + 601},1\n1,2,3\n")
    mark(tmp_path, "shown", range(4)), mark(tmp_path, "click", range(4))
    join(tmp_path)
    deliver(tmp_path, "click", 0, [{"time": 600, "item": 1}], "late")
    counts = join(tmp_path, days=days(2))
    assert counts["impressions"] == {
        "read": 4,
        "matched": 2,
        "twice": 1,
        "out of order": 2,
        "out of range": 2,
    }
    assert counts["labels[0]"] == {"read": 4, "bad": 2, "without an impression": 1, "matched": 1, "late": 1}
    assert "2 of 3 rows are bad, and are left out" in caplog.text
    assert [row["click"] for row in written(tmp_path)[0]] == [0]


@pytest.mark.parametrize(
    ("settings", "clicks", "message"),
    [
        (
            {},
            "time,item\n" + "".join(f"{EPOCH + 900},i{at}\n" for at in range(9)),
            'only 0 of 9 events of "click" .* same item',
        ),
        (
            {"labels": [{"name": "click", "window": "30m"}], "days": days(2)},
            "time,item\n" + "".join(f"{EPOCH + HOUR},i{at}\n" for at in range(100)),
            "only 0 of 100 events",
        ),
        ({}, "time,itme\n1,1\n", 'there is no column "item"; did you mean "itme"'),
        ({}, "time,item\n" + "x,1\n" * 11, r"line 2: column \"time\" holds 'x'.*labels\[0\].time_format"),
        ({}, "time,item\n01/02/2024 10:00,1\n", r"labels\[0\].time_format: the date .* is ambiguous"),
        (
            {"labels": [{"name": "Item", "path": "click/%Y%m%d/%H"}]},
            "",
            'has the column "item", which the rows also get',
        ),
        ({"labels": [{"name": "clicks"}]}, "", r"labels\[0\].path: .*clicks/ does not exist"),
        (
            {"labels": [{"name": "click", "path": "click/%H"}]},
            "",
            "gives several partitions of 60 minutes one name",
        ),
        ({"minutes": 120, "days": days(2)}, "", r"partition_minutes: .*01 lies between two partitions"),
        ({"days": "20231231+", "data": {"on_missing": "fail"}}, "", "00/_SUCCESS is overdue"),
        (
            {"history": {"name": "h", "of": "click", "by": "item", "value": "x"}},
            f"time,item\n{EPOCH},1\n",
            'have the column "x"',
        ),
        (
            {"tables": {"path": "twice.csv", "keys": "item"}},
            "",
            r"1 rows have the same item .* set tables\[0\].time",
        ),
        (
            {"tables": {"path": "other.csv", "keys": "item"}},
            "",
            "only 0 of 9 impressions are found by the keys item",
        ),
        ({"out": "click"}, "", "holds days that `join` did not write"),
    ],
)
def test_wrong_input_is_refused_before_a_row_is_written(tmp_path, settings, clicks, message):
    deliver(tmp_path, "shown", 0, [{"time": 0, "item": at} for at in range(9)])
    deliver(tmp_path, "click", 0, clicks)
    mark(tmp_path, "shown", [1]), mark(tmp_path, "click", [1])
    (tmp_path / "twice.csv").write_text("item,price\n1,2\n1,3\n")
    (tmp_path / "other.csv").write_text("item,price\nx,2\n")
    with pytest.raises(UserError, match=message):
        join(tmp_path, **settings)
    assert not any(written(tmp_path).values())


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ({"labels.window": 10}, r'labels\[0\].window: "10" is not a duration'),
        ({"labels.given": "buy"}, '"buy" is no label before this one'),
        ({"labels.windw": "1m"}, r"did you mean labels\[0\].window"),
        ({"history": {"name": "h", "of": "buy", "by": "a", "value": "b"}}, "write one of click"),
        ({"days": "202401010030+"}, "must start and end with a partition"),
    ],
)
def test_mistakes_in_the_config_name_the_key(tmp_path, override, message):
    with pytest.raises(UserError, match=message):
        load(configure(tmp_path), override)


def test_rows_whose_windows_are_open_at_the_end_of_the_logs_are_held_back(tmp_path, caplog):
    deliver(tmp_path, "shown", 0, [{"time": HOUR - 1, "item": 1}])
    mark(tmp_path, "click", [0])
    join(tmp_path)
    assert not written(tmp_path) and "the rows from 20240101/00 on are held back" in caplog.text
    deliver(tmp_path, "click", 1, [{"time": HOUR, "item": 1}])
    join(tmp_path)
    assert [row["click"] for row in written(tmp_path)[0]] == [1]
    with pytest.raises(UserError, match=r'labels: the rows in .* were written with .*"10m"'):
        join(tmp_path, labels=[{"name": "click", "window": "1h"}])


@pytest.mark.parametrize(("day", "hours"), [("20240331", [0, 1, 3]), ("20241027", [0, 1, 2, 2])])
def test_daylight_saving_loses_no_row(tmp_path, day, hours):
    midnight = int(datetime.strptime(day, "%Y%m%d").replace(tzinfo=ZoneInfo("Europe/Berlin")).timestamp())
    for at, hour in enumerate(hours):
        (partition := tmp_path / f"shown/{day}/{hour:02}").mkdir(parents=True, exist_ok=True)
        (partition / f"part-{at}").write_text(f"time,item\n{midnight + at * HOUR + 5},1\n")
        (partition / "_SUCCESS").touch()
    label = {"name": "click", "path": "shown/%Y%m%d/%H", "window": "0s"}
    counts = join(
        tmp_path, days=f"{day}..{day}{hours[-1] + 1:02}00", timezone="Europe/Berlin", labels=[label]
    )
    assert [hour for hour, rows in written(tmp_path).items() for row in rows if row["click"]] == hours
    assert "out of order" not in counts["impressions"]
