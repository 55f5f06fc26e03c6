"""Sampling and the cap."""

import tracemalloc

import numpy as np
import pytest

from ps_trainer.data.batching import SAMPLES_PER_SPLIT
from ps_trainer.data.files import list_files
from ps_trainer.data.formats import lines
from ps_trainer.data.reader import Reader
from ps_trainer.data.splits import cut
from tests.data.reading import read, read_splits, read_text, settings, write_numbered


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
