"""The config that `init` prints loads as it is, and reads every row."""

import os
import time
from datetime import UTC, datetime, timedelta

import pytest
from typer.testing import CliRunner

from ps_trainer.cli.app import app
from ps_trainer.clock import to_minute
from ps_trainer.config import load
from ps_trainer.data.arrival.template import Template, refuse_repeats
from ps_trainer.data.starter.text import starter_config
from ps_trainer.errors import UserError
from tests.data.reading import WRITERS, read, rows_for

LOG = "row_id,time,Is Click,price,num_views,user,city,tags,nothing\n" + "".join(
    f"r{n},2024-01-01 10:{n:02}:00,{n % 2},{n / 4},{n},{n % 7},{'Oslo' if n else ''},a^b{n},\n"
    for n in range(40)
)


def start(tmp_path, path, label=None):
    (tmp_path / "job.yaml").write_text(starter_config(str(path), label))
    config = load(tmp_path / "job.yaml")
    refuse_repeats([Template(config.data.path[0])], config.passes.span, config.data.partition_minutes)
    return config


def names(features):
    return [feature.name for feature in features]


def test_columns_are_sorted_into_label_numbers_and_ids(tmp_path):
    (tmp_path / "log.csv").write_text(LOG)
    result = CliRunner().invoke(app, ["init", str(tmp_path / "log.csv")])
    assert "# Not used: time:" in result.stdout and "# Not used: nothing:" in result.stdout
    data = start(tmp_path, tmp_path / "log.csv").dataset
    assert (data.label_names, data.keep, names(data.dense)) == (
        ("Is Click",),
        ("row_id",),
        ["price", "num_views"],
    )
    assert [(f.name, f.separator) for f in data.sparse] == [("user", None), ("city", None), ("tags", "^")]


@pytest.mark.parametrize("kind", WRITERS)
def test_every_format_gets_a_config_that_reads_all_rows(tmp_path, kind):
    (path := tmp_path / "part").write_bytes(WRITERS[kind](rows_for(kind, 1, 100)))
    data = start(tmp_path, path).dataset.replace(shuffle=False)
    assert data.format in (kind, "auto")
    assert [row.label for row in read(path, data).rows] == [row.label for row in rows_for(kind, 1, 100)]


@pytest.mark.parametrize(
    ("content", "dense", "sparse"),
    [
        ("A title;;\nclick;price;user\n1;0,5;7\n0;2,25;8\n", ["price"], ["user"]),
        ("1,0.5,a\n0,1.5,b\n", ["column1"], ["column2"]),
        ("y,1,2,3\n1,5,6,7\n0,5,6,7\n", [], ["1", "2", "3"]),
        ('{"y":1,"v":[0.5,1],"deep":{"a":1},"a":["x"]}\n', ["v"], ["a"]),
        (
            'y,no,${HOME},"a: #b, c",%d,007,été\n1,a,a,a,a,a,a\n',
            [],
            ["no", "${HOME}", "a: #b, c", "%d", "007", "été"],
        ),
    ],
)
def test_odd_files_and_names_survive(tmp_path, content, dense, sparse):
    (path := tmp_path / "50% ${X} #1.txt").write_text(content)
    data = start(tmp_path, path).dataset
    assert (names(data.dense), names(data.sparse)) == (dense, sparse)
    result = read(Template(data.path[0]).name(0), data)
    assert result.rows and not result.bad


def test_the_label_is_asked_for_when_it_is_not_plain(tmp_path):
    (path := tmp_path / "log.csv").write_text("sold,new,price,city\n1,0,2.5,a\n0,1,3.5,b\n")
    with pytest.raises(UserError, match="name it with --label, from: sold, new"):
        start(tmp_path, path)
    with pytest.raises(UserError, match='no column "solt"; did you mean "sold"'):
        start(tmp_path, path, "solt")
    with pytest.raises(UserError, match="must hold 0 and 1"):
        start(tmp_path, path, "city")
    assert start(tmp_path, path, "SOLD").dataset.label_names == ("sold",)
    assert start(tmp_path, path, "price").dataset.regressions == (True,)


@pytest.mark.parametrize(
    ("folders", "template", "minutes", "days"),
    [
        (["20240101/00", "20240102/23"], "%Y%m%d/%H", 60, "20240101..20240102"),
        (["20240101/1300", "20240101/1305"], "%Y%m%d/%H%M", 5, "202401011300..202401011310"),
        (
            ["dt=2024-01-31/hour=00", "dt=2024-02-01/hour=07"],
            "dt=%Y-%m-%d/hour=%H",
            60,
            "20240131..202402010800",
        ),
        (["2024/01/01", "2024/01/03"], "%Y/%m/%d", 1440, "20240101..20240103"),
    ],
)
def test_time_partitions_are_recognized(tmp_path, folders, template, minutes, days):
    for folder in folders:
        (tmp_path / "data" / folder).mkdir(parents=True)
        (tmp_path / "data" / folder / "part.csv").write_text(LOG)
    for path in tmp_path / "data", tmp_path / "data" / folders[0] / "part.csv":
        config = start(tmp_path, path)
        assert (config.data.path, config.passes.days) == ((f"{tmp_path}/data/{template}",), days)
        assert (config.data.partition_minutes, config.data.ready_marker) == (minutes, None)
        assert config.passes.minutes == minutes
        assert config.data.on_missing == ("wait" if minutes == 5 else "skip")


@pytest.mark.parametrize(
    ("host", "offset", "zone"),
    [("UTC", 0, "UTC"), ("UTC", -5, "Etc/GMT+5"), ("UTC", 8, "Etc/GMT-8"), ("Asia/Tokyo", 9, "Asia/Tokyo")],
)
def test_a_live_folder_is_followed_by_its_markers_and_its_clock(tmp_path, monkeypatch, host, offset, zone):
    monkeypatch.setenv("TZ", host)
    now = time.time()
    hour = datetime.fromtimestamp(now, UTC).replace(minute=0, second=0, microsecond=0, tzinfo=None)
    hour += timedelta(hours=offset)
    for ago in range(5):
        (folder := tmp_path / f"data/{hour - timedelta(hours=ago):%Y%m%d/%H}").mkdir(parents=True)
        (folder / "part.csv").write_text(LOG if ago else LOG + LOG.partition("\n")[2])
        os.utime(folder / "part.csv", (now, now))
        if ago:
            (folder / "_SUCCESS").touch()
    config = start(tmp_path, tmp_path / "data")
    assert (config.data.ready_marker, config.data.on_missing) == ("_SUCCESS", "wait")
    assert config.passes.span == (to_minute(hour) - 240, to_minute(hour))
    assert config.passes.timezone == zone


def test_outputs_are_named_after_their_data(tmp_path):
    for name in ("clicks.csv", "shop/data/20240101/00/a.csv", "views/dt=2024-01-01/a.csv"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(LOG)
    outputs = [start(tmp_path, tmp_path / name).output for name in ("clicks.csv", "shop/data", "views")]
    assert outputs == [f"{tmp_path}/runs/{name}" for name in ("clicks", "shop-data", "views")]
