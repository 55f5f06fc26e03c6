"""`partition` puts every row, unchanged, into the partition of its time."""

import gzip
import json
from datetime import UTC, datetime, timedelta
from itertools import pairwise

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from typer.testing import CliRunner

from ps_trainer.cli.app import app
from ps_trainer.config import load
from ps_trainer.data.partition import cutting, logs
from ps_trainer.data.partition.repeats import find_repeats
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
        (lambda time: f"{time:%Y/%m/%d %H:%M:%S}", []),
        (lambda time: f"{time:%d.%m.%Y %-H:%M:%S}", []),
        (lambda time: f"{time:%d %b %Y %I:%M %p}", []),
        (lambda time: f"{time + timedelta(hours=1):%d/%b/%Y:%H:%M:%S} +0100", []),
        (lambda time: f'"{time:%a, %d %B %Y %H:%M:%S} GMT"', []),
        (lambda time: f"{time:%y%m%d%H}", ["--time-format", "%y%m%d%H"]),
    ],
)
def test_times_in_their_usual_spellings(tmp_path, spell, options):
    result = partition(tmp_path, log_of(map(spell, TIMES)), *options)
    assert ids_by_partition(tmp_path) == EXPECTED
    assert "5 rows to 26 partitions, 23 of them empty" in result.stdout
    assert len(list((tmp_path / "out").glob("*/*/_SUCCESS"))) == 26
    assert sorted(path.name for path in (tmp_path / "out").glob("[!_]*")) == ["20240101", "20240102"]


def test_init_takes_up_the_result(tmp_path):
    partition(tmp_path, log_of(TIMES))
    (tmp_path / "job.yaml").write_text(starter_config(str(tmp_path / "out")))
    config = load(tmp_path / "job.yaml")
    assert (config.passes.days, config.data.path) == (
        "20240101..202401020200",
        (f"{tmp_path}/out/%Y%m%d/%H",),
    )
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
        (log_of([2124010113]), "see --time-format"),
        (log_of([START, "1999-01-01"]), "no row lies between 1999-01-01"),
        (log_of(["13/01/2024", "01/02/2024"]), '"01/02/2024" is ambiguous.*%d/%m/%Y or %m/%d/%Y'),
        (log_of([]), "hold no rows"),
        ("y,when\n1,2\n", 'no column "at"'),
    ],
)
def test_nothing_is_written_of_a_log_that_cannot_be_cut(tmp_path, content, message):
    with pytest.raises(UserError, match=message):
        partition(tmp_path, content)
    assert not list((tmp_path / "out").iterdir())


@pytest.mark.parametrize(
    "date",
    ["2024/01/13", "13.01.2024", "13 Jan 2024", "13/01/2024", "1/13/2024", "20240113", "20240113005959"],
)
def test_a_date_with_one_meaning_needs_no_format(tmp_path, date):
    partition(tmp_path, log_of([date]))
    assert ids_by_partition(tmp_path) == {"20240113/00": [0]}


def as_parquet(times):
    sink = pa.BufferOutputStream()
    pq.write_table(pa.table({"y": [1] * len(times), "a": range(len(times)), "at": times}), sink)
    return sink.getvalue().to_pybytes()


@pytest.mark.parametrize("write", [log_of, as_parquet])
def test_a_later_cut_adds_only_the_new_rows_and_changes_no_file(tmp_path, write):
    partition(tmp_path, write(TIMES[:3]))
    before = {path: path.read_bytes() for path in (tmp_path / "out").glob("*/*/part-*")}
    assert "Wrote 2 rows" in partition(tmp_path, write(TIMES)).stdout
    assert "Wrote 0 rows" in partition(tmp_path, write(TIMES)).stdout
    assert ids_by_partition(tmp_path) == EXPECTED
    assert {path: path.read_bytes() for path in before} == before


