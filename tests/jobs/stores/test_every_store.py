"""One suite for every kind of store. A store whose server is not installed is skipped."""

import errno
from concurrent.futures import ThreadPoolExecutor

import pytest

from ps_trainer import Predictor, outages
from ps_trainer.data.files import list_files
from ps_trainer.errors import OutageError
from ps_trainer.storage import open_url
from ps_trainer.store.output import Output
from ps_trainer.store.verify import verify
from tests.data.reading import read, settings, write_numbered
from tests.jobs import faults
from tests.servers import Place
from tests.waiting import wait_until

KILLED = -9


@pytest.fixture
def folder(tmp_path):
    return Place(f"file://{tmp_path}/store", {"auto_mkdir": True})


@pytest.fixture(params=["folder", "s3", "hdfs", "azure"])
def place(request):
    return request.getfixturevalue(request.param)


def put(place, files):
    fs, root = open_url(*place)
    for name, content in files.items():
        fs.pipe_file(f"{root}/{name}", content)


def renew_the_lease_often():
    """A second job is refused at the holder's next renewal."""
    faults.patcher.setattr("ps_trainer.store.lease.RENEW_SECONDS", 0.3)


def test_a_job_trains_refuses_a_second_is_killed_resumes_and_serves(site, place):
    url, options = place
    site.settings |= {"output": f"{url}/run", "storage_options": options, "passes.save_predictions": True}
    site.settings |= {"data.path": f"{url}/data/%Y%m%d/%H", "data.storage_options": options}
    site.settings |= {"cluster.servers": 2, "retention.checkpoints": 1, "passes.full_checkpoint_every": 2}
    site.write_pass(2, 200, ready=False)
    site.write_days(1, 200, 100)
    files = [path for path in (site.folder / "data").rglob("*") if path.is_file()]
    put(place, {path.relative_to(site.folder): path.read_bytes() for path in files})

    kill = site.fault(faults.RECORD, 4)
    first = site.start(renew_the_lease_often, kill)
    wait_until(lambda: "waiting for" in first.console or not first.process.is_alive(), "the job waits")
    assert "another job" in site.train(expect=2), first.console
    predictor = Predictor(f"{url}/run", options)
    assert predictor.dump == "20240101/2"
    put(place, {"data/20240101/12/_SUCCESS": b""})
    first.wait(KILLED)
    assert kill.fired and len(site.records) == 3
    site.train()

    site.assert_each_row_trained_once()
    assert predictor.refresh() and predictor.dump == "20240101/4"
    assert predictor.predict(site.columns(3)).std() > 0.02
    assert verify(site.output).damage == []
    fs, root = open_url(*place)
    stored = fs.cat(fs.find(f"{root}/run"))
    assert sum(name.endswith("/manifest.json") and "/checkpoints/" in name for name in stored) == 2
    assert any("logs/server-0" in name for name in stored)
    for secret in filter(None, map(options.get, ("secret", "connection_string"))):
        assert not any(secret.encode() in content for content in stored.values())
        assert secret not in first.console


def test_files_are_listed_cut_and_read(place, tmp_path):
    content = write_numbered(tmp_path / "part", 3000).read_bytes()
    put(place, dict.fromkeys(["00/a/part", "00/_temporary/part", "001/part"], content) | {"00/_SUCCESS": b""})
    data = settings(sparse="a", storage_options=place.options, split_mb=0.005)
    for name in ("00", "00/", "00/a/part"):
        [file] = list_files(f"{place.url}/{name}", data)
        assert (file.path, file.size) == (f"{place.url}/00/a/part", len(content)) and file.modified > 1e9
    assert read(f"{place.url}/00", data).joined.ids.tolist() == list(range(3000))
    with pytest.raises(FileNotFoundError):
        list_files(f"{place.url}/0", data)


@pytest.mark.parametrize("failing", ["00", "00/b"])
def test_a_listing_that_fails_is_never_taken_for_an_empty_folder(place, monkeypatch, failing):
    put(place, {"00/a": b"1", "00/b/c": b"1"})
    fs, root = open_url(*place)
    ls = fs.ls

    def failing_ls(path, **options):
        if path.rstrip("/") == f"{root}/{failing}":
            raise OSError(errno.EIO, "the store failed")
        return ls(path, **options)

    monkeypatch.setattr(fs, "ls", failing_ls)
    monkeypatch.setattr(outages, "RETRY_DELAYS", ())
    with pytest.raises(OutageError, match="the store failed"):
        list_files(f"{place.url}/00", settings(sparse="a", storage_options=place.options))


def test_of_racing_writers_one_creates_the_file(place):
    output = Output(*place)

    def wins(number):
        try:
            output.create("folder/record", bytes([number]))
        except FileExistsError:
            return False
        return True

    with ThreadPoolExecutor(8) as pool:
        winners = [number for number, won in enumerate(pool.map(wins, range(8))) if won]
    assert winners == list(output.read("folder/record"))
    assert output.list("folder") == ["record"]


def test_a_reader_never_sees_a_part_of_a_file_that_is_being_replaced(place):
    output, versions = Output(*place), [bytes([number]) * 300 for number in range(10)]
    output.write("file", versions[0])
    with ThreadPoolExecutor(1) as pool:
        writing = pool.submit(lambda: [output.write("file", each) for each in versions])
        while not writing.done():
            assert output.read("file") in versions
    assert writing.result() and output.read("file") == versions[-1]
