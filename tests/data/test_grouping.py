"""The adjacent rows of a group stay in one batch, however the splits are cut and the rows shuffled."""

from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from ps_trainer.data import grouping
from ps_trainer.data.files import list_named
from ps_trainer.data.reader import Reader
from ps_trainer.data.splits import cut
from tests.data.reading import read_splits, settings


def write(path, sizes, first_row=0):
    """A group's name comes again later, which makes another run. Every 97th row is bad."""
    runs = np.repeat(np.arange(len(sizes)), sizes)
    rows = first_row + np.arange(len(runs))
    columns = {"y": np.where(rows % 97 == 50, 7, rows % 2), "row": rows, "run": first_row + runs}
    columns["request"] = (first_row + runs) % 5 + first_row
    if path.suffix == ".parquet":
        pq.write_table(pa.table(columns), path, row_group_size=37)
    else:
        lines = [columns, *zip(*columns.values(), strict=True)]
        path.write_text("".join(",".join(map(str, line)) + "\n" for line in lines))
    return rows


def read(folder, batch_size=32, **keys):
    data = settings(dense=["row", "run"], group="request", **keys)
    splits = cut(list_named(str(folder), data), data, seed=0)
    return read_splits(Reader(data, batch_size=batch_size, keeps_groups=True), splits), splits


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize(("suffix", "split_mb"), [("csv", 0.0003), ("csv", 0.003), ("parquet", 0.002)])
def test_every_row_is_read_once_and_no_run_is_cut(tmp_path, monkeypatch, suffix, split_mb, shuffle):
    monkeypatch.setattr(grouping, "_FIRST_LOOK_BYTES", 16)
    random, written = np.random.default_rng(0), []
    for number in range(2):
        sizes = random.choice([1, 2, 9, 20, 70], 30)
        written += write(tmp_path / f"{number}.{suffix}", sizes, 10_000 * number).tolist()
    result, splits = read(tmp_path, split_mb=split_mb, shuffle=shuffle, max_bad_rows=1)
    assert sum(len(split.parts) for split in splits) > 4
    good = [row for row in written if row % 97 != 50]
    rows = result.joined.dense[:, 0].tolist()
    assert sorted(rows) == good
    assert (rows == good) != shuffle
    assert result.left_out["bad"] == len(written) - len(good)
    runs = [set(batch.dense[:, 1].tolist()) for batch in result.batches]
    assert set(Counter(run for each in runs for run in each).values()) == {1}
    assert np.count_nonzero(np.diff(result.joined.dense[:, 1])) == 59
    assert all(len(batch) <= 32 or len(batch.run_starts()) == 1 for batch in result.batches)


def test_a_run_beyond_the_limit_is_cut(tmp_path):
    write(tmp_path / "0.csv", [3, 10_000, 3])
    result, _ = read(tmp_path, max_bad_rows=1)
    assert [len(batch) for batch in result.batches] == [3, 4096, 4096, 1705, 3]


def test_rows_in_no_group_fill_their_batches(tmp_path):
    (tmp_path / "0.csv").write_text("y,row,run,request\n" + "1,1,1,\n" * 70)
    assert [len(batch) for batch in read(tmp_path)[0].batches] == [32, 32, 6]
