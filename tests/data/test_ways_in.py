"""The same rows become the same arrays however they come, and so give the same model and the same scores."""

import json
import random
import unicodedata
from datetime import UTC, datetime, timedelta, timezone

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from ps_trainer.data.reader import Reader
from ps_trainer.data.requests import RequestReader
from ps_trainer.data.rows import NO_VALUE, Rows
from tests.data.reading import as_lists, ids_of, plain_id, read, settings

EAST = timezone(timedelta(hours=5, minutes=30))
DATA = settings(
    label=["y", {"name": "liked", "optional": True}],
    missing_words=["NULL", "-1", "-999.9"],
    dense=[
        {"name": "price", "log": True, "missing": 2},
        "count",
        {"name": "taste", "size": 3, "separator": "|", "brackets": True},
    ],
    sparse=[
        "user",
        {"name": "city", "missing": "nowhere"},
        {"name": "tags", "separator": "|", "brackets": True},
        {"name": "items", "separator": "|", "brackets": True, "sequence": 4, "padding": 0},
        {"name": "kinds", "separator": "|", "brackets": True, "sequence": 4, "missing": "none"},
        *("member", "size", "day", "zip", "town", "basket"),
        {"name": "band", "column": "price", "buckets": [0.1, 1, 10]},
        {"name": "crossed", "cross": ["tags", "band", "user"]},
    ],
)


def draw(seed, count):
    draws = random.Random(seed)

    def one(*values):
        return draws.choice([None, *values, *values])

    def some(*values):
        return one([one(*values) for _ in range(draws.choice([0, 1, 2, 3, 6]))])

    return [
        {
            "y": draws.randint(0, 1),
            "liked": one(-1, 0, 1),
            "price": one(0.1, 1.0, -1.0, -999.9, draws.lognormvariate(0, 3)),
            "count": one(0, -1, 7, 2**40),
            "taste": one([one(0.25, -1.0, draws.random()) for _ in range(3)]),
            "user": one(0, -1, -2, draws.getrandbits(50)),
            "city": one("NULL", "", "007", "7", "-1", "São Paulo", ' a,"b" '),
            "tags": some("a", "b c", "NULL", "", "12"),
            "items": some(0, -1, 5, draws.getrandbits(40)),
            "kinds": some("x", "y", "", "NULL", "3"),
            "member": one(True, False),
            "size": one(1.5, 2.0, -1.0, 1e-7, 12345678.0, round(draws.random(), 3)),
            "day": one(datetime(2024, 1, 1, tzinfo=UTC) + timedelta(seconds=draws.randrange(10**7))),
            "zip": one(1234, 7, 98765),
            "town": one("Zürich", "서울", "北京", "12e45678"),
            "basket": some("é", "b c", "12"),
        }
        for _ in range(count)
    ]


def with_lists_as(rows, spell):
    return [{name: spell(cell) if type(cell) is list else cell for name, cell in row.items()} for row in rows]


def joined(items):
    return "|".join("" if item is None else str(item) for item in items)


def respelt(rows, seed):
    """The same values as text, each in one of the ways that programs print it."""
    draws = random.Random(seed)
    ways = {
        "member": [str, json.dumps, lambda value: str(value).upper(), lambda value: str(int(value))],
        "size": [str, "{:.9f}".format, "{:.18e}".format],
        "day": [str, "{:%Y-%m-%dT%H:%M:%S.000Z}".format, lambda day: day.astimezone(EAST).isoformat()],
        "zip": [str, "{:05}".format, "{:.1f}".format],
        "town": [str, lambda name: unicodedata.normalize("NFD", name)],
        "basket": [repr, json.dumps, lambda items: unicodedata.normalize("NFD", repr(items))],
    }
    return [
        row | {name: draws.choice(ways[name])(row[name]) for name in ways if row[name] is not None}
        for row in rows
    ]


def files(rows, folder):
    pq.write_table(pa.Table.from_pylist(rows), folder / "arrow.parquet", row_group_size=7)
    pd.DataFrame(rows).to_parquet(folder / "pandas.parquet")
    rows = respelt(rows, 0)
    pq.write_table(pa.Table.from_pylist(rows), folder / "texts.parquet")
    for name, spell in ("joined", joined), ("printed", repr), ("json", json.dumps):
        pd.DataFrame(with_lists_as(rows, spell)).to_csv(folder / f"{name}.csv", index=False)
    sparse = [{name: cell for name, cell in row.items() if cell is not None} for row in rows]
    for name, own in ("nulls", rows), ("absent", sparse):
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in own))
    return sorted(folder.iterdir())


