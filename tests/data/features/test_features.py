"""Transforms, weights and kept columns, in training and in serving."""

import math
import struct

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import xxhash
from pydantic import ValidationError

from ps_trainer.config.data import DataSettings
from ps_trainer.data.reader import Reader
from ps_trainer.errors import UserError
from tests.data.reading import Row, as_lists, plain_id, read, read_text, settings

FEATURES = {
    "dense": [{"name": "price", "log": True, "missing": -3}, {"name": "stats", "size": 2}],
    "sparse": [
        {"name": "tags", "separator": "::", "missing": "none"},
        {"name": "band", "column": "price", "buckets": [0.1, 10]},
        {"name": "pair", "cross": ["tags", "user"]},
        {"name": "priced", "cross": ["user", "band"]},
        {"name": "exact", "column": "price"},
    ],
}
COLUMNS = {
    "price": [0.1, None, 50],
    "stats": [[1, 2], None, [3, 4]],
    "tags": [[5, 6], [], [5]],
    "user": [7, 8, None],
}


def cross(*ids):
    return xxhash.xxh64_intdigest(struct.pack(f"<{len(ids)}Q", *ids))


def log(value):
    return float(np.float32(math.copysign(math.log1p(abs(np.float32(value))), value)))


NONE = plain_id("none")
EXPECTED = [
    ([log(0.1), 1, 2], [[5, 6], [1], [cross(5, 7), cross(6, 7)], [cross(7, 1)], [0x3FB999999999999A]]),
    ([log(-3), 0, 0], [[NONE], [], [cross(NONE, 8)], [], []]),
    ([log(50), 3, 4], [[5], [2], [], [], [50]]),
]


def test_transforms_of_a_file(tmp_path):
    content = 'y,price,stats,tags,user\n1,0.1,"[1, 2]",5:: 6::,7\n1,\\N,,,8\n1,50,3 4,5,\\N\n'
    result = read_text(tmp_path, content, missing_words=["\\N"], **FEATURES)
    assert [row[1:] for row in result.rows] == EXPECTED


@pytest.mark.parametrize("kind", [dict, pa.table, pa.record_batch, pd.DataFrame])
def test_serving_applies_the_same_transforms(kind):
    rows = Reader(settings(weight="w", keep="id", **FEATURES), batch_size=1).from_columns(kind(COLUMNS))
    assert [row[1:] for row in as_lists(rows)] == EXPECTED


def test_serving_takes_arrays_and_any_number_of_rows():
    reader = Reader(settings(dense={"name": "v", "size": 2}, sparse="a"), batch_size=1)
    for count in 0, 1, 9000:
        vectors = np.arange(2 * count).reshape(count, 2)
        rows = reader.from_columns({"v": vectors, "a": np.arange(count)})
        assert np.array_equal(rows.dense, vectors) and rows.ids.tolist() == list(range(count))


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"a": [1]}, 'there is no column "price"'),
        ({"a": [1, 2], "price": [1]}, 'column "a" has 2 rows, but "price" has 1'),
        ({"a": "abc", "price": [1, 2, 3]}, 'column "a" must be a list'),
        ({"a": [{"b": 1}], "price": [1]}, 'column "a" is of type struct'),
        ({"a": [1, 2], "price": [1, math.inf]}, 'row 2 of the input: column "price" holds inf'),
        ([{"a": 1, "price": 1}], "got list; give an Arrow table"),
    ],
)
def test_serving_refuses_what_it_cannot_score(columns, message):
    with pytest.raises(UserError, match=message):
        Reader(settings(dense="price", sparse="a"), batch_size=1).from_columns(columns)


def test_parquet_lists_dictionaries_booleans_and_nulls(tmp_path):
    columns = {
        "Y": [True, False, None, True],
        "flag": [None, True, True, False],
        "v": pa.array([[1, 2], [3, 4], [5, 6], [7, 8]], pa.list_(pa.float32(), 2)),
        "a": pa.array(["x", None, "x", "7"]).dictionary_encode(),
        "b": pa.array([["p", None, "5"], None, [], []], pa.large_list(pa.string())),
        "id": [10, 11, 12, 13],
        "unread": [{"deep": 1}] * 4,
    }
    pq.write_table(pa.table(columns), tmp_path / "part")
    result = read(tmp_path, settings(dense=["flag", {"name": "v", "size": 2}], sparse=["a", "b"], keep="id"))
    assert result.rows == [
        Row(1, [0, 1, 2], [[plain_id("x")], [plain_id("p"), 5]]),
        Row(0, [1, 3, 4], [[], []]),
        Row(1, [0, 7, 8], [[7], []]),
    ]
    assert result.joined.keep.to_pydict() == {"id": [10, 11, 13]} and result.bad[0].line == 3


def test_labels_weights_and_kept_columns(tmp_path):
    content = 'id,y,buy,w,a\n007,1,0,2.5,1\nb,1,1,-1,2\nc,0,0,,3\n"d,""",0,1,0,4\n,0,0,1,5\n'
    rows = read_text(tmp_path, content, label=["buy", "y"], weight="w", sparse="a", keep=["id", "a"]).joined
    assert rows.labels.tolist() == [[0, 1], [1, 0], [0, 0]] and rows.weights.tolist() == [2.5, 0, 1]
    assert rows.keep.to_pydict() == {"id": ["007", 'd,"', None], "a": ["1", "4", "5"]}


def test_a_cross_multiplies_weights_and_has_a_limit(tmp_path):
    many = " ".join(f"{field}:{id_}:1" for field in (0, 1) for id_ in range(400))
    result = read_text(tmp_path, f"1 {many}\n1 0:5:2 1:6:3 1:7:1\n", sparse={"name": "x", "cross": [0, 1]})
    assert result.rows[0].ids == [[cross(5, 6), cross(5, 7)]] and result.joined.id_weights.tolist() == [6, 2]
    assert [bad[1:] for bad in result.bad] == [(1, "has more than the limit of 100,000 ids")]


def test_shorthands_survive_a_round_trip():
    data = DataSettings(
        path="unused",
        label="y",
        dense="I8..10",
        sparse=[3, "s08..s10", {"name": "C1..C2", "dim": 4}],
        columns=["y", "1..2"],
    )
    assert [feature.name for feature in data.dense] == ["I8", "I9", "I10"]
    assert [feature.name for feature in data.sparse] == ["3", "s08", "s09", "s10", "C1", "C2"]
    assert data.sparse[-1].embedding == {"dim": 4} and data.columns == ("y", "1", "2")
    assert DataSettings(**data.model_dump(mode="json")) == data


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({}, "at least one feature"),
        ({"sparse": ["C1..C3", "C2"]}, 'names "C2" twice'),
        ({"sparse": "C3..C1"}, "must rise"),
        ({"sparse": ["a", "y"]}, '"y" is a label'),
        ({"sparse": {"name": "a", "buckets": [2, 1]}}, "must rise"),
        ({"sparse": {"name": "a", "cross": ["b"]}}, "two or more"),
        ({"sparse": "a", "command": "zcat | parse"}, "list of arguments"),
        ({"sparse": "a", "encoding": "klingon"}, "not a text encoding"),
    ],
)
def test_senseless_settings_are_refused(keys, message):
    with pytest.raises(ValidationError, match=message):
        settings(**keys)
