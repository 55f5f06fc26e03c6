"""The real gcsfs, against a stand-in for Google Cloud Storage."""

import asyncio
import gzip

import pytest

from ps_trainer.data.files import list_files
from ps_trainer.data.sources.opening import open_file
from ps_trainer.errors import OutageError, UserError
from ps_trainer.outages import is_transient
from ps_trainer.storage import open_url
from ps_trainer.store.donefile import Donefile
from ps_trainer.store.output import Output
from tests.data.reading import read, settings
from tests.store.clouds.mocks import Gcs, serving
from tests.store.commits import Writer

ROWS = 5000
TEXT = ("y,a\n" + "".join(f"{row % 2},{row}\n" for row in range(ROWS))).encode()


@pytest.fixture
def gcs(monkeypatch):
    monkeypatch.setenv("NO_GCE_CHECK", "true")  # Even an anonymous client would ask the metadata server.
    with serving(Gcs) as server:
        server.options = {"token": "anon", "endpoint_url": server.url}
        yield server


@pytest.fixture
def small_ranges(monkeypatch):
    monkeypatch.setattr("ps_trainer.data.sources.opening._REMOTE_READ_BYTES", 4096)
    monkeypatch.setattr("ps_trainer.data.sources.streams.HEAD_BYTES", 4096)


def ids_in(url, options):
    return read(url, settings(sparse=["a"], storage_options=options)).joined.ids.tolist()


def test_a_job_commits_removes_and_refuses_a_second(gcs, quick_renewal, caplog):
    output = Output("gs://bucket/run", gcs.options)
    with Writer(output, "first") as writer:
        for number in (1, 2):
            writer.commit(number)
        writer.remove_unretained(checkpoints=1)
        assert not caplog.text
        with pytest.raises(UserError, match="another job"), Writer(output):
            pass
    assert (Donefile(output).last.sequence, len(output.list("checkpoints"))) == (2, 1)


@pytest.mark.parametrize("in_ranges", [False, True])
def test_a_file_with_content_encoding_gzip_gives_its_rows(gcs, quick_retries, in_ranges, request):
    if in_ranges:
        request.getfixturevalue("small_ranges")
    gcs.objects["data/part.csv"], gcs.gzipped = gzip.compress(TEXT), {"data/part.csv"}
    assert ids_in("gs://bucket/data", gcs.options) == list(range(ROWS))


def test_an_output_that_was_copied_with_that_encoding_is_unpacked(gcs):
    gcs.objects["run/file"], gcs.gzipped = gzip.compress(b"content"), {"run/file"}
    assert Output("gs://bucket/run", gcs.options).read("file") == b"content"


def test_a_file_that_is_unpacked_on_its_way_is_refused_with_the_cause(gcs):
    gcs.objects["data/part.csv"], gcs.gzipped = gzip.compress(TEXT), {"data/part.csv"}
    gcs.always_unpacks = True  # as behind a proxy that drops Accept-Encoding
    with pytest.raises(UserError, match=r"part\.csv: .*Content-Encoding: gzip.*clear"):
        ids_in("gs://bucket/data", gcs.options)


def test_the_encoding_is_not_blamed_for_a_denied_read(gcs):
    gcs.objects["data/part.csv"], gcs.gzipped = gzip.compress(TEXT), {"data/part.csv"}
    data = settings(sparse=["a"], storage_options=gcs.options)
    (file,) = list_files("gs://bucket/data/part.csv", data)
    gcs.denies_downloads = True
    with pytest.raises(UserError, match="Forbidden"), open_file(file, data) as stream:
        stream.read()


@pytest.mark.parametrize("in_ranges", [False, True])
def test_on_azure_whose_client_always_unpacks_such_a_file_is_refused(azure, in_ranges, request):
    from azure.storage.blob import ContentSettings

    if in_ranges:
        request.getfixturevalue("small_ranges")
    fs, root = open_url(*azure)
    encoding = ContentSettings(content_encoding="gzip")
    fs.pipe_file(f"{root}/part.csv", gzip.compress(TEXT), content_settings=encoding)
    with pytest.raises(UserError, match=r"part\.csv: .*Content-Encoding: gzip.*clear"):
        ids_in(*azure)


@pytest.mark.parametrize("status", [429, 502, 503])
def test_an_outage_is_retried_by_us_alone(gcs, quick_retries, status, caplog):
    output, gcs.objects["run/file"] = Output("gs://bucket/run", gcs.options), b"content"
    gcs.failures = [status] * 3
    assert output.read("file") == b"content"
    assert [record.name for record in caplog.records] == ["ps_trainer"] * 3
    gcs.requests, gcs.failures = [], [status] * 5
    with pytest.raises(OutageError):
        output.read("file")
    assert len(gcs.requests) == 4


def test_a_call_over_grpc_that_keeps_failing_soon_ends_as_an_outage(gcs):
    from google.api_core.exceptions import RetryError, ServiceUnavailable

    async def fail():
        raise ServiceUnavailable("the store is away")

    retry = open_url("gs://bucket", gcs.options)[0]._get_retry_config()
    with pytest.raises(RetryError) as ending:
        asyncio.run(asyncio.wait_for(retry(fail)(), 10))
    assert is_transient(ending.value)


def test_denied_access_is_no_outage(gcs):
    gcs.failures = [403] * 10
    with pytest.raises(UserError, match="Forbidden"):
        list_files("gs://bucket/data", settings(sparse=["a"], storage_options=gcs.options))
