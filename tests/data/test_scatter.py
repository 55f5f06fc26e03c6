"""A ranking loss gets whole groups wherever their rows lie, or the pass fails."""

from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from ps_trainer.data import grouping, scatter
from ps_trainer.data.files import list_named
from ps_trainer.data.reader import Reader
from ps_trainer.data.splits import cut
from ps_trainer.errors import UserError
from tests.data.reading import read_splits, settings

ROWS = np.arange(1200)
LAYOUTS = {
    "everywhere": ROWS % 150,
    "within each file": ROWS // 400 * 50 + ROWS % 50,
    "sorted in each file": ROWS % 400 // 4,
    "interleaved": ROWS // 16 * 2 + ROWS % 2,
}


def write(folder, groups, suffix="csv"):
    """Three files, in which every 97th row is bad, and every 50th is in no group."""
    requests = ["" if row % 50 == 49 else f"r{group}" for row, group in enumerate(groups)]
    table = pa.table({"y": np.where(ROWS % 97 == 50, 7, ROWS % 2), "row": ROWS, "request": requests})
    for number in range(3):
        part, path = table.slice(400 * number, 400), folder / f"{number}.{suffix}"
        if suffix == "parquet":
            pq.write_table(part, path, row_group_size=37)
        else:
            lines = [part.column_names, *(row.values() for row in part.to_pylist())]
            path.write_text("".join(",".join(map(str, line)) + "\n" for line in lines))


def plan(folder, **keys):
    data = settings(dense=["row"], group="request", max_bad_rows=1, **keys)
    files = list_named(str(folder), data)
    return data, scatter.with_whole_groups(cut(files, data, seed=0), files, data)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    ("suffix", "split_mb", "lot_bytes"),
    [("csv", 8, 1 << 20), ("csv", 0.001, 2000), ("parquet", 0.001, 1 << 20)],
)
def test_each_group_is_in_one_batch_and_each_row_is_read_once(
    tmp_path, monkeypatch, layout, suffix, split_mb, lot_bytes
):
    monkeypatch.setattr(grouping, "LOT_BYTES", lot_bytes // 2)
    monkeypatch.setattr(scatter, "_MOST_RUNS", 200)
    write(tmp_path, LAYOUTS[layout], suffix)
    data, splits = plan(tmp_path, split_mb=split_mb, shuffle=True)
    first, again = (read_splits(Reader(data, batch_size=32, keeps_groups=True), splits) for _ in range(2))
    batches = [batch.dense[:, 0].astype(int) for batch in first.batches]
    assert sorted(np.concatenate(batches)) == [row for row in ROWS if row % 97 != 50]
    assert first.left_out["bad"] == 12
    assert [each.tolist() for each in batches] == [batch.dense[:, 0].tolist() for batch in again.batches]
    groups = Counter(group for rows in batches for group in {*LAYOUTS[layout][rows[rows % 50 != 49]]})
    assert set(groups.values()) == {1}


def test_adjacent_groups_are_not_gathered_however_many_there_are(tmp_path, monkeypatch):
    monkeypatch.setattr(grouping, "LOT_BYTES", 1)
    write(tmp_path, ROWS // 10)
    assert not any(split.lot for split in plan(tmp_path)[1])


def test_groups_that_are_too_many_to_gather_fail_the_pass(tmp_path, monkeypatch):
    monkeypatch.setattr(grouping, "LOT_BYTES", 100)
    write(tmp_path, LAYOUTS["everywhere"])
    with pytest.raises(UserError, match=r'0.csv and 2 more files.* scattered.* Sort the rows by "request"'):
        plan(tmp_path)
