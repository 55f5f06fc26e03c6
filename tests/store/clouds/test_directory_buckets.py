"""The real s3fs, against a stand-in for a directory bucket of S3."""

import fsspec
import pytest

from ps_trainer.data.files import list_files
from ps_trainer.data.starter.partitions import _starts
from ps_trainer.errors import UserError
from ps_trainer.store.donefile import Donefile
from ps_trainer.store.output import Output
from tests.data.reading import read, settings
from tests.store.clouds.mocks import DirectoryBucket, serving
from tests.store.commits import Writer

URL = "s3://models--use1-az4--x-s3"


@pytest.fixture
def bucket(monkeypatch):
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    with serving(DirectoryBucket) as server:
        server.options = {"key": "fake", "secret": "fake", "endpoint_url": server.url}
        server.options["client_kwargs"] = {"region_name": "us-east-1"}
        yield server


def test_a_job_commits_resumes_removes_and_refuses_a_second(bucket, quick_renewal, caplog):
    output = Output(f"{URL}/run", bucket.options)
    bucket.uploads["run/checkpoints/20240101-0001-0123456789ab/keys"] = {}  # as a killed job leaves it
    for number in (1, 2):
        with Writer(output, str(number)) as writer:
            writer.commit(number)
            writer.remove_unretained(checkpoints=1)
    assert not caplog.text
    with Writer(output, "first"), pytest.raises(UserError, match="another job"), Writer(output):
        pass
    kept = {key.rpartition("/")[0] for key in bucket.objects if "/checkpoints/" in key}
    assert kept == {f"run/{Donefile(output).last.checkpoint.path}"}


def test_a_large_file_is_uploaded_in_parts(bucket, monkeypatch):
    monkeypatch.setattr("ps_trainer.store.backends.remote._ONE_REQUEST_BYTES", 0)
    output = Output(URL, bucket.options | {"default_block_size": 5 << 20})
    with output.open_write("large") as file:
        file.write(content := bytes(range(256)) * (24 << 10))
    assert any("partNumber=2" in request for request in bucket.requests)
    assert output.read("large") == content


def test_data_is_read_in_the_order_of_its_names_and_without_unfinished_uploads(bucket):
    bucket.objects |= {f"data/{name}": f"y,a\n1,{n}\n".encode() for n, name in enumerate(["a", "b/1", "b/2"])}
    bucket.uploads |= {"data/c/part": {}, "later/part": {}}
    data = settings(sparse=["a"], storage_options=bucket.options)
    assert read(f"{URL}/data", data).joined.ids.tolist() == [0, 1, 2]
    with pytest.raises(FileNotFoundError):
        list_files(f"{URL}/later", data)


@pytest.mark.parametrize("day", ["", "dt="])
def test_init_finds_the_partitions(bucket, day, monkeypatch):
    monkeypatch.setitem(fsspec.config.conf, "s3", bucket.options)
    bucket.objects |= {f"data/{day}20240101/{hour}/part": b"" for hour in ("00", "01")}
    bucket.objects["data/xy=20240101/02/part"] = b""
    assert len(_starts(f"{URL}/data/{day}", "%Y%m%d/%H")) == 2
