"""The same rows, as pandas, Polars, DuckDB and NumPy write them, are read alike or get a message."""

import random

import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from ps_trainer.config import load
from ps_trainer.data.requests import RequestReader
from ps_trainer.data.starter.text import starter_config
from tests.data.reading import as_lists, plain_id, read, settings

ROWS = 150
FEATURES = {
    "price": {},
    "member": {"type": "boolean"},
    "item": {"type": "number"},
    "device": {"type": "number"},
    "history": {"brackets": True},
    "tags": {"brackets": True},
}


def draw(seed):
    """Any feature may be missing, except that with an even seed the large ids of `device` never are."""
    draws = random.Random(seed)
    words = ["news", "New York", "it's", "a,b", 'say "hi"', "été"]
    devices = [draws.randrange(2**53, 2**63) for _ in range(9)]
    makers = {
        "price": lambda: round(draws.lognormvariate(0, 4), 6),
        "member": lambda: draws.random() < 0.5,
        "item": lambda: draws.choice([0, 7, 12345678, 10**15, 2**53 - 1]),
        "device": lambda: draws.choice(devices),
        "history": lambda: draws.choices([3, 41, 500, 2**40, *devices[:2]], k=draws.choice([0, 1, 3, 30])),
        "tags": lambda: draws.choices(words, k=draws.randrange(4)),
    }
    columns = {"y": [draws.randrange(2) for _ in range(ROWS)]}
    for name, make in makers.items():
        missing = 0.1 * (name != "device" or seed % 2)
        columns[name] = [None if draws.random() < missing else make() for _ in range(ROWS)]
    return columns


def expected(columns, name):
    """Each row's number or ids."""
    if name == "price":
        return [[float(np.float32(value or 0))] for value in columns[name]]
    cells = [
        value if isinstance(value, list) else [] if value is None else [value] for value in columns[name]
    ]
    return [[plain_id(item) if isinstance(item, str) else int(item) for item in cell] for cell in cells]


def copy_with_duckdb(options):
    def write(columns, path):
        with duckdb.connect() as database:
            database.register("rows", pa.table(columns))
            database.execute(f"COPY rows TO '{path}' ({options})")

    return write


def without_lists(columns):
    return {name: values for name, values in columns.items() if name not in ("history", "tags")}


def save_with_numpy(columns, path):
    flat = without_lists(columns)
    np.savetxt(path, np.array(list(flat.values()), float).T, delimiter=",", header=",".join(flat))


WRITERS = {
    "pandas.csv": lambda columns, path: pd.DataFrame(columns).to_csv(path, index=False),
    "pandas-nan.csv": lambda columns, path: pd.DataFrame(columns).to_csv(path, index=False, na_rep="NaN"),
    "pandas-arrays.csv": lambda columns, path: pa.table(columns).to_pandas().to_csv(path, index=False),
    "pandas.jsonl": lambda columns, path: pd.DataFrame(columns).to_json(path, orient="records", lines=True),
    "pandas.parquet": lambda columns, path: pd.DataFrame(columns).to_parquet(path),
    "polars.csv": lambda columns, path: pl.DataFrame(without_lists(columns)).write_csv(path),
    "polars.jsonl": lambda columns, path: pl.DataFrame(columns).write_ndjson(path),
    "polars.parquet": lambda columns, path: pl.DataFrame(columns).write_parquet(path),
    "duckdb.csv": copy_with_duckdb("FORMAT csv"),
    "duckdb.jsonl": copy_with_duckdb("FORMAT json"),
    "duckdb.parquet": copy_with_duckdb("FORMAT parquet"),
    "numpy.csv": save_with_numpy,
}


def loses_digits(writer, seed):
    """NumPy writes all numbers as floats, and pandas those of a column in which some are missing."""
    return writer.startswith("numpy") or (writer.startswith("pandas") and seed % 2 == 1)


def values_of(rows):
    return [row.dense or row.ids[0] for row in rows]


def only(name, feature, **keys):
    return settings(**{"dense" if name == "price" else "sparse": [feature]}, **keys)


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("writer", WRITERS)
def test_init_writes_a_config_that_reads_the_true_values_from_the_file_and_from_requests(
    tmp_path, writer, seed
):
    WRITERS[writer](columns := draw(seed), path := tmp_path / writer)
    (tmp_path / "job.yaml").write_text(text := starter_config(str(path)))
    data = load(tmp_path / "job.yaml").dataset.replace(shuffle=False)
    names = set(without_lists(FEATURES) if writer in ("polars.csv", "numpy.csv") else FEATURES)
    if loses_digits(writer, seed):
        names.remove("device")
        assert "Not used: device: its ids were saved as floats and have lost digits" in text
    assert {feature.name for feature in (*data.dense, *data.sparse)} == names

    rows = [row[1:] for row in read(path, data).rows]
    assert [dense for dense, _ in rows] == expected(columns, "price")
    for at, feature in enumerate(data.sparse):
        assert [ids[at] for _, ids in rows] == expected(columns, feature.name), feature.name
    requests = RequestReader(data)
    for request in columns, pa.table(columns), pd.DataFrame(columns):
        if not (isinstance(request, pd.DataFrame) and seed % 2 and "device" in names):
            assert [row[1:] for row in as_lists(requests.join([requests.read(request)]))] == rows


@pytest.mark.parametrize("seed", range(2, 4))
@pytest.mark.parametrize("writer", WRITERS)
def test_whatever_the_config_a_file_gives_the_true_values_or_a_message(tmp_path, caplog, writer, seed):
    columns, path = draw(seed) | {"number": list(range(ROWS))}, tmp_path / writer
    WRITERS[writer](columns, path)

    def check(name, feature):
        """Returns the bad rows. Sample weights hold the rows' numbers, which shows what rows were kept."""
        caplog.clear()
        result, true = read(path, only(name, feature, weight="number")), expected(columns, name)
        assert len(result.rows) + result.left_out["bad"] == ROWS
        if f'column "{name}" holds' not in caplog.text:
            assert values_of(result.rows) == [true[int(row)] for row in result.joined.weights], feature
        return result.bad

    for name in without_lists(FEATURES) if writer in ("polars.csv", "numpy.csv") else FEATURES:
        bad = check(name, {"name": name, **FEATURES[name]})
        assert not caplog.messages
        lost = 20 if name == "device" and loses_digits(writer, seed) else 0
        assert ["lost digits" in each.reason for each in bad] == [True] * lost
        check(name, name)
