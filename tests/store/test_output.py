"""Files in an output: all or nothing, retried, and with no secret in any message."""

import errno
import subprocess
import sys
import traceback
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from fsspec.implementations.memory import MemoryFileSystem

from ps_trainer.errors import Failure, UserError
from ps_trainer.storage import redact
from ps_trainer.store.donefile import Donefile
from ps_trainer.store.output import Output
from ps_trainer.store.verify import verify
from tests.store.commits import Writer

# Fills a small disk at each step of a commit in turn, by leaving one more page free each time.
FILLING_THE_DISK = """
import os, sys
from pathlib import Path
from ps_trainer.errors import Failure
from ps_trainer.store.donefile import Donefile
from ps_trainer.store.output import Output
from ps_trainer.store.verify import verify
from tests.store.commits import Writer

output, ballast = Output(sys.argv[1] + "/out"), Path(sys.argv[1], "ballast")
for pages in range(7):
    with Writer(output) as writer:
        writer.append(day="20240101", reason=None)
        last = writer.commit(pages + 1)
        writer.remove_unretained()
        disk = os.statvfs(output.url)
        ballast.write_bytes(bytes((disk.f_bavail - pages) * disk.f_bsize))
        try:
            last = writer.commit(pages + 1, size=600)
            last = writer.append(reason="long " * 1000)
        except Failure as error:
            print(error)
        assert Donefile(output).last == last and not verify(output).damage
        ballast.unlink()
"""


def failing(monkeypatch, method, error, times, *, after_success=False):
    """Makes the in-memory store fail so often. Returns the list of the calls that it gets."""
    original, calls = getattr(MemoryFileSystem, method), []

    def call(*arguments, **options):
        calls.append(arguments[1])
        if len(calls) > times:
            return original(*arguments, **options)
        if after_success:
            original(*arguments, **options)
        raise error

    monkeypatch.setattr(MemoryFileSystem, method, call)
    return calls


def test_files_are_written_listed_and_removed(either):
    assert (either.list("a"), either.exists("a/b")) == ([], False)
    for name in ("a/c/d", "a/b", "ab"):
        either.write(name, name.encode())
    assert (either.list("a"), either.read("a/b"), either.exists("a/c")) == (["b", "c"], b"a/b", True)
    for _ in range(2):
        either.remove("a")
    assert either.list() == ["ab"]
    with pytest.raises(FileNotFoundError):
        either.read("a/b")


def test_a_streamed_file_appears_only_when_it_is_whole(either):
    with pytest.raises(ZeroDivisionError), either.open_write("p/a") as file:
        file.write(b"half")
        raise ZeroDivisionError
    assert either.list("p") == []
    with either.open_write("p/a") as file:
        pq.write_table(pa.table({"score": [0.5]}), file)
        file.close()
        assert not either.exists("p/a")
    assert either.list("p") == ["a"]
    assert pq.read_table(pa.BufferReader(either.read("p/a"))).to_pydict() == {"score": [0.5]}


def test_creating_never_overwrites(either):
    either.create("a", b"first")
    with pytest.raises(FileExistsError):
        either.create("a", b"second")
    assert either.read("a") == b"first"


def test_a_file_url_is_local(tmp_path):
    output = Output(f"file://{tmp_path}/out")
    assert (output.is_local, output.url) == (True, f"{tmp_path}/out")


def test_a_store_with_real_folders_holds_a_job(tmp_path):
    output = Output("dir://out", {"path": str(tmp_path), "target_protocol": "file"})
    with Writer(output) as writer:
        for number in (1, 2):
            writer.commit(number)
            writer.remove_unretained(checkpoints=1)
    assert (output.is_local, verify(output).damage) == (False, [])
    assert [path.name[:13] for path in (tmp_path / "out/checkpoints").iterdir()] == ["20240101-0002"]


