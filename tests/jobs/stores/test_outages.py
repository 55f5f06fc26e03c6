"""A job waits for a store that is away, says so, and gives up with status 1."""

import errno
import re
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from threading import Event
from unittest.mock import Mock
from urllib.parse import urlsplit

import pytest

from ps_trainer import outages
from ps_trainer.errors import OutageError
from ps_trainer.storage import open_url
from ps_trainer.store.output import Output
from tests.jobs import faults
from tests.jobs.faults import Meanwhile
from tests.relay import Relay
from tests.waiting import wait_until

WAIT = "passes.inputs.partitions:Partitions.wait"
OUTAGE = "ps_trainer.monitor.live.monitor:Monitor.outage"
LIST = "fsspec.implementations.local:LocalFileSystem.ls"
READ = "ps_trainer.data.sources.opening:_LocalFile._fill"
PLACES = [
    LIST,
    READ,
    "fsspec.implementations.local:LocalFileSystem.info",
    "fsspec.implementations.local:LocalFileSystem.cat_file",
    "ps_trainer.store.backends.disk:Disk.create",
    "ps_trainer.store.backends.disk:Disk.read",
    "ps_trainer.store.backends.disk:Disk.open",
    "os:fsync",
]


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    monkeypatch.setattr(outages, "JOB_DELAYS", (0.001,))
    monkeypatch.setattr(outages, "BLIP_SECONDS", 0)


@dataclass
class Failing:
    """After the first commit, each call of `target` for which `when(number of the call)` holds fails."""

    site: object
    target: str
    when: object
    calls: int = 0
    fired: bool = False

    def __call__(self):
        def around(original, *args, **kwargs):
            if (self.site.folder / "output/metrics").exists():
                self.calls += 1
                if self.when(self.calls):
                    self.fired = True
                    raise OSError(errno.EIO, "Input/output error")
            return original(*args, **kwargs)

        faults.wrap(self.target, around)


def prepare(site, target):
    if "fsspec" in target:
        site.settings["data.path"] = f"file://{site.folder}/data/%Y%m%d/%H"
    site.settings |= {"cluster.servers": 2, "passes.save_predictions": True}
    site.write_days(1, 100, 50)


@pytest.mark.parametrize("target", PLACES)
def test_requests_that_keep_failing_anywhere_lose_and_repeat_nothing(site, target):
    prepare(site, target)
    # A request of several calls needs as many in a row to succeed.
    console = site.train(Failing(site, target, lambda call: call % 7 in (1, 2)))
    assert "outage: waiting up to 60 minutes (cluster.outage_minutes) for" in console
    site.assert_each_row_trained_once()
    assert [record.sequence for record in site.records] == [1, 2, 3, 4]


@pytest.mark.parametrize("target", [LIST, READ, "os:fsync"])
def test_an_outage_that_lasts_ends_with_status_1_and_the_next_run_goes_on(site, target):
    prepare(site, target)
    site.settings["cluster.outage_minutes"] = 0.002
    console = site.train(Failing(site, target, lambda _: True), expect=1)
    assert re.search("error: .*Input/output error.*run the same command again when the store", console)
    site.train()
    site.assert_each_row_trained_once()


@pytest.mark.parametrize(("volume", "target"), [("data", WAIT), ("data", READ), ("output", WAIT)])
def test_a_volume_that_is_unmounted_for_a_while_is_waited_for(site, volume, target):
    site.settings["data.on_missing"] = "skip"
    site.write_days(1, 50)
    folder, away = site.folder / volume, site.folder / "away"
    site.train(
        Meanwhile(target, 2, lambda: folder.rename(away)), Meanwhile(OUTAGE, 3, lambda: away.rename(folder))
    )
    site.assert_each_row_trained_once()


@pytest.mark.parametrize("volume", ["data", "output"])
def test_a_server_that_is_replaced_while_a_volume_is_away_waits_for_it(site, volume):
    site.write_days(1, 50)
    folder, away = site.folder / volume, site.folder / "away"
    fault = site.fault(WAIT, 3, action=partial(unmount_and_die, folder, away))
    run = site.start(fault)
    wait_until(lambda: "to answer again" in run.console or not run.process.is_alive())
    assert fault.fired
    away.rename(folder)
    run.wait()
    site.assert_each_row_trained_once()


def unmount_and_die(folder, away, supervisor):
    folder.rename(away)
    faults.kill_process(supervisor)


def test_a_refusal_is_waited_out_by_a_process_that_replaces_one_of_a_working_job():
    def ask(follows_commit):
        request = Mock(side_effect=[PermissionError("expired"), "listed"])
        with outages.waiting_for_outages(outages.OutagePolicy(60, Event(), lambda _: None, follows_commit)):
            return outages.retrying(request, "s3://bucket/data", "list data")

    assert ask(follows_commit=True) == "listed"
    with pytest.raises(PermissionError):
        ask(follows_commit=False)


def test_an_upload_that_is_cut_off_leaves_the_old_object(s3):
    with Relay(urlsplit(s3.options["endpoint_url"]).port) as relay:
        output = Output(s3.url, through(relay, s3))
        output.write("a", b"old")
        relay.drops_bodies = True
        with pytest.raises(OutageError), outages.single_attempt():
            output.write("a", b"new")
        assert relay.turned_away
        assert output.read("a") == b"old"


def through(relay, s3):
    once = {"retries": {"total_max_attempts": 1}}
    return s3.options | {"endpoint_url": f"http://127.0.0.1:{relay.port}", "config_kwargs": once}


@pytest.mark.parametrize("status", [None, 403], ids=["cut off", "lapsed credentials"])
@pytest.mark.parametrize("use", ["data", "output"])
def test_a_real_store_that_turns_requests_away_for_a_while_is_waited_for(site, s3, use, status):
    site.write_days(1, 50)
    with Relay(urlsplit(s3.options["endpoint_url"]).port) as relay:
        options = through(relay, s3)
        if use == "data":
            fs, bucket = open_url(*s3)
            fs.put(str(site.folder / "data"), f"{bucket}/data", recursive=True)
            site.settings |= {"data.path": f"{s3.url}/data/%Y%m%d/%H", "data.storage_options": options}
        else:
            site.settings |= {"output": f"{s3.url}/run", "storage_options": options}
        site.train(Meanwhile(WAIT, 3, lambda: relay.cut(status)), Meanwhile(OUTAGE, 2, relay.mend))
        assert relay.turned_away
        site.assert_each_row_trained_once()


@dataclass
class Unreadable:
    """The workers of a real job cannot read while the marker exists."""

    marker: Path

    def __call__(self):
        def around(original, file, buffer):
            if self.marker.exists() and "/06/" in file._name:
                raise OSError(errno.ESTALE, "Stale file handle")
            return original(file, buffer)

        faults.wrap(READ, around)
        faults.patcher.setattr(outages, "JOB_DELAYS", (0.1,))


def test_status_shows_a_workers_outage_and_a_signal_stops_the_wait(site):
    site.settings |= {"train.strategy": "sync"}
    site.write_days(1, 100, 50)
    (away := site.marker()).touch()
    run = site.start(Unreadable(away))
    wait_until(lambda: "outage" in run.console and site.status()["state"] == "waiting", "status shows it")
    shown = site.command("status", "output")
    assert re.search(r"waiting for .*/06/part-..csv to answer again \(Stale file handle\) since", shown)
    run.process.terminate()
    assert "restart" not in run.wait(143)
    site.train()
    site.assert_each_row_trained_once()
