"""By default, every stretch of a pass has the labels of the whole, however its files are sorted."""

import tempfile
import tracemalloc
from itertools import islice

import numpy as np
import pandas as pd
import pytest

from ps_trainer.config.data import DataSettings
from ps_trainer.data import shuffling
from ps_trainer.data.files import list_files
from ps_trainer.data.formats import lines
from ps_trainer.data.planning import training_splits
from ps_trainer.data.reader import Reader
from ps_trainer.errors import Failure
from tests.data.reading import as_lists, read, read_splits, write_numbered

ROWS = 40_000


def defaults(**keys):
    return DataSettings(**{"path": "unused", "label": "y", "sparse": "a"} | keys).to_dataset()


def write(path, labels, ids, **options):
    frame = pd.DataFrame({"y": labels, "a": ids})
    if path.suffix == ".parquet":
        frame.to_parquet(path, **options)
    else:
        frame.to_csv(path, index=False)


def read_pass(folder, data):
    splits = training_splits(list_files(str(folder), data), data, seed=1)
    return read_splits(Reader(data, batch_size=512), splits), splits


def assert_mixed(rows, rate):
    assert np.array_equal(np.sort(rows.ids), np.arange(ROWS))
    noise = np.sqrt(rate * (1 - rate) / (ROWS / 10))
    assert rows.labels.reshape(10, -1).mean(axis=1) == pytest.approx(rate, abs=4 * noise)


@pytest.fixture(params=["in memory", "through a file"])
def window(request, monkeypatch):
    if request.param == "through a file":
        monkeypatch.setattr(shuffling, "WINDOW_BYTES", 300_000)


@pytest.mark.parametrize("rate", [0.01, 0.5])
@pytest.mark.parametrize("first", [0, 1])
@pytest.mark.parametrize(
    ("name", "options"),
    [("a.csv", {}), ("a.csv.gz", {}), ("a.parquet", {}), ("a.parquet", {"row_group_size": 1000})],
)
def test_a_file_sorted_by_label_is_mixed(tmp_path, window, name, options, first, rate):
    labels = (np.arange(ROWS) < rate * ROWS).astype(int)
    write(tmp_path / name, labels if first else labels[::-1], np.arange(ROWS), **options)
    assert_mixed(read_pass(tmp_path, defaults(split_mb=0.05))[0].joined, rate)


@pytest.mark.parametrize("rate", [0.01, 0.3])
@pytest.mark.parametrize(("suffix", "files"), [("csv", 1), ("csv", 30), ("csv.gz", 4), ("parquet", 4)])
def test_classes_in_files_of_their_own_are_mixed(tmp_path, suffix, files, rate):
    positives, negatives = np.split(np.arange(ROWS), [int(rate * ROWS)])
    write(tmp_path / f"1-clicks.{suffix}", 1, positives)
    for number, ids in enumerate(np.array_split(negatives, files)):
        write(tmp_path / f"{number}.{suffix}", 0, ids)
    assert_mixed(read_pass(tmp_path, defaults())[0].joined, rate)


def test_a_large_sorted_file_still_has_several_splits_and_each_has_the_rare_class(tmp_path):
    write(tmp_path / "a.csv", (np.arange(ROWS) >= 0.99 * ROWS).astype(int), np.arange(ROWS))
    data = defaults(split_mb=0.004)
    splits = training_splits(list_files(str(tmp_path), data), data, seed=1)
    rates = [read_splits(Reader(data, batch_size=512), [split]).joined.labels.mean() for split in splits]
    assert len(rates) > 1 and rates == pytest.approx([0.01] * len(rates), abs=0.002)


def test_sorted_numbers_are_mixed(tmp_path):
    write(tmp_path / "a.csv", np.arange(ROWS) / ROWS, np.arange(ROWS))
    rows = read_pass(tmp_path, defaults(label={"name": "y", "loss": "squared"}, split_mb=0.1))[0].joined
    assert rows.labels.reshape(10, -1).mean(axis=1) == pytest.approx(0.5, abs=0.03)


@pytest.mark.parametrize("rates", [(0.01, 0.01), (0.1, 0.3)])
def test_files_that_are_alike_or_drift_keep_their_plain_splits(tmp_path, rates):
    labels = np.random.default_rng(0).random(ROWS) < np.linspace(*rates, ROWS)
    for number, ids in enumerate(np.split(np.arange(ROWS), 4)):
        write(tmp_path / f"{number}.csv.gz", labels[ids].astype(int), ids)
    assert [len(split.parts) for split in read_pass(tmp_path, defaults())[1]] == [1] * 4