def test_a_file_as_output_and_an_unknown_protocol_are_the_users_mistakes(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(UserError, match="must be a folder"):
        Donefile(Output(tmp_path / "file"))
    with pytest.raises(UserError, match="cannot open s4://bucket"):
        Output("s4://me:hunter2@bucket")


def test_a_passing_error_is_retried_and_a_lasting_one_is_not(remote, monkeypatch, quick_retries):
    calls = failing(monkeypatch, "pipe_file", ConnectionResetError(), times=3)
    remote.write("a", b"data")
    assert (len(calls), remote.read("a")) == (4, b"data")
    calls = failing(monkeypatch, "cat_file", PermissionError("Access Denied"), times=9)
    with pytest.raises(UserError, match=r"Access Denied.*storage_options"):
        remote.read("a")
    assert len(calls) == 1


def test_an_outage_is_not_taken_for_an_empty_output(remote, monkeypatch, quick_retries):
    for method in ("cat_file", "info", "ls"):
        failing(monkeypatch, method, TimeoutError("no answer"), times=99)
    for action in (lambda: Donefile(remote), lambda: remote.exists("a"), remote.list):
        with pytest.raises(Failure, match="no answer"):
            action()


@pytest.mark.parametrize(
    ("error", "after_success"),
    [(TimeoutError(), True), (FileExistsError(), True), (OSError(errno.EBUSY, "conflict"), False)],
    ids=["reply lost", "resent by the client", "409"],
)
def test_a_conditional_write_that_fails_once_commits_once(
    remote, monkeypatch, quick_retries, error, after_success
):
    with Writer(remote) as writer:
        calls = failing(monkeypatch, "pipe_file", error, times=1, after_success=after_success)
        record = writer.append(day="20240101")
    assert calls[0].endswith("records/0000000001.txt")
    assert list(Donefile(remote).newest_first()) == [record]


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("s3://KEY:se/cr+et@bucket/out", "s3://bucket/out"),
        ("simplecache::ftp://me:p@ss@host:21/a@b", "simplecache::ftp://host:21/a@b"),
        ("GET 'https://token@host/a?sig=abc&x=1' failed", "GET 'https://host/a' failed"),
        ("abfs://container@account/out", "abfs://container@account/out"),
        ("hdfs://host:9000/a@b", "hdfs://host:9000/a@b"),
        ("runs/what?a=1", "runs/what?a=1"),
    ],
)
def test_logins_and_queries_are_redacted(text, shown):
    assert redact(text) == shown


def test_secrets_reach_no_file_log_or_traceback(monkeypatch, caplog, quick_retries):
    password, token = "hunter2", "t0ps3cret"
    output = Output(f"memory://me:{password}@host/out", {"client_kwargs": {"token": token}})
    with Writer(output) as writer:
        writer.commit(1)
    shown = output.read("donefile.txt").decode()
    with pytest.raises(FileNotFoundError) as missing:
        output.read("absent")
    failing(monkeypatch, "cat_file", OSError(f"bad login {password} with {token}"), times=99)
    with pytest.raises(Failure, match=r"bad login \*\*\* with \*\*\*") as refused:
        output.read("donefile.txt")
    shown += caplog.text + "".join(traceback.format_exception(missing.value))
    shown += "".join(traceback.format_exception(refused.value))
    assert "trying again" in shown
    assert password not in shown and token not in shown


def test_a_disk_that_fills_at_any_step_leaves_the_last_commit_whole(tmp_path):
    mounted = ["unshare", "-rm", "sh", "-c", 'mount -t tmpfs -o size=512k none "$0" && exec "$@"', tmp_path]
    if subprocess.run([*mounted, "true"], capture_output=True).returncode:
        pytest.skip("this user may not mount a tmpfs in a namespace of their own")
    run = subprocess.run(
        [*mounted, sys.executable, "-c", FILLING_THE_DISK, tmp_path],
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
    )
    assert run.returncode == 0, run.stderr
    for name in ("dense.safetensors", "manifest.json", "donefile.txt"):
        assert f"{name}: No space left on device. The last commit is whole" in run.stdout
