"""Waiting for partitions. Time is a value that the tests move, so none of them sleeps."""

import os
import random
import threading
from datetime import datetime, timedelta
from itertools import pairwise
from pathlib import Path

import fsspec
import pytest

from passes.inputs.late import FEW_LOOKS
from passes.inputs.partitions import Partitions
from passes.inputs.trained import TrainedPartition, due_for_listing
from passes.schedule import passes_from
from ps_trainer import Config, UserError
from ps_trainer.clock import Pass, to_minute
from ps_trainer.errors import OutageError


class Job(threading.Event):
    """Stands in for the stop signal, so that each pause of `wait` runs the next step of a script."""

    def __init__(self, root, days="20240101+1", path="%Y%m%d/%H", passes=None, stages=(), **data):
        super().__init__()
        paths = [f"{root}/{each}" for each in ([path] if isinstance(path, str) else path)]
        self.config = Config(
            output="out",
            passes={"days": days, **(passes or {})},
            data={"path": paths, "label": "y", "sparse": "a", **data},
            stages=stages,
        )
        self.root, self.awaited, self.pauses, self.script = str(root), [], [], []
        self.set_clock("2024-01-01 00:00Z")
        self.partitions = Partitions(self.config, now=lambda: self.now)
        self.trained = {}
        self.passes = passes_from(self.config.passes, None)

    def set_clock(self, moment):
        self.now = datetime.fromisoformat(moment).timestamp()

    def wait(self, timeout):
        self.pauses.append(timeout)
        if not self.script:
            return True
        self.script.pop(0)()
        return False

    def arrival(self, *script, pass_=None):
        self.script = list(script)
        pass_ = pass_ or next(self.passes)
        data = self.config.at(pass_).data
        arrival = self.partitions.wait(
            pass_, data, lambda *what: self.awaited.append(what), self, self.trained
        )
        if arrival:
            self.trained = self.partitions.finish()
        return arrival

    def later(self, seconds):
        self.now += seconds

    def files(self, *script, pass_=None):
        arrival = self.arrival(*script, pass_=pass_)
        assert not self.script, "it did not wait for every step"
        return [file.path.removeprefix(f"{self.root}/") for file in arrival.files]


def land(root, folder, *names, marker="_SUCCESS"):
    (root / folder).mkdir(parents=True, exist_ok=True)
    for name in names:
        (root / folder / name).write_text("y,a\n1,2\n")
        os.utime(root / folder / name, (1, 1))
    if marker:
        (root / folder / marker).touch()


@pytest.mark.parametrize("marker", ["_SUCCESS", "data.done"])
def test_the_ready_marker_is_awaited_and_is_not_data(tmp_path, marker):
    job = Job(tmp_path, ready_marker=marker)
    files = job.files(
        lambda: land(tmp_path, "20240101/00", "b.csv", marker=None),
        lambda: land(tmp_path, "20240101/00", "a.csv", marker=marker),
    )
    assert files == ["20240101/00/a.csv", "20240101/00/b.csv"]
    assert job.awaited == [(f"{tmp_path}/20240101/00/{marker}", job.now)]
    assert all(0.1 <= pause <= 2 for pause in job.pauses)


def test_a_stop_ends_the_wait(tmp_path):
    assert Job(tmp_path).arrival() is None


def test_an_empty_partition_is_not_a_missing_one(tmp_path):
    land(tmp_path, "20240101/00")
    assert Job(tmp_path).arrival() == ([], [], {}, ())


@pytest.mark.parametrize("seed", range(8))
def test_partitions_that_land_in_any_order_are_each_read_once_in_order(tmp_path, seed):
    rng = random.Random(seed)
    layout, partition = rng.choice([("%Y%m%d/%H%M", 30), ("dt=%Y-%m-%d/hour=%H", 60), ("[%Y]*/%j/%H", 180)])
    minutes = partition * rng.choice([1, 2, 4])
    job = Job(
        tmp_path,
        "20231231+2",
        [f"a/{layout}", f"b/{layout}"],
        {"minutes": minutes},
        partition_minutes=partition,
    )
    starts = [datetime(2023, 12, 31) + timedelta(minutes=minute) for minute in range(0, 2880, partition)]
    folders = [f"{source}/{start.strftime(layout)}" for start in starts for source in "ab"]
    for source in "ab":
        (tmp_path / source).mkdir()
    pending = rng.sample(folders, len(folders))

    steps = [lambda: land(tmp_path, pending.pop(), "x.csv")] * len(folders)
    read = [[file.path for file in job.arrival(*steps, pass_=pass_).files] for pass_ in job.passes]

    expected, size = [f"{tmp_path}/{folder}/x.csv" for folder in folders], 2 * minutes // partition
    assert read == [expected[at : at + size] for at in range(0, len(expected), size)]


