"""A log that comes in pieces, through `partition`, `init` and `train` with what these choose by default."""

import os
import shutil
from datetime import datetime, timedelta

import numpy as np
import pytest

from tests.jobs import faults
from tests.jobs.harness import draw, to_csv
from tests.jobs.in_process import run_command

FEATURES = "data.sparse=[user,item,{name: tags, separator: '|'}]", "data.dense=[price]"


def write_log(rows, hours, rng):
    minutes = np.sort(rng.integers(0, 60 * hours, rows)).tolist()
    times = [datetime(2024, 1, 1) + timedelta(minutes=each) for each in minutes]
    return draw(rng, rows) | {"time": times}


def deliver(site, log, rows, *options):
    """Cuts these rows of the log, and writes the config anew. The site then expects all rows so far."""
    (site.folder / "piece.csv").write_text(
        to_csv({name: [each[at] for at in rows] for name, each in log.items()})
    )
    site.command("partition", "piece.csv", "--time-column", "time", "--out", "clicks", *options)
    for path in site.folder.glob("clicks/*/*/part-*"):
        os.utime(path, (1, 1))  # a fresh late file is watched for some seconds
    (site.folder / "job.yaml").write_text(site.command("init", "clicks", "--label", "click"))
    site.settings["output"] = "runs/clicks"
    site.files |= {at: {name: [each[at]] for name, each in log.items()} for at in rows}


def test_a_log_that_ends_at_noon_is_extended_by_later_cuts(site):
    log = write_log(480, 24, np.random.default_rng(0))
    for rows in (240, 243, 480):
        deliver(site, log, range(rows))
        site.command("train", "job.yaml", *FEATURES)
        assert site.records[-1].through.number == log["time"][rows - 1].hour + 1
        site.assert_each_row_trained_once()


def test_another_log_that_is_cut_into_the_same_folder_does_not_continue_the_model(site):
    deliver(site, write_log(100, 2, np.random.default_rng(0)), range(100))
    site.command("train", "job.yaml", *FEATURES)
    shutil.rmtree(site.folder / "clicks")
    deliver(site, write_log(200, 4, np.random.default_rng(1)), range(200))
    assert "was trained on other data" in site.command("train", "job.yaml", *FEATURES, expect=2)


@pytest.mark.parametrize("seed", range(2))
def test_every_row_is_trained_once_however_the_log_is_delivered(site, seed):
    rng = np.random.default_rng(seed)
    log = write_log(600, 60, rng)
    # Most rows come with their neighbours in time, and a fifth with any piece.
    pieces = np.searchsorted(np.sort(rng.integers(100, 500, 4)), np.arange(600))
    pieces = np.where(rng.random(600) < 0.2, rng.integers(0, 5, 600), pieces)
    stops = 0
    for piece in [0, *(1 + rng.permutation(4))]:
        again = [row for row in site.files if rng.random() < 0.3]
        rows = rng.permutation([*np.flatnonzero(pieces == piece), *again]).tolist()
        deliver(site, log, rows, "--minutes", "360")
        stop = site.fault(faults.APPLY, int(rng.integers(1, 4)), action=faults.ask_to_stop)
        run_command(["train", "job.yaml", *FEATURES], site.folder, [faults.skip_tracing, stop])
        stops += stop.fired
        if rng.random() < 0.5:
            site.command("train", "job.yaml", *FEATURES)
    site.command("train", "job.yaml", *FEATURES)
    late_files = sum(map(len, site.passes("late_files")))
    assert len(site.files) == 600 and stops and late_files
    site.assert_each_row_trained_once()