def test_a_day_is_marked_to_its_end_only_once_a_later_one_has_begun(tmp_path):
    def marked():
        return [len(list(tmp_path.glob(f"out/2024010{day}/*/_SUCCESS"))) for day in (1, 2, 3)]

    partition(tmp_path, log_of(["2024-01-01 11:59"]))
    assert marked() == [12, 0, 0]
    partition(tmp_path, log_of(["2024-01-03 05:00"]))
    assert marked() == [24, 0, 6]
    partition(tmp_path, log_of(["2024-01-02 05:00"]))
    assert marked() == [24, 24, 6]


@pytest.mark.parametrize("kinds", [30, 2**62])
@pytest.mark.parametrize(("first", "stop"), [(0, 150), (80, 170), (100, 200), (20, 60), (-50, 10)])
def test_equal_rows_are_repeats_only_where_the_logs_overlap(kinds, first, stop):
    log = np.random.default_rng(0).integers(0, kinds, 300).astype(np.uint64)
    repeated = find_repeats([log[50:150]], log[50 + first : 50 + stop])
    assert repeated.tolist() == [0 <= row < 100 for row in range(first, stop)]


@pytest.mark.parametrize("kinds", [25, 2000, 2**62])
def test_logs_that_grow_side_by_side_give_each_row_once(kinds):
    logs, files = np.random.default_rng(1).integers(0, kinds, (2, 600)).astype(np.uint64), []
    for before, size in pairwise([0, 200, 201, 400, 600]):
        for log in logs:
            repeated = find_repeats(files, log[:size]) if files else np.zeros(size, bool)
            assert repeated.tolist() == [row < before for row in range(size)]
            files.append(log[:size][~repeated])


@pytest.mark.parametrize("kinds", [9, 10_000])
def test_small_pieces_of_a_coarse_log_are_no_repeats(kinds):
    log = np.random.default_rng(2).integers(0, kinds, 600).astype(np.uint64)
    assert not any(find_repeats([log[:at]], log[at : at + 2]).any() for at in range(500, 600, 2))


def test_a_coarse_log_that_is_exported_again_in_another_order_is_recognized():
    log = np.random.default_rng(3).integers(0, 300, 400).astype(np.uint64)
    assert find_repeats([log[:300]], np.sort(log)).sum() == 300


@pytest.mark.parametrize("write", ["to_csv", "to_parquet"])
def test_a_column_that_pandas_has_turned_into_floats_makes_no_row_new(tmp_path, write):
    rows = {"y": [1] * 5, "at": TIMES, "a": range(5)}
    partition(tmp_path, getattr(pd.DataFrame(rows | {"age": [7] * 5})[:4], write)(index=False))
    again = getattr(pd.DataFrame(rows | {"age": [7, 7, 7, 7, None]}), write)(index=False)
    assert "Wrote 1 rows" in partition(tmp_path, again).stdout
    assert ids_by_partition(tmp_path) == EXPECTED


def test_the_zone_and_the_length_reach_init_and_later_cuts(tmp_path):
    partition(tmp_path, log_of(TIMES[1:2]), "--timezone", "Asia/Tokyo", "--minutes", "120")
    partition(tmp_path, log_of(TIMES[1:3]))
    assert ids_by_partition(tmp_path) == {"20240102/06": [0], "20240102/08": [1]}
    (tmp_path / "job.yaml").write_text(starter_config(str(tmp_path / "out")))
    config = load(tmp_path / "job.yaml")
    assert (config.passes.timezone, config.data.partition_minutes) == ("Asia/Tokyo", 120)
    with pytest.raises(UserError, match="was cut with --minutes 120 --timezone Asia/Tokyo"):
        partition(tmp_path, log_of(TIMES), "--timezone", "UTC")


def test_a_private_log_gives_private_files(tmp_path):
    (tmp_path / "log").touch(0o600)
    partition(tmp_path, log_of([*TIMES[:3]]))
    partition(tmp_path, log_of([*TIMES, "soon"]))
    assert [path.stat().st_mode & 0o777 for path in tmp_path.glob("out/*/*/part-*")] == [0o600] * 6
