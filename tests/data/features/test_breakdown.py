"""`data.group` and `data.slices` as the reader gives them."""

import json

import numpy as np
import pandas as pd
import pytest
from pydantic import ValidationError

from ps_trainer.config.data import DataSettings
from ps_trainer.data.files import list_named
from ps_trainer.data.reader import Reader
from ps_trainer.data.rows import NO_VALUE, Rows
from ps_trainer.data.splits import cut

FRAME = pd.DataFrame(
    {
        "click": [1, 7, 0, 1, 0],  # the second row is bad
        "user": [5, 6, 7, 8, 9],
        "request": ["a", "a", None, "b", "a"],
        "country": [" Côte d'Ivoire ", "lost", "007", None, "007"],
        "position": [-3.0, 1.0, 2.5, None, 2.0],
    }
)


def settings(**more):
    keys = {"path": "%Y%m%d%H", "label": "click", "sparse": ["user"], "shuffle": False}
    return DataSettings(**keys | more).to_dataset()


def read(path, data):
    (split,) = cut(list_named(str(path), data), data)
    return Rows.concat([batch.rows for batch in Reader(data, batch_size=3).batches(split)])


@pytest.mark.parametrize("suffix", ["csv", "parquet", "jsonl"])
@pytest.mark.parametrize(
    "features",
    [
        {},
        {"sparse": [], "dense": ["position"]},
        {"sparse": ["country", {"name": "x", "cross": ["user", "request"]}]},
    ],
)
def test_values_are_the_same_in_every_format_and_leave_the_features_alone(tmp_path, suffix, features):
    path = tmp_path / f"rows.{suffix}"
    if suffix == "jsonl":
        path.write_text("".join(json.dumps(row.dropna().to_dict()) + "\n" for _, row in FRAME.iterrows()))
    else:
        getattr(FRAME, f"to_{suffix}")(path, index=False)
    rows = read(path, settings(group="request", slices=["country", "position"], **features))
    groups, slices, names = rows.breakdown
    assert groups[0] == groups[3] != groups[2] and groups[1] == NO_VALUE
    named = [[names[id_] for id_ in column] for column in slices.T.tolist()]
    code = "7" if "country" in features.get("sparse", ()) else "007"  # a feature reads it by value
    assert named == [["Côte d'Ivoire", code, "", code], ["-3", "2.5", "", "2"]]
    plain = read(path, settings(**features))
    for field in ("ids", "offsets", "dense", "labels"):
        np.testing.assert_array_equal(getattr(rows, field), getattr(plain, field))


def test_shuffled_rows_keep_the_names_of_more_values_than_get_a_slice(tmp_path):
    pd.DataFrame({"click": 0, "user": range(1000)}).to_csv(tmp_path / "rows.csv", index=False)
    _, slices, names = read(tmp_path / "rows.csv", settings(slices=["user"], shuffle=True)).breakdown
    assert {names[id_] for id_ in slices.ravel().tolist()} == set(map(str, range(1000)))


@pytest.mark.parametrize(
    ("kind", "cells", "expected"),
    [
        ("number", ["1.50", "-2.5e-1", "007", "0", "-3"], ["1.5", "-0.25", "7", "0", "-3"]),
        ("time", ["2024-01-31 10:00:00+01:00"], ["2024-01-31T09:00:00"]),
        ("boolean", ["True", "f"], ["1", "0"]),
    ],
)
def test_a_feature_with_a_type_has_slices_that_are_named_by_value(tmp_path, kind, cells, expected):
    pd.DataFrame({"click": 0, "user": cells}).to_csv(tmp_path / "rows.csv", index=False)
    data = settings(slices=["user"], sparse=[{"name": "user", "type": kind}])
    _, slices, names = read(tmp_path / "rows.csv", data).breakdown
    assert [names[id_] for id_ in slices.ravel().tolist()] == expected


def test_scoring_needs_neither_column():
    reader = Reader(settings(group="request", slices=["country"]), batch_size=1)
    assert reader.from_columns({"user": [5]}).ids.tolist() == [5]


def test_a_column_of_several_values_is_refused():
    with pytest.raises(ValidationError, match=r'data\.slices: "tags" holds several values'):
        settings(sparse=[{"name": "tags", "separator": "|"}], slices=["tags"])
