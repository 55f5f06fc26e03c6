"""`partition` puts every row, unchanged, into the partition of its time."""

import gzip
import json
from datetime import UTC, datetime, timedelta

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from typer.testing import CliRunner

from ps_trainer.cli.app import app
from ps_trainer.config import load
from ps_trainer.data.partition import cutting, logs
from ps_trainer.data.starter.text import starter_config
from ps_trainer.errors import UserError
from tests.data.reading import read, settings

START = datetime(2024, 1, 1, 22, 30, tzinfo=UTC)
TIMES = [START + timedelta(hours=hours) for hours in (3, 0, 1, 0, 3)]
EXPECTED = {"20240101/22": [1, 3], "20240101/23": [2], "20240102/01": [0, 4]}


def partition(tmp_path, content, *options):
    (tmp_path / "log").write_bytes(content if isinstance(content, bytes) else content.encode())
    arguments = [str(tmp_path / "log"), "--time-column", "at", "--out", str(tmp_path / "out"), *options]
    return CliRunner().invoke(app, ["partition", *arguments], catch_exceptions=False)


def ids_by_partition(tmp_path, **keys):
    folders = {path.parent for path in (tmp_path / "out").glob("2*/**/part-*")}
    data = settings(sparse="a", **keys)
    return {str(path.relative_to(tmp_path / "out")): read(path, data).joined.ids.tolist() for path in folders}


def log_of(times):
    return "y,at,a\n" + "".join(f"1,{time},{row}\n" for row, time in enumerate(times))


@pytest.mark.parametrize(
    ("spell", "options"),
    [
        (lambda time: int(time.timestamp()), []),
        (lambda time: int(time.timestamp()) * 1000, []),
        (lambda time: time.timestamp() + 0.25, []),
        (lambda time: f"{time:%Y-%m-%d %H:%M:%S}", []),
        (lambda time: f"{time - timedelta(hours=5):%Y-%m-%dT%H:%M:%S.123}-05:00", []),
        (lambda time: f"{time:%y%m%d%H}", ["--time-format", "%y%m%d%H"]),
    ],
)
def test_times_in_their_usual_spellings(tmp_path, spell, options):
    result = partition(tmp_path, log_of(map(spell, TIMES)), *options)
    assert ids_by_partition(tmp_path) == EXPECTED
    assert "5 rows to 48 partitions, 45 of them empty" in result.stdout
    assert len(list((tmp_path / "out").glob("*/*/_SUCCESS"))) == 48
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == ["20240101", "20240102"]


def test_init_takes_up_the_result(tmp_path):
    partition(tmp_path, log_of(TIMES))
    (tmp_path / "job.yaml").write_text(starter_config(str(tmp_path / "out")))
    config = load(tmp_path / "job.yaml")
    assert (config.passes.days, config.data.path) == ("20240101..20240102", (f"{tmp_path}/out/%Y%m%d/%H",))
    assert (config.data.ready_marker, config.data.on_missing) == ("_SUCCESS", "wait")


def test_rows_are_copied_as_they_are(tmp_path):
    header, rows = "Title\r\ny;at;a\r\n", [f'1,0;{TIMES[1]};"say ""hi""\r\n007"\r\n', f"0;{TIMES[3]};1.50"]
    partition(tmp_path, gzip.compress((header + "\r\n".join(rows)).encode("utf-16")))
    assert (tmp_path / "out/20240101/22/part-00000.csv").read_bytes() == f"{header}{''.join(rows)}\n".encode()


def test_other_formats_and_more_than_is_held_in_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(cutting, "HELD_BYTES", 1)
    monkeypatch.setattr(logs, "_PARQUET_ROWS", 2)
    sink = pa.BufferOutputStream()
    pq.write_table(pa.table({"y": [1] * 5, "a": range(5), "at": TIMES}), sink)
    seconds = [int(time.timestamp()) for time in TIMES]
    cases = [
        (sink.getvalue().to_pybytes(), None),
        ("".join(json.dumps({"y": 1, "at": at, "a": row}) + "\n" for row, at in enumerate(seconds)), None),
        ("".join(f"y:1 at:{at} a:{row}\n" for row, at in enumerate(seconds)), None),
        ("".join(f"1\t{at}\t{row}\n" for row, at in enumerate(seconds)), ["y", "at", "a"]),
    ]
    for number, (content, columns) in enumerate(cases):
        (folder := tmp_path / str(number)).mkdir()
        partition(folder, content, *(["--columns", ",".join(columns)] if columns else []))
        assert ids_by_partition(folder, columns=columns) == EXPECTED


def test_other_lengths_and_clocks(tmp_path):
    partition(tmp_path, log_of(TIMES[1:3]), "--minutes", "20", "--timezone", "Europe/Berlin")
    assert ids_by_partition(tmp_path) == {"20240101/2320": [0], "20240102/0020": [1]}


def test_a_few_rows_without_a_time_are_set_aside(tmp_path):
    result = partition(tmp_path, log_of([*TIMES, "soon", ""]) + "1,2\n")
    assert ids_by_partition(tmp_path) == EXPECTED
    assert "3 more had no time" in result.stderr and "log line 7: 'soon' is not" in result.stderr
    assert (tmp_path / "out/_rejected/20240101/part-00000.csv").read_text() == "y,at,a\n1,soon,5\n1,,6\n1,2\n"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (log_of([14102100]), "'14102100' is not epoch .* see --time-format"),
        (log_of([202401011300]), "see --time-format"),
        (log_of([START, "1999-01-01"]), "no row lies between 1999-01-01"),
        (log_of([]), "hold no rows"),
        ("y,when\n1,2\n", 'no column "at"'),
    ],
)
def test_nothing_is_written_of_a_log_that_cannot_be_cut(tmp_path, content, message):
    with pytest.raises(UserError, match=message):
        partition(tmp_path, content)
    assert not list((tmp_path / "out").iterdir())


def test_a_day_is_never_written_twice(tmp_path):
    partition(tmp_path, log_of(TIMES))
    with pytest.raises(UserError, match="20240102 exists"):
        partition(tmp_path, log_of(TIMES[:1]))
    partition(tmp_path, log_of(["2024-01-03 05:00"]))
    assert ids_by_partition(tmp_path) == EXPECTED | {"20240103/05": [0]}
