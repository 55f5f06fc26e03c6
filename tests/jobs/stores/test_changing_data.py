"""Files that change, land late or are replaced while a job runs."""

import gzip
import os
import re
import shlex

import numpy as np
import pytest

from tests.jobs import faults
from tests.jobs.faults import Meanwhile
from tests.jobs.harness import draw, to_csv

WAIT = "passes.inputs.partitions:Partitions.wait"


def land(site, index, name, rows=7):
    columns = draw(np.random.default_rng(rows), rows, first_row=10_000 * len(site.files))
    site.files[site.partition(index) / name] = columns
    (site.partition(index) / name).write_text(to_csv(columns))
    os.utime(site.partition(index) / name, (1, 1))  # a fresh file is watched for some seconds


def cut_short(path):
    os.truncate(path, path.stat().st_size // 3)


def reverse_rows(path):
    header, *rows = path.read_text().splitlines(keepends=True)
    with open(path, "r+") as file:
        file.write(header + "".join(reversed(rows)))


@pytest.mark.parametrize(
    ("change", "settings"),
    [
        (cut_short, {}),
        (reverse_rows, {}),
        (cut_short, {"data.command": ["cat"]}),
        (reverse_rows, {"data.split_mb": 0.01, "data.path": "file://FOLDER/data/%Y%m%d/%H"}),
    ],
)
def test_a_file_that_changes_while_it_is_read_is_never_committed(site, monkeypatch, change, settings):
    monkeypatch.setattr("ps_trainer.data.formats.lines.BLOCK_BYTES", 4096)
    site.settings |= {"passes.checkpoint_steps": 8, "train.batch_size": 256, "cluster.workers": 1}
    site.settings |= settings
    site.settings["data.path"] = site.settings["data.path"].replace("FOLDER", str(site.folder))
    site.write_pass(0, 6000)
    site.write_days(1, 10)
    path = site.partition(0) / "part-0.csv"
    content = path.read_text()
    console = site.train(Meanwhile(faults.APPLY, 12, lambda: change(path)), expect=2)
    assert "part-0.csv: has changed since it was listed" in console
    assert site.records[-1].refs == []
    path.write_text(content)
    site.train()
    site.assert_each_row_trained_once()


def test_a_split_that_is_shorter_when_it_is_read_again_fails_the_pass(site):
    limit = site.folder / "limit"
    limit.write_text("9999")
    site.settings["data.command"] = ["sh", "-c", 'head -n "$(cat "$0")"', str(limit)]
    site.write_days(1, 500)
    site.train_until(faults.APPLY, 8)
    limit.write_text("50")
    assert "has fewer rows than when it was first read" in site.train(expect=2)
    limit.write_text("9999")
    site.train()
    site.assert_each_row_trained_once()


def test_a_late_file_is_trained_once_with_the_next_pass_across_stops(site):
    site.settings |= {"passes.save_predictions": True}
    site.write_days(1, 100)
    console = site.train(Meanwhile(WAIT, 3, lambda: land(site, 0, "late.csv")))
    assert "late.csv landed after pass 20240101/1; pass 20240101/3 trains it" in console
    land(site, 3, "while-stopped.csv", 200)
    site.write_days(2, 100)
    site.train_until(faults.APPLY, 2)
    assert site.records[-1].provisional
    assert "not trained" not in site.train()
    assert site.passes("rows") == [100, 100, 107, 100, 300, 100, 100, 100]
    site.assert_each_row_trained_once()


def test_a_late_copy_or_a_stray_file_is_left_out_and_one_that_is_mended_is_trained(site):
    site.write_days(1, 100)
    site.train()
    rows = (site.partition(0) / "part-0.csv").read_bytes()
    strays = {"part-0.csv.gz": gzip.compress(rows), "copy.csv": rows, "NOTES.txt": b"Sent again on Monday\n"}
    for name, content in (strays | {"late.csv": rows.replace(b"item", b"page", 1)}).items():
        (site.partition(0) / name).write_bytes(content)
    site.write_days(2, 10)
    console = site.train()
    assert console.count("is left out as a copy of") == console.count("left out until it is mended") == 2
    site.assert_each_row_trained_once()
    land(site, 0, "late.csv")
    site.train()
    site.assert_each_row_trained_once()


@pytest.mark.parametrize("name", ["part-0.csv.gz", "same-size.csv"])
def test_a_late_file_that_begins_as_a_trained_one_is_trained_once_those_lines_are_removed(
    site, monkeypatch, name
):
    monkeypatch.setattr("ps_trainer.data.sources.streams.HEAD_BYTES", 512)
    monkeypatch.setattr("passes.inputs.vetting._PIECE_BYTES", 300)
    site.write_days(1, 100)
    site.train()
    old = (site.partition(0) / "part-0.csv").read_bytes().splitlines(keepends=True)
    land(site, 0, name)
    late = site.partition(0) / name
    header, *new = late.read_bytes().splitlines(keepends=True)
    if name.endswith(".gz"):
        late.write_bytes(gzip.compress(b"".join(old + new)))
    else:
        late.write_bytes(b"".join([*old[:80], b"\n", *new]).ljust(sum(map(len, old)), b"\n"))
    site.write_days(2, 10)
    console = site.train()
    assert console.count(f"its first {101 if name.endswith('.gz') else 80} lines are those of") == 1
    assert "as a copy" not in console and not any(site.passes("late_files"))
    late.write_bytes(b"".join([header, *new]))
    os.utime(late, (1, 1))
    site.train()
    site.assert_each_row_trained_once()


def test_a_late_file_that_shares_only_its_header_with_a_trained_one_is_trained(site):
    site.write_days(1, 100)
    header = (site.partition(0) / "part-0.csv").read_text().splitlines(keepends=True)[0]
    (site.partition(0) / "empty.csv").write_text(header)
    site.train()
    land(site, 0, "empty.csv.1")
    land(site, 0, "part-0.csv.1", 9)
    site.write_days(2, 10)
    assert "landed late" not in site.train()
    site.assert_each_row_trained_once()


def test_a_skipped_pass_leaves_out_the_late_files_that_it_took_and_no_others(site):
    site.settings |= {"retention.checkpoints": 8}
    site.write_days(1, 100)
    site.train(Meanwhile(WAIT, 3, lambda: land(site, 0, "late.csv")))
    site.command("rollback", "output", "--to", "20240101/2", "--skip", "20240101/3")
    land(site, 1, "innocent.csv", 9)
    assert site.train().count("late.csv is left out with the pass that took it") == 1
    assert site.passes("late_files") == [[], [], [], [str(site.partition(1) / "innocent.csv")]]
    del site.files[site.partition(0) / "late.csv"]
    site.forget(2)
    site.assert_each_row_trained_once()


def test_a_skipped_partition_is_trained_late_once_it_is_marked(site):
    site.settings |= {"data.on_missing": "skip"}
    site.write_pass(0, 5, ready=False)
    os.utime(site.partition(0) / "part-0.csv", (1, 1))
    site.write_days(1, 100)
    site.train(Meanwhile(WAIT, 3, (site.partition(0) / "_SUCCESS").touch))
    assert site.passes("rows") == [0, 100, 105, 100]
    site.assert_each_row_trained_once()


def test_a_partition_that_is_compacted_is_not_trained_twice(site):
    site.write_days(1, 100)
    old = site.partition(0) / "part-0.csv"
    console = site.train(Meanwhile(WAIT, 2, lambda: old.rename(old.with_name("compact.csv"))))
    assert console.count("compact.csv landed or changed after pass 20240101/1") == 1
    site.assert_each_row_trained_once()


@pytest.mark.parametrize("late_hours", [0, 6])
def test_the_warning_of_a_file_that_is_too_late_names_a_rollback_only_if_that_works(site, late_hours):
    site.settings |= {"data.late_hours": late_hours, "passes.full_checkpoint_every": 1}
    site.write_days(2, 50)
    console = site.train(Meanwhile(WAIT, 8, lambda: [land(site, index, "late.csv") for index in (1, 2)]))
    assert re.search(r"06/late.csv landed or changed after pass 20240101/2; .*data.late_hours", console)
    assert "rollback" not in console
    for index in (1, 2):
        del site.files[site.partition(index) / "late.csv"]

    site.settings["retention.checkpoints"] = 8
    site.write_days(3, 50)
    console = site.train(Meanwhile(WAIT, 4, lambda: land(site, 8, "late.csv")))
    site.command(*shlex.split(re.search("`ps-trainer (rollback .*)`", console)[1]))
    site.train()
    site.assert_each_row_trained_once()


@pytest.mark.parametrize("target", [WAIT, "passes.execution.training:Training.score_holdout"])
def test_held_out_rows_may_be_replaced_at_any_time(site, target):
    def replace(rows):
        (site.folder / "new").write_text(to_csv(draw(np.random.default_rng(0), rows)))
        os.replace(site.folder / "new", site.folder / "holdout.csv")

    site.settings |= {"holdout.path": "holdout.csv", "data.split_mb": 0.002}
    replace(300)
    site.write_days(1, 50)
    assert "holdout.path has changed" in site.train(Meanwhile(target, 3, lambda: replace(400)))
    assert [each["rows"] for each in site.passes("holdout")] == [300, 300, 400, 400]
    site.assert_each_row_trained_once()


@pytest.mark.parametrize("checkpoint_every", [1, 4])
def test_a_finished_job_trains_and_serves_a_late_file_when_it_is_run_again(site, checkpoint_every):
    site.settings |= {"passes.checkpoint_every": checkpoint_every, "passes.save_predictions": True}
    site.write_days(1, 100)
    site.train()
    before = site.records[-1].dump
    land(site, 0, "late.csv")
    assert "trained already" not in site.train()
    site.assert_each_row_trained_once()
    assert site.records[-1].dump != before and site.records[-1].dump.pass_ == before.pass_
    records = site.records
    assert "trained already" in site.train()
    assert site.records == records


def test_a_last_pass_whose_files_are_gone_is_not_trained_again(site):
    site.write_days(1, 100)
    site.train()
    (site.partition(3) / "part-0.csv").unlink()
    land(site, 0, "late.csv")
    assert "late.csv landed after pass 20240101/1, and no pass of this run is left" in site.train()
    site.write_days(2, 10)
    site.train()
    site.assert_each_row_trained_once()


def test_a_file_that_lands_too_late_between_two_runs_gets_a_warning(site):
    site.write_days(4, 10)
    site.train()
    land(site, 0, "late.csv")
    assert "late.csv landed or changed after pass 20240101/1" in site.train()


@pytest.mark.parametrize("place", ["other", "data"])
def test_a_second_data_set_is_refused_even_if_its_files_have_the_same_names_and_sizes(site, place):
    site.write_days(1, 50)
    site.train()
    records = site.records
    for path in site.files:
        reverse_rows(path)
    (site.folder / "data").rename(site.folder / place)
    site.settings["data.path"] = f"{place}/%Y%m%d/%H"
    for command in ("check", "train"):
        assert "was trained on other data" in site.command(command, site.write_config(), expect=2)
    assert site.records == records


def test_data_that_has_moved_goes_on_and_keeps_its_late_files(site):
    site.write_days(1, 50)
    site.train()
    land(site, 1, "late.csv")
    site.write_days(2, 50)
    (site.folder / "data").rename(site.folder / "moved")
    site.settings["data.path"] = "moved/%Y%m%d/%H"
    site.train()
    site.assert_each_row_trained_once()


def test_a_phase_within_the_jobs_path_takes_no_rows_from_the_first_and_counts_none_again(site):
    site.settings["train.phases"] = [{"name": "all"}, {"name": "inner", "path": "data/%Y%m%d/%H/inner"}]
    site.write_days(1, 50)
    for index in range(4):
        (site.partition(index) / "inner").mkdir()
        land(site, index, "inner/part.csv")
        (site.partition(index) / "inner/_SUCCESS").touch()
    site.train()
    assert [(each["all"]["rows"], each["inner"]["rows"]) for each in site.passes("phases")] == [(57, 7)] * 4
    site.assert_each_row_trained_once()
    site.settings["train.phases"].reverse()
    assert "train.phases[all].path: mixes rows" in site.train(expect=2)