def test_without_a_marker_a_partition_must_exist_and_be_over(tmp_path):
    job = Job(tmp_path, passes={"timezone": "Asia/Shanghai"}, ready_marker=None)
    land(tmp_path, "20240101/00", "a.csv", marker=None)
    job.set_clock("2024-01-01 00:59:59+08:00")
    assert job.files(lambda: job.set_clock("2024-01-01 01:00+08:00")) == ["20240101/00/a.csv"]
    job.set_clock("2024-01-01 02:30+08:00")
    assert job.files(lambda: land(tmp_path, "20240101/01", "b.csv", marker=None)) == ["20240101/01/b.csv"]


def test_an_overdue_partition_is_skipped_and_the_rest_of_its_pass_is_read(tmp_path):
    job = Job(tmp_path, passes={"minutes": 120}, on_missing="skip", overdue_minutes=10)
    land(tmp_path, "20240101/00", "unfinished.csv", marker=None)
    land(tmp_path, "20240101/01", "a.csv")
    arrival = job.arrival(
        lambda: job.set_clock("2024-01-01 01:09Z"), lambda: job.set_clock("2024-01-01 01:10Z")
    )
    assert not job.script
    assert [Path(file.path).name for file in arrival.files] == ["a.csv"]
    assert arrival.missing == [f"{tmp_path}/20240101/00"]


def test_an_overdue_partition_can_fail_the_run(tmp_path):
    job = Job(tmp_path, on_missing="fail")
    with pytest.raises(UserError, match="20240101/00/_SUCCESS is overdue"):
        job.arrival(lambda: job.set_clock("2024-01-01 02:00Z"))


def test_by_default_an_overdue_partition_is_awaited_with_one_warning(tmp_path, caplog):
    job = Job(tmp_path, days="20200101+1")
    land(tmp_path, "20200101/00", "a.csv", marker=None)
    assert job.files(lambda: None, lambda: land(tmp_path, "20200101/00")) == ["20200101/00/a.csv"]
    (warning,) = caplog.messages
    assert "set data.ready_marker to null" in warning


def test_a_missing_root_is_an_error_at_once(tmp_path):
    job = Job(tmp_path, path="lgos/dt=%Y%m%d/%H")
    with pytest.raises(UserError, match=f"{tmp_path}/lgos/ does not exist"):
        job.arrival()
    assert not job.pauses


def test_a_root_that_vanishes_is_not_skipped_hour_by_hour(tmp_path, monkeypatch):
    (tmp_path / "logs").mkdir()
    job = Job(tmp_path / "logs", on_missing="skip")
    monkeypatch.setattr("ps_trainer.outages.RETRY_DELAYS", ())
    with pytest.raises(OutageError, match="does not exist now"):
        job.arrival((tmp_path / "logs").rmdir, lambda: job.set_clock("2024-01-02 00:00Z"))


def test_a_later_stage_reads_its_own_path_which_need_not_exist_before(tmp_path):
    job = Job(tmp_path, stages=[{"start": "20240101/2", "path": f"{tmp_path}/100%%/%Y%m%d%H"}])
    land(tmp_path, "20240101/00", "a.csv")
    assert job.files() == ["20240101/00/a.csv"]
    land(tmp_path, "100%/2024010101", "b.csv")
    assert job.files() == ["100%/2024010101/b.csv"]


def test_the_hour_that_daylight_saving_skips_is_empty(tmp_path):
    job = Job(tmp_path, "202403100200", passes={"timezone": "America/New_York"}, on_missing="fail")
    job.set_clock("2024-04-01 00:00Z")
    assert job.arrival() == ([], [], {}, ())


