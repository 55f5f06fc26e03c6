"""A column is added to a model that callers already use."""

import numpy as np
import pytest

from ps_trainer.store.snapshot import ADDED, read_arrays, read_manifest
from tests.jobs.harness import Site

COUNTRY = {"name": "country", "type": "number"}


def add_columns(columns):
    """A fifth of the rows are from country 7 and click far more. They come last in their file."""
    rows = len(columns["row"])
    rng, is_keen = np.random.default_rng(columns["row"][0]), np.arange(rows) >= 0.8 * rows
    age = rng.normal(50, 10, rows).round()
    logit = 3 * is_keen + 1.5 * np.sin(np.array(columns["item"]) * 3.0) + (age - 50) / 15 - 2
    columns["click"] = (rng.random(rows) < 1 / (1 + np.exp(-logit))).astype(int).tolist()
    columns["country"], columns["age"] = np.where(is_keen, 7, 3).tolist(), age.tolist()


@pytest.fixture(scope="module")
def grown(tmp_path_factory):
    """A day without the columns, and two with them, of which the last pass is empty."""
    site = Site(tmp_path_factory.mktemp("added"), traces=False)
    site.settings |= {"train.strategy": "sync", "train.batch_size": 128, "retention.checkpoints": 20}
    site.settings["retention.dumps"] = 20
    site.write_pass(11)
    site.write_days(3, 2000, edits=dict.fromkeys(range(12), add_columns))
    site.settings["passes.days"] = "20240101+1"
    site.train()
    site.settings["data.sparse"] += [COUNTRY, {"name": "pair", "cross": ["item", "country"]}]
    site.settings["passes.days"] = "20240101+2"
    site.train()
    site.settings |= {"data.dense": ["age", "price"], "passes.days": "20240101+3"}
    site.train()
    return site


def stored(site, ref):
    manifest = read_manifest(site.output, ref)
    samples = [read_arrays(site.output, manifest, info) for info in manifest.files if info.role == ADDED]
    return manifest.spec.data.added, samples


def test_snapshots_name_the_added_columns_and_hold_a_fair_sample_of_them(grown):
    dumps = {str(record.dump.pass_): record.dump for record in grown.records}
    assert stored(grown, dumps["20240101/4"]) == ((), [])
    assert stored(grown, dumps["20240102/1"])[0] == ("country",)
    added, (sample,) = stored(grown, dumps["20240103/4"])
    assert added == ("age", "country") and sample["dense"].shape == (512, 1)
    assert np.mean(sample["ids"][::2] == 7) == pytest.approx(0.2, abs=0.05)
    assert sample["dense"].mean() == pytest.approx(50, abs=2)
