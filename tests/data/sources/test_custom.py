"""A user's own reader, and a command that files are piped through."""

import sys

import fsspec
import pytest

from ps_trainer.config import load
from ps_trainer.data.files import list_files
from ps_trainer.data.reader import Reader
from ps_trainer.data.splits import cut
from ps_trainer.errors import UserError
from tests.data.reading import Row, read, read_text, settings

READER = """
import pyarrow as pa

def batches(path):
    for line in open(path):
        label, user = line.split("/")
        yield pa.record_batch({"y": [int(label)], "a": [int(user)]})

def table(path):
    return {"y": [1], "a": [len(open(path).read())]}
"""


@pytest.fixture
def reader(tmp_path):
    (tmp_path / "server.py").write_text(READER)
    return str(tmp_path / "server.py")


def test_a_function_reads_whole_files_also_remote_ones(tmp_path, reader):
    result = read_text(tmp_path, "1/5\n7/6\n0/7\n", sparse="a", reader=f"{reader}:batches", split_mb=1e-6)
    assert result.rows == [Row(1, [], [[5]]), Row(0, [], [[7]])] and result.bad[0].line == 2
    fsspec.filesystem("memory").pipe(url := f"memory://{tmp_path.name}/part", b"four")
    assert read(url, settings(sparse="a", reader=f"{reader}:table")).rows == [Row(1, [], [[4]])]


def test_a_function_that_fails_is_named_with_its_line(tmp_path, reader):
    with pytest.raises(UserError, match=r"part: data.reader failed: ValueError: .*server.py line 6"):
        read_text(tmp_path, "1/5\noops\n", sparse="a", reader=f"{reader}:batches")
    with pytest.raises(UserError, match='has no function "absent"'):
        read_text(tmp_path, "1/5\n", sparse="a", reader=f"{reader}:absent")


def test_a_reader_imports_its_siblings_and_a_failed_import_is_named_with_its_line(tmp_path):
    (tmp_path / "early_label.py").write_text("Y = [1]")
    (tmp_path / "late_ids.py").write_text("A = [5]")
    code = "from early_label import Y\ndef table(path):\n from late_ids import A\n return {'y': Y, 'a': A}"
    (tmp_path / "good.py").write_text(code)
    assert read_text(tmp_path, "x", sparse="a", reader=f"{tmp_path}/good.py:table").rows == [
        Row(1, [], [[5]])
    ]
    (tmp_path / "bad.py").write_text("\n1 / 0")
    with pytest.raises(UserError, match=r"data.reader: .* imported: ZeroDivisionError: .*bad.py line 2"):
        read_text(tmp_path, "x", sparse="a", reader=f"{tmp_path}/bad.py:table")


def test_a_command_gets_the_file_and_its_arguments_stay_text(tmp_path):
    result = read_text(tmp_path, "y$a\n1$5\n", sparse="a", command=["tr", "$", ";"], split_mb=1e-6)
    assert result.rows == [Row(1, [], [[5]])]


def test_a_script_is_found_beside_the_config(tmp_path):
    (tmp_path / "parse.py").write_text("print('y,a'); print(input())")
    (tmp_path / "part").write_text("1,5")
    (tmp_path / "job.yaml").write_text(
        "{output: out, passes: {days: 20240101+1}, data: {path: '%Y%m%d%H', label: y, sparse: a, "
        f"command: ['{sys.executable}', parse.py]}}}}"
    )
    assert read(tmp_path / "part", load(tmp_path / "job.yaml").dataset).rows == [Row(1, [], [[5]])]


@pytest.mark.parametrize(
    ("command", "message"),
    [
        (
            ["sh", "-c", "cat; echo out of luck >&2; exit 3"],
            r"failed \(exit status 3\), saying:\nout of luck",
        ),
        (["sh", "-c", "cat; kill -9 $$"], r"failed \(Killed"),
        (["no-such-program"], "no-such-program cannot be started"),
    ],
)
def test_a_command_that_fails_never_gives_a_last_batch(tmp_path, command, message):
    (tmp_path / "part").write_text("y,a\n" + "1,5\n" * 50_000)
    data, seen = settings(sparse="a", command=command), []
    with pytest.raises(UserError, match=message):
        seen.extend(Reader(data, batch_size=512).batches(*cut(list_files(str(tmp_path), data), data)))
    assert not any(batch.last for batch in seen)


def test_a_command_ends_when_its_output_is_no_longer_read(tmp_path):
    (tmp_path / "part").write_text("unread")
    data = settings(sparse="a", command=["yes", "y:1 a:5"])
    batches = Reader(data, batch_size=4).batches(*cut(list_files(str(tmp_path), data), data))
    assert len(next(batches).rows) == 4
    batches.close()
