"""Shuffling, sampling and the cap."""

import tracemalloc
from itertools import product

import numpy as np
import pandas as pd
import pytest

from ps_trainer.data import batching
from ps_trainer.data.files import list_files
from ps_trainer.data.formats import lines
from ps_trainer.data.reader import SAMPLES_PER_SPLIT, Reader
from ps_trainer.data.splits import cut
from tests.data.reading import read, read_splits, read_text, settings, write_numbered


def test_shuffling_is_seeded_and_loses_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(batching, "SHUFFLE_BYTES", 30_000)
    path, data = write_numbered(tmp_path / "part", 5000), settings(sparse="a", keep="a", shuffle=True)
    rows = read(path, data, seed=1).joined
    ids = rows.ids.tolist()
    assert ids != list(range(5000)) == sorted(ids)
    assert np.array_equal(rows.labels[:, 0], rows.ids % 5 == 0) and rows.keep["a"].to_pylist() == [
        *map(str, ids)
    ]
    monkeypatch.setattr(lines, "BLOCK_BYTES", 3000)
    assert read(path, data, seed=1).joined.ids.tolist() == ids != read(path, data, seed=2).joined.ids.tolist()
    assert read(path, data, training=False).joined.ids.tolist() == list(range(5000))


def write_by_label(folder, suffixes, parts):
    """A quarter of the rows are positive, and stand in files of their own. Each row's id is its number."""
    for label, ids in (1, range(10_000)), (0, range(10_000, 40_000)):
        for part, own in enumerate(np.array_split(ids, parts)):
            frame = pd.DataFrame({"y": label, "a": own})
            path = folder / f"{label}-{part:03}.{suffixes[label]}"
            if path.suffix == ".parquet":
                frame.to_parquet(path, row_group_size=500)
            else:
                frame.to_csv(path, index=False)


@pytest.mark.parametrize(
    ("suffixes", "parts"),
    [("csv csv", 1), ("csv csv", 50), ("csv.gz csv.gz", 4), ("csv csv.gz", 1), ("parquet csv", 1)],
)
def test_shuffling_spreads_each_file_over_the_pass(tmp_path, monkeypatch, suffixes, parts):
    write_by_label(tmp_path, suffixes.split(), parts)
    for split_mb, window in product([8, 0.05], [batching.SHUFFLE_BYTES, 100_000]):
        monkeypatch.setattr(batching, "SHUFFLE_BYTES", window)
        data = settings(sparse="a", shuffle=True, split_mb=split_mb)
        splits = cut(list_files(str(tmp_path), data), data, seed=1)
        assert max(len(split.parts) for split in splits) <= 32
        rows = read_splits(Reader(data, batch_size=512), splits).joined
        assert np.array_equal(np.sort(rows.ids), np.arange(40_000))
        assert rows.labels.reshape(10, -1).mean(axis=1) == pytest.approx(0.25, abs=0.1), (split_mb, window)


def test_mixed_splits_follow_the_seed_and_keep_their_size(tmp_path):
    data = settings(sparse="a", shuffle=True, split_mb=0.002)
    files = list_files(str(write_numbered(tmp_path / "part", 3000)), data)
    assert cut(files, data, seed=1) == cut(files, data, seed=1) != cut(files, data, seed=2)
    assert [split.size for split in cut(files, data, seed=1)] == pytest.approx(
        [split.size for split in cut(files, data)], abs=20
    )


@pytest.mark.parametrize("window", [batching.SHUFFLE_BYTES, 1000])
def test_a_bad_row_of_a_mixed_split_counts_once_and_names_its_file(tmp_path, monkeypatch, window):
    monkeypatch.setattr(batching, "SHUFFLE_BYTES", window)
    write_numbered(tmp_path / "first", 500)
    (tmp_path / "second").write_text("y,a\n1,1\n7,2\n")
    data = settings(sparse="a", shuffle=True)
    result = read_splits(Reader(data, batch_size=512), cut(list_files(str(tmp_path), data), data, seed=1))
    assert (len(result.rows), result.left_out) == (501, {"bad": 1})
    assert [(bad.path, bad.line) for bad in result.bad] == [(str(tmp_path / "second"), 3)]


def test_kept_negatives_stand_for_those_left_out(tmp_path):
    path, data = write_numbered(tmp_path / "part", 20_000), settings(sparse="a", negative_rate=0.25)
    result = read(path, data)
    rows, positive = result.joined, result.joined.labels[:, 0] == 1
    assert positive.sum() == 4000 and len(rows) + result.left_out["sampled"] == 20_000
    assert np.array_equal(rows.weights, np.where(positive, 1, 4))
    assert rows.weights.sum() == pytest.approx(20_000, rel=0.03)
    assert len(read(path, data, training=False).joined) == 20_000


@pytest.mark.parametrize("cap", [1, 3, 10, 1000])
def test_the_cap_is_shared_out_and_the_rest_is_counted(tmp_path, cap):
    for number in range(4):
        write_numbered(tmp_path / f"part-{number}", 100 * (number + 1))
    data = settings(sparse="a")
    splits = cut(list_files(str(tmp_path), data), data, max_batches=cap)
    result = read_splits(Reader(data, batch_size=10), splits)
    assert sum(split.max_batches for split in splits) == cap
    assert len(result.rows) == min(10 * cap, 1000) == 1000 - result.left_out["capped"]


def test_all_bad_rows_are_counted_and_a_few_are_shown(tmp_path):
    result = read_text(tmp_path, "y,a\n" + "2,1\n" * 9000, sparse="a")
    assert result.left_out == {"bad": 9000} and len(result.bad) == SAMPLES_PER_SPLIT
    assert [len(batch) for batch in result.batches] == [0]


def test_memory_does_not_grow_with_the_file(tmp_path, monkeypatch):
    monkeypatch.setattr(lines, "BLOCK_BYTES", 64 << 10)
    data, peaks = settings(sparse="a"), []
    reader = Reader(data, batch_size=512)
    for rows in 50_000, 50_000, 500_000:
        (tmp_path / "part").write_text("y,a\n" + "1,1234567\n" * rows)
        (split,) = cut(list_files(str(tmp_path), data), data)
        tracemalloc.start()
        assert sum(len(batch.rows) for batch in reader.batches(split)) == rows
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < 1.1 * peaks[1]
