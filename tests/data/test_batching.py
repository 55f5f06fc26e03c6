"""Listing, cutting, shuffling, sampling and the cap."""

import tracemalloc

import fsspec
import numpy as np
import pytest
from fsspec.implementations.memory import MemoryFileSystem

from ps_trainer import storage
from ps_trainer.data import batching
from ps_trainer.data.files import list_files
from ps_trainer.data.formats import lines
from ps_trainer.data.reader import SAMPLES_PER_SPLIT, Reader
from ps_trainer.data.splits import cut
from ps_trainer.errors import UserError
from tests.data.reading import read, read_splits, read_text, settings


def write(path, count, first=0):
    """Each row's id is its number, and one in five is positive."""
    path.parent.mkdir(exist_ok=True)
    path.write_text("y,a\n" + "".join(f"{int(row % 5 == 0)},{row}\n" for row in range(first, first + count)))
    return path


def test_only_data_files_are_listed_in_order(tmp_path):
    others = [
        "_SUCCESS",
        "READY",
        ".part.crc",
        "b.tmp",
        "b.csv~",
        "~$b.csv",
        "c._COPYING_",
        "_temporary/part",
    ]
    for name in "b.csv", "a[1].csv", "sub/part", *others:
        write(tmp_path / name, 1)
    (tmp_path / "empty").touch()
    data = settings(sparse="a", ready_marker="READY")
    files = list_files(str(tmp_path), data)
    assert [file.path for file in files] == [
        f"{tmp_path}/{n}" for n in ("a[1].csv", "b.csv", "empty", "sub/part")
    ]
    assert len(cut(files, data)) == 3
    for absent in str(tmp_path / "absent"), "memory://absent/folder":
        with pytest.raises(FileNotFoundError):
            list_files(absent, data)


def test_a_file_that_changed_or_went_after_the_listing_fails(tmp_path):
    data = settings(sparse="a")
    splits = cut(list_files(str(write(tmp_path / "part", 9)), data), data)
    write(tmp_path / "part", 5)
    with pytest.raises(UserError, match="part: has changed since it was listed"):
        read_splits(Reader(data, batch_size=4), splits)
    (tmp_path / "part").unlink()
    with pytest.raises(UserError, match="part: cannot be read"):
        read_splits(Reader(data, batch_size=4), splits)


def test_a_remote_read_that_fails_in_passing_is_made_again(tmp_path, monkeypatch):
    url = f"memory://{tmp_path.name}/part"
    fsspec.filesystem("memory").pipe(url, write(tmp_path / "part", 50).read_bytes())
    failures, cat_file = [ConnectionResetError()] * 2, MemoryFileSystem.cat_file

    def flaky(*arguments, **options):
        if failures:
            raise failures.pop()
        return cat_file(*arguments, **options)

    monkeypatch.setattr(MemoryFileSystem, "cat_file", flaky)
    monkeypatch.setattr(storage, "RETRY_DELAYS", (0, 0))
    assert len(read(url, settings(sparse="a")).rows) == 50 and not failures
    failures += [ConnectionResetError()] * 3
    with pytest.raises(UserError, match="part: cannot be read"):
        read(url, settings(sparse="a"))


def test_files_of_an_object_store_are_listed_cut_and_read(tmp_path, s3):
    system, path = storage.open_url(s3.url, s3.options)
    content = write(tmp_path / "part", 3000).read_bytes()
    system.pipe({f"{path}/00/part": content, f"{path}/00/_SUCCESS": b"", f"{path}/001/part": content})
    data = settings(sparse="a", storage_options=s3.options, split_mb=0.005)
    assert [file.path for file in list_files(f"{s3.url}/00/part", data)] == [f"{s3.url}/00/part"]
    assert read(f"{s3.url}/00", data).joined.ids.tolist() == list(range(3000))


def test_shuffling_is_seeded_and_loses_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(batching, "SHUFFLE_BYTES", 30_000)
    path, data = write(tmp_path / "part", 5000), settings(sparse="a", keep="a", shuffle=True)
    rows = read(path, data, seed=1).joined
    ids = rows.ids.tolist()
    assert ids != list(range(5000)) == sorted(ids)
    assert np.array_equal(rows.labels[:, 0], rows.ids % 5 == 0) and rows.keep["a"].to_pylist() == [
        *map(str, ids)
    ]
    monkeypatch.setattr(lines, "BLOCK_BYTES", 3000)
    assert read(path, data, seed=1).joined.ids.tolist() == ids != read(path, data, seed=2).joined.ids.tolist()
    assert read(path, data, training=False).joined.ids.tolist() == list(range(5000))


def test_splits_are_shuffled_by_the_seed(tmp_path):
    data = settings(sparse="a", shuffle=True, split_mb=0.001)
    files = list_files(str(write(tmp_path / "part", 3000)), data)
    assert cut(files, data, seed=1) == cut(files, data, seed=1) != cut(files, data, seed=2)
    assert sorted(cut(files, data, seed=1)) == cut(files, settings(sparse="a", split_mb=0.001))


def test_kept_negatives_stand_for_those_left_out(tmp_path):
    path, data = write(tmp_path / "part", 20_000), settings(sparse="a", negative_rate=0.25)
    result = read(path, data)
    rows, positive = result.joined, result.joined.labels[:, 0] == 1
    assert positive.sum() == 4000 and len(rows) + result.left_out["sampled"] == 20_000
    assert np.array_equal(rows.weights, np.where(positive, 1, 4))
    assert rows.weights.sum() == pytest.approx(20_000, rel=0.03)
    assert len(read(path, data, training=False).joined) == 20_000


@pytest.mark.parametrize("cap", [1, 3, 10, 1000])
def test_the_cap_is_shared_out_and_the_rest_is_counted(tmp_path, cap):
    for number in range(4):
        write(tmp_path / f"part-{number}", 100 * (number + 1))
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