def test_the_hour_that_daylight_saving_repeats_is_over_after_its_second_time(tmp_path):
    job = Job(tmp_path, "202411030100", passes={"timezone": "America/New_York"})
    land(tmp_path, "20241103/01", "first.csv")
    job.set_clock("2024-11-03 01:59-04:00")
    files = job.files(
        lambda: job.set_clock("2024-11-03 01:59-05:00"),
        lambda: land(tmp_path, "20241103/01", "second.csv"),
        lambda: job.set_clock("2024-11-03 02:00-05:00"),
    )
    assert files == ["20241103/01/first.csv", "20241103/01/second.csv"]


def test_a_file_that_lands_too_late_gets_one_warning(tmp_path, caplog):
    job = Job(tmp_path, late_hours=0)
    land(tmp_path, "20240101/00", "a.csv")
    job.files()
    job.files(lambda: land(tmp_path, "20240101/00", "late.csv"), lambda: land(tmp_path, "20240101/01"))
    assert len(caplog.messages) == 1
    job.partitions.find_waiting_files(job.trained)
    (warning,) = caplog.messages
    assert "20240101/00/late.csv landed" in warning


def test_a_pass_that_is_trained_again_takes_its_new_files_without_a_warning(tmp_path, caplog):
    job = Job(tmp_path)
    pass_ = next(job.passes)
    land(tmp_path, "20240101/00", "a.csv")
    job.files(pass_=pass_)
    land(tmp_path, "20240101/00", "b.csv")
    job.trained = {}
    assert len(job.files(pass_=pass_)) == 2
    job.partitions.find_waiting_files(job.trained)
    assert not caplog.messages


def test_partitions_are_found_at_a_url(tmp_path):
    store, root = fsspec.filesystem("memory"), f"/{tmp_path.name}"
    store.pipe(f"{root}/20240101/00/a.csv", b"y,a\n1,2\n")
    (file,) = Job(f"memory://{root}").arrival(lambda: store.touch(f"{root}/20240101/00/_SUCCESS")).files
    with fsspec.open(file.path) as opened:
        assert opened.read() == b"y,a\n1,2\n"


def test_what_another_process_writes_to_s3_is_seen(s3):
    writer = fsspec.filesystem("s3", **s3.options, skip_instance_cache=True)

    def put(name):
        return lambda: writer.pipe(f"{s3.url}/logs/20240101/{name}", b"y,a\n1,2\n")

    put("00/a.csv")()
    job = Job(f"{s3.url}/logs", storage_options=s3.options)
    assert job.files(put("00/b.csv"), put("00/_SUCCESS")) == ["20240101/00/a.csv", "20240101/00/b.csv"]
    assert job.files(put("00/late.csv"), put("01/_SUCCESS"), lambda: None) == ["20240101/00/late.csv"]
    with pytest.raises(UserError, match="lgos/ does not exist"):
        Job(f"{s3.url}/lgos", storage_options=s3.options).arrival()
    writer.rm(f"{s3.url}/logs", recursive=True)


@pytest.mark.parametrize(
    ("path", "days", "expected"),
    [
        ("%Y%m%d", "20240101+1", "raise data.partition_minutes"),
        ("%Y%m%d/%I", "20240101+1", "at 2024-01-01 00:00 and at 2024-01-01 12:00"),
        ("%H", "20240101+2", "put the whole date"),
        ("%Y%M%d/%H", "20240101+", "at 2024-01-01 00:00 and at 2024-02-01 00:00"),
        ("%m%d/%H", "20240101+", "at 2024-01-01 00:00 and at 2025-01-01 00:00"),
        (["%F/%H", "%Y-%m-%d/%H"], "20240101+1", "two of its paths lead to"),
        ("my%20logs/%F/%H", "20240101+1", "write %% for a percent sign"),
    ],
)
def test_a_template_that_would_repeat_rows_is_refused(tmp_path, path, days, expected):
    with pytest.raises(UserError, match=expected):
        Job(tmp_path, days, path)


