"""Listing and opening files, and telling an outage from a wrong file."""

import errno

import fsspec
import pytest
from fsspec.implementations.memory import MemoryFileSystem

from ps_trainer import outages
from ps_trainer.data.files import list_files
from ps_trainer.data.reader import Reader
from ps_trainer.data.splits import cut
from ps_trainer.errors import OutageError, UserError
from tests.data.reading import WRITERS, read, read_splits, rows_for, settings, settings_for, write_numbered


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
        write_numbered(tmp_path / name, 1)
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
    splits = cut(list_files(str(write_numbered(tmp_path / "part", 9)), data), data)
    write_numbered(tmp_path / "part", 5)
    with pytest.raises(UserError, match="part: has changed since it was listed"):
        read_splits(Reader(data, batch_size=4), splits)
    (tmp_path / "part").unlink()
    with pytest.raises(UserError, match="part: cannot be read"):
        read_splits(Reader(data, batch_size=4), splits)


def test_a_remote_read_that_fails_in_passing_is_made_again(tmp_path, monkeypatch):
    url = f"memory://{tmp_path.name}/part"
    fsspec.filesystem("memory").pipe(url, write_numbered(tmp_path / "part", 50).read_bytes())
    failures, cat_file = [ConnectionResetError()] * 2, MemoryFileSystem.cat_file

    def flaky(*arguments, **options):
        if failures:
            raise failures.pop()
        return cat_file(*arguments, **options)

    monkeypatch.setattr(MemoryFileSystem, "cat_file", flaky)
    monkeypatch.setattr(outages, "RETRY_DELAYS", (0, 0))
    assert len(read(url, settings(sparse="a")).rows) == 50 and not failures
    failures += [ConnectionResetError()] * 3
    with pytest.raises(OutageError, match="part: cannot be read"):
        read(url, settings(sparse="a"))


@pytest.mark.parametrize(("code", "expected"), [(errno.EIO, OutageError), (errno.EACCES, UserError)])
@pytest.mark.parametrize(
    ("is_remote", "failing"),
    [
        (True, "fsspec.url_to_fs"),
        (True, "fsspec.implementations.memory.MemoryFileSystem.ls"),
        (True, "fsspec.implementations.memory.MemoryFileSystem.cat_file"),
        (False, "os.listdir"),
        (False, "os.fstat"),
    ],
)
def test_only_a_failure_that_may_pass_is_an_outage(tmp_path, monkeypatch, is_remote, failing, code, expected):
    def fail(*arguments, **options):
        raise OSError(code, "the store failed")

    url = f"memory://{tmp_path.name}"
    fsspec.filesystem("memory").pipe(f"{url}/part", write_numbered(tmp_path / "part", 5).read_bytes())
    with monkeypatch.context() as patch, pytest.raises(expected, match="the store failed"):
        patch.setattr(outages, "RETRY_DELAYS", ())
        patch.setattr(failing, fail)
        read(url if is_remote else tmp_path, settings(sparse="a"))


def test_an_outage_inside_pyarrow_is_not_taken_for_damage(tmp_path, monkeypatch):
    url, cat_file = f"memory://{tmp_path.name}/part", MemoryFileSystem.cat_file
    fsspec.filesystem("memory").pipe(url, WRITERS["parquet"](rows_for("parquet", 1, 5000)))

    def only_the_head(system, path, start, end):
        if start:
            raise ConnectionResetError
        return cat_file(system, path, start, end)

    monkeypatch.setattr("ps_trainer.data.sources.opening._REMOTE_READ_BYTES", 1024)
    monkeypatch.setattr(MemoryFileSystem, "cat_file", only_the_head)
    monkeypatch.setattr(outages, "RETRY_DELAYS", ())
    with pytest.raises(OutageError, match="part: cannot be read"):
        read(url, settings_for("parquet"))