def test_planning_a_pass_repeats_no_warning_of_the_workers(tmp_path, caplog):
    for name in "a.csv", "b.csv":
        write(tmp_path / name, [0, 1], ["True", "False"])
    data = defaults().replace(ids_by_value=False)  # the rule of older outputs, which warns of such cells
    splits = training_splits(list_files(str(tmp_path), data), data, seed=1)
    assert not caplog.records
    read_splits(Reader(data, batch_size=9), splits)
    assert len(caplog.records) == 1


def test_the_order_follows_the_seed_and_the_rows_and_not_the_format(tmp_path, monkeypatch):
    monkeypatch.setattr(shuffling, "WINDOW_BYTES", 30_000)
    path, data = write_numbered(tmp_path / "part", 5000), defaults(keep="a", slices="a")
    rows = read(path, data, seed=1).joined
    ids = rows.ids.tolist()
    assert ids != list(range(5000)) == sorted(ids)
    assert np.array_equal(rows.labels[:, 0], rows.ids % 5 == 0)
    assert rows.keep["a"].to_pylist() == [*map(str, ids)] and rows.breakdown.slices[:, 0].tolist() == ids
    monkeypatch.setattr(lines, "BLOCK_BYTES", 3000)
    pd.read_csv(path).to_parquet(tmp_path / "table", row_group_size=700)
    for again in path, tmp_path / "table":
        assert read(again, data, seed=1).joined.ids.tolist() == ids
    assert read(path, data, seed=2).joined.ids.tolist() != ids
    assert read(path, data, training=False).joined.ids.tolist() == list(range(5000))


def test_more_windows_than_slices_lose_no_row_and_cut_no_group(tmp_path, monkeypatch):
    monkeypatch.setattr(shuffling, "WINDOW_BYTES", 3000)
    monkeypatch.setattr(shuffling, "_SLICES", 4)
    (tmp_path / "part").write_text("y,a,g\n" + "".join(f"1,{row},{row // 5}\n" for row in range(1000)))
    ids = read(tmp_path, defaults(group="g"), 32, keeps_groups=True).joined.ids.astype(int)
    assert ids.tolist() != list(range(1000)) == sorted(ids)
    assert (ids.reshape(-1, 5) - ids[::5, None] == np.arange(5)).all()


def test_a_split_in_a_temporary_file_resumes_at_any_batch(tmp_path, monkeypatch):
    monkeypatch.setattr(shuffling, "WINDOW_BYTES", 30_000)
    data = defaults()
    (split,) = training_splits(list_files(str(write_numbered(tmp_path / "part", 3000)), data), data, seed=1)
    reader = Reader(data, batch_size=100)
    whole = [as_lists(batch.rows) for batch in reader.batches(split)]
    for position in 7, 8, 25, 3:
        batches = islice(reader.batches(split, position, rewind=3), 2)
        assert [as_lists(batch.rows) for batch in batches] == whole[position:][:2]


def test_memory_does_not_grow_with_the_split(tmp_path, monkeypatch):
    monkeypatch.setattr(shuffling, "WINDOW_BYTES", 1 << 20)
    monkeypatch.setattr(lines, "BLOCK_BYTES", 64 << 10)
    reader, peaks = Reader(data := defaults(), batch_size=512), []
    for rows in 80_000, 80_000, 400_000:
        (tmp_path / "part").write_text("y,a\n" + "1,1234567\n" * rows)
        (split,) = training_splits(list_files(str(tmp_path), data), data, seed=1)
        tracemalloc.start()
        assert sum(len(batch.rows) for batch in reader.batches(split)) == rows
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < 1.3 * peaks[1]


def test_a_temporary_folder_that_cannot_be_written_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr(shuffling, "WINDOW_BYTES", 1000)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "absent"))
    with pytest.raises(Failure, match=r"cannot keep a large split in .*absent.*Set TMPDIR"):
        read(write_numbered(tmp_path / "part", 500), defaults())


def test_a_bad_row_of_a_mixed_split_counts_once_and_names_its_file(tmp_path):
    write(tmp_path / "first.csv", 0, np.arange(500))
    (tmp_path / "second").write_text("y,a\n1,1\n7,2\n")
    result, (_,) = read_pass(tmp_path, defaults())
    assert (len(result.rows), result.left_out) == (501, {"bad": 1})
    assert [(bad.path, bad.line) for bad in result.bad] == [(str(tmp_path / "second"), 3)]
