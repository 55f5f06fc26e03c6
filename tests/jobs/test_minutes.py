"""Passes of one minute, under the default settings."""

import os

import numpy as np
import pytest

from ps_trainer import Predictor
from ps_trainer.store.snapshot import read_chain, read_manifest
from tests.jobs.harness import draw, to_csv


@pytest.fixture
def site(site):
    site.settings |= {"passes.minutes": 1, "data.partition_minutes": 1, "data.path": "data/%Y%m%d/%H%M"}
    site.settings |= {"model.name": "lr", "cluster.workers": 1}
    return site


def write_minute(site, minute, name=None):
    """The marker, and three rows if the file has a name."""
    folder = site.folder / f"data/20240101/{minute // 60:02}{minute % 60:02}"
    folder.mkdir(parents=True, exist_ok=True)
    if name:
        site.files[folder / name] = columns = draw(np.random.default_rng(len(site.files)), 3)
        (folder / name).write_text(to_csv(columns))
        os.utime(folder / name, (1, 1))  # a fresh late file would be watched for some seconds
    (folder / "_SUCCESS").touch()


def test_saves_stay_short_and_a_resume_still_knows_every_file(site):
    for minute in range(140):
        write_minute(site, minute, "part.csv" if minute % 10 == 0 else None)
    site.settings["passes.days"] = "20240101..202401010210"
    site.train()
    last = site.records[-1]
    assert len(site.records) == 130
    assert sorted({each.checkpoint.pass_.number for each in site.records[9:]}) == list(range(10, 131, 10))
    assert len(read_chain(site.output, last.dump)) == 10
    assert len(read_manifest(site.output, last.checkpoint).state["partitions"]) == 100
    assert Predictor(site.output.url, at="20240101/1").predict(draw(np.random.default_rng(0), 2)).shape == (
        2,
    )

    write_minute(site, 0, "late.csv")
    site.settings["passes.days"] = "20240101..202401010220"
    site.train()
    site.assert_each_row_trained_once()