@pytest.mark.parametrize(
    ("path", "minutes", "finer"), [("%Y%m%d/%H%M", 60, "0005"), ("%Y%m%d/%H", 1440, "07")]
)
def test_partitions_finer_than_the_setting_are_refused(tmp_path, path, minutes, finer):
    land(tmp_path, f"20240101/{finer}", "a.csv")
    with pytest.raises(UserError, match=f"20240101/{finer} lies between two partitions"):
        Job(tmp_path, path=path, passes={"minutes": minutes}, partition_minutes=minutes).arrival()


def test_finer_partitions_that_land_live_are_noticed_at_the_next_pass(tmp_path):
    job = Job(tmp_path, path="%Y%m%d/%H%M")
    land(tmp_path, "20240101/0000", "a.csv")
    assert job.files() == ["20240101/0000/a.csv"]
    with pytest.raises(UserError, match="0030 lies between"):
        job.arrival(lambda: land(tmp_path, "20240101/0030"), lambda: land(tmp_path, "20240101/0100"))


def test_one_flat_file_can_be_the_only_partition(tmp_path):
    land(tmp_path, ".", "all.csv", marker=None)
    settings = {"days": "20200101", "path": "all.csv", "passes": {"minutes": 1440}, "partition_minutes": 1440}
    assert Job(tmp_path, **settings, ready_marker=None).files() == ["all.csv"]
    with pytest.raises(UserError, match="is a file, so it cannot hold _SUCCESS"):
        Job(tmp_path, **settings).arrival()


def test_resuming_in_the_middle_of_a_partition_is_refused(tmp_path):
    job = Job(tmp_path)
    pass_ = next(passes_from(job.config.passes, to_minute(datetime(2024, 1, 1, 5, 30))))
    with pytest.raises(UserError, match="goes on from 2024-01-01 05:30"):
        job.arrival(pass_=pass_)


def append_row(job, path):
    with path.open("a") as file:
        file.write("1,2\n")
    os.utime(path, (job.now, job.now))


@pytest.mark.parametrize("clock", ["2024-01-01 01:00Z", "2024-06-01 00:00Z"])
def test_without_a_marker_a_partition_that_grows_is_neither_ready_nor_skipped(tmp_path, clock):
    job = Job(tmp_path, ready_marker=None, on_missing="skip")
    job.set_clock(clock)
    land(tmp_path, "20240101/00", "a.csv", marker=None)
    append_row(job, path := tmp_path / "20240101/00/a.csv")
    steps = [lambda: (job.later(4), append_row(job, path)), lambda: job.later(20)] * 3
    (file,) = job.arrival(*steps, lambda: job.later(10)).files
    assert (job.script, file.size) == ([], path.stat().st_size)


def test_a_late_file_that_grows_is_left_to_a_later_pass(tmp_path):
    job = Job(tmp_path)
    for hour in range(3):
        land(tmp_path, f"20240101/0{hour}")
    job.files()
    land(tmp_path, "20240101/00", "growing.csv", "whole.csv")
    append_row(job, path := tmp_path / "20240101/00/growing.csv")
    assert job.files(lambda: append_row(job, path)) == ["20240101/00/whole.csv"]
    job.later(60)
    assert job.files() == ["20240101/00/growing.csv"]


def test_a_run_without_an_end_skips_a_hole_but_not_what_is_still_to_come(tmp_path):
    job = Job(tmp_path, "20240101+", on_missing="skip")
    job.set_clock("2024-02-01 00:00Z")
    pass_ = next(job.passes)
    assert job.arrival(*[lambda: None] * 9, pass_=pass_) is None
    land(tmp_path, "20240120/07")
    assert job.arrival(*[lambda: None] * 9, pass_=pass_).missing == [f"{tmp_path}/20240101/00"]


def test_with_one_minute_passes_few_partitions_are_listed_and_each_a_last_time():
    trained = {
        str(age): TrainedPartition(-age - 1, -age, Pass(-age - 1, -age, 1), {}) for age in range(72 * 60)
    }
    ages = list(map(int, due_for_listing(trained, Pass(0, 1, 1), 72, FEW_LOOKS)))
    assert len(ages) < 30
    assert (ages[0], ages[-1]) == (0, 72 * 60 - 1)
    assert all(later - age <= max(age / 2, 1) for age, later in pairwise(ages))
