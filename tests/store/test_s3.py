"""What the store assumes of S3, tried on a real server."""

import os
import subprocess
import sys

import pytest

from ps_trainer.errors import Failure, UserError
from ps_trainer.storage import open_url
from ps_trainer.store.donefile import Donefile
from ps_trainer.store.history import History
from ps_trainer.store.lease import LeaseLost
from ps_trainer.store.output import Output
from tests.s3 import SECRET
from tests.store.commits import Writer, hour, lines


@pytest.fixture
def bucket(s3):
    return s3


@pytest.fixture
def output(bucket):
    return Output(f"{bucket.url}/runs/ctr[1]", bucket.options)


@pytest.fixture
def elsewhere(bucket, output):
    """The same output through a client of its own, as another process has."""
    return Output(output.url, bucket.options | {"skip_instance_cache": True})


def test_a_job_commits_removes_resumes_and_verifies(bucket, output, caplog):
    for numbers in ((1, 2), (3, 4)):
        with Writer(output, job=str(numbers)) as writer:
            history = History(output)
            for number in numbers:
                history.append({"start": hour(number).start})
                history.sync()
                writer.commit(number, full=number % 2 == 1)
                writer.remove_unretained(checkpoints=1)
    # The server drops an emptied folder from its listings a while later.
    whole = [name for name in output.list("checkpoints") if output.list(f"checkpoints/{name}")]
    assert [name[:13] for name in whole] == ["20240101-0003", "20240101-0004"]
    assert len(History(output).read(None)) == 4
    assert output.read("donefile.txt").splitlines()[-1].split(b"\t")[2].startswith(output.url.encode())
    assert not caplog.text
    command = [sys.executable, "-m", "ps_trainer", "verify", output.url]
    run = subprocess.run(command, env=os.environ | bucket.environment, capture_output=True, text=True)
    assert "is intact. Records: 4; checkpoints: 2" in run.stdout, run.stderr


def test_a_conditional_write_that_is_sent_again_counts_as_made(output):
    for _ in range(2):
        output.create("record", b"mine")
    assert output.read("record") == b"mine"


def test_a_second_writer_is_refused(output, elsewhere, quick_renewal):
    with Writer(output, "first"), pytest.raises(UserError, match="another job"), Writer(elsewhere):
        pass


def test_a_stalled_writer_is_shut_out(output, elsewhere, quick_expiry, monkeypatch):
    monkeypatch.setattr("ps_trainer.store.lease.Lease._keep_renewing", lambda self: None)
    with Writer(output, "old") as old, Writer(elsewhere, "new") as new:
        with pytest.raises(LeaseLost):
            old.commit(1)
        assert new.commit(1).sequence == 1


def test_no_cached_listing_hides_what_another_client_wrote(output, elsewhere):
    output.write("folder/a", b"1")
    assert (output.list("folder"), output.exists("folder/b")) == (["a"], False)
    elsewhere.write("folder/a", b"longer")
    elsewhere.write("folder/b", b"")
    assert (output.list("folder"), output.read("folder/a")) == (["a", "b"], b"longer")


@pytest.fixture
def small_pages(bucket):
    """The server lists 10 objects in a response, where it would list 1,000. Yields the requests for pages."""
    fs, pages = open_url(*bucket)[0], []

    def shorten(params, **_):
        params["MaxKeys"] = 10
        pages.append(params)

    event = "provide-client-params.s3.ListObjectsV2"
    fs.s3.meta.events.register(event, shorten)
    yield pages
    fs.s3.meta.events.unregister(event, shorten)


def test_more_records_than_a_page_are_listed_whole_and_opened_in_a_few_requests(
    bucket, small_pages, monkeypatch
):
    output, records = Output(bucket.url, bucket.options), lines(35)
    fs, root = open_url(*bucket)
    fs.pipe({f"{root}/records/{n:010}.txt": line for n, line in enumerate(records, 1)}, batch_size=16)
    output.write("donefile.txt", b"".join(records))
    assert len(output.list("records")) == 35
    assert any("ContinuationToken" in page for page in small_pages)

    requests, call = [], fs._call_s3
    monkeypatch.setattr(
        fs, "_call_s3", lambda *args, **kwargs: requests.append(args) or call(*args, **kwargs)
    )
    assert Donefile(output).last.sequence == 35
    assert 0 < len(requests) < 10


def test_a_forked_process_opens_its_own_connection(bucket, output):
    script = """
import os, sys
from ps_trainer.store.output import Output
output = Output(sys.argv[1])
output.write("parent", b"")
if os.fork() == 0:
    output.write("child", b"")
    os._exit(0)
os.wait()
"""
    subprocess.run(
        [sys.executable, "-c", script, output.url], env=os.environ | bucket.environment, timeout=60
    )
    assert output.list() == ["child", "parent"]


def test_wrong_credentials_and_a_wrong_bucket_are_named_without_the_secret(bucket):
    wrong = Output(bucket.url, bucket.options | {"secret": f"{SECRET}-typo"})
    with pytest.raises(UserError, match="storage_options") as refusal:
        Donefile(wrong)
    assert SECRET not in str(refusal.value)
    with pytest.raises(Failure, match="bucket"), Writer(Output("s3://no/out", bucket.options)):
        pass