def tables(rows):
    table = pa.Table.from_pylist(rows)
    return {
        "dicts": rows,
        "columns": table.to_pydict(),
        "arrow": table,
        "frame": pd.DataFrame(rows),
        "objects": pd.DataFrame(rows, dtype=object),
        "nullable": pd.DataFrame(rows).convert_dtypes(),
        "frame of arrays": table.to_pandas(),
        "dicts of a frame": table.to_pandas().to_dict("records"),
        "joined": with_lists_as(respelt(rows, 1), joined),
        "half joined": with_lists_as(respelt(rows, 2), joined)[:1] + rows[1:],
        "frame of texts": pd.DataFrame(respelt(rows, 3)),
    }


def features(rows):
    empties = rows.dense_empty.tolist()
    return [(row.dense, row.ids, empty) for row, empty in zip(as_lists(rows), empties, strict=True)]


def everything(rows):
    return list(zip(np.nan_to_num(rows.labels, nan=9).tolist(), features(rows), strict=True))


@pytest.mark.parametrize("seed", range(3))
def test_every_way_in_gives_the_same_rows(tmp_path, seed):
    rows = draw(seed, 150)
    paths, requests = files(rows, tmp_path), RequestReader(DATA)
    expected, shuffled = (read(paths[0], DATA.replace(shuffle=each)).joined for each in (False, True))
    assert len(expected) == len(rows)
    for path in paths[1:]:
        assert everything(read(path, DATA).joined) == everything(expected), path.name
        assert everything(read(path, DATA.replace(shuffle=True)).joined) == everything(shuffled), path.name
    for name, table in tables(rows).items():
        batches = Reader(DATA, batch_size=64).batches_of_table(table)
        assert everything(Rows.concat([batch.rows for batch in batches])) == everything(expected), name
        assert features(requests.join([requests.read(table)])) == features(expected), name
    assert features(requests.join([requests.encode(respelt(rows, 4), {})])) == features(expected)
    assert features(requests.join([requests.read(rows * 4)])) == features(expected) * 4
    alone = [requests.read(pd.DataFrame([row])) for row in rows[:25]]
    assert features(requests.join(alone)) == features(expected)[:25]


@pytest.mark.parametrize("cell", [[7, None, 9], [7.0, np.nan, 9.0], ["7", "", "9"], "7||9", "[7, None, 9]"])
def test_a_missing_item_keeps_its_place_in_a_sequence_and_not_in_a_bag(cell):
    keys = {"separator": "|", "brackets": True}
    assert ids_of([cell], sequence=5, **keys) == [[7, NO_VALUE, 9]]
    assert ids_of([cell], sequence=5, missing="none", **keys) == [[7, plain_id("none"), 9]]
    assert ids_of([cell], **keys) == [[7, 9]]


def test_a_missing_sequence_is_empty_and_spaces_make_no_gaps():
    assert ids_of([None, "", "7  9"], sequence=5, separator=" ") == [[], [], [7, 9]]


def test_a_model_that_was_trained_without_gaps_gets_none():
    data = settings(sparse=[{"name": "x", "sequence": 5}]).replace(keeps_gaps=False)
    assert Reader(data, batch_size=1).from_columns({"x": [[7, None, 9]]}).ids.tolist() == [7, 9]


def test_padding_is_left_out():
    assert ids_of([[1, 2, 0, 0], [0, 0, 3, 4], [0, 0]], sequence=1, padding=0) == [[1, 2], [3, 4], []]
    assert ids_of(["a <pad>", "<pad>"], separator=" ", padding="<pad>", missing="0") == [[plain_id("a")], [0]]


def test_a_missing_number_matches_no_id_that_only_resembles_it():
    reader = Reader(settings(sparse="x", missing_words=["7", "99999999"]), batch_size=1)
    assert reader.from_columns({"x": ["7.0", "007", "7e0"]}).ids.tolist() == [plain_id("7e0")]
    assert reader.from_columns({"x": [99999999, 100000000]}).ids.tolist() == [100000000]
