"""Outputs that earlier versions wrote, beside what those versions made of them. They are never rewritten."""

import json
import shutil
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

from ps_trainer import Predictor
from ps_trainer.store import record, snapshot
from ps_trainer.store.donefile import Donefile
from ps_trainer.store.output import Output
from tests.compatibility.make_fixture import warm_start
from tests.jobs import faults

FORMATS = sorted(Path(__file__).parent.glob("format-*"))
FIXTURES = [fixture for folder in FORMATS for fixture in sorted(folder.iterdir())]


@pytest.fixture(params=FIXTURES, ids=lambda path: f"{path.parent.name}-{path.name}")
def expected(request, site):
    """Copies a fixture into the site."""
    shutil.copytree(request.param, site.folder, dirs_exist_ok=True)
    return json.loads((site.folder / "expected.json").read_text())


def test_a_stored_output_verifies_predicts_and_exports(site, expected):
    assert "is intact" in site.command("verify", "output")
    scores = Predictor(site.folder / "output").predict(site.partition(3))
    np.testing.assert_allclose(scores, expected["scores"], atol=1e-5)
    site.command("export", "output", "--feature", "item", "--out", "items.csv")
    assert (site.folder / "items.csv").read_text() == (site.folder / "expected-items.csv").read_text()


def pin_the_plan(pin):
    """A provisional checkpoint pins its pass's files by path and time, both of which a copy changes."""
    faults.wrap("passes.inputs.plan:Plan.digest", lambda *_: pin)


def test_a_stored_output_resumes(site, expected):
    predictor, before = Predictor(site.folder / "output"), site.records
    place, patches = "after", []
    if provisional := before[-1].provisional:
        pin = snapshot.read_manifest(site.output, provisional).state["unfinished"]["pin"]
        place, patches = "within", [partial(pin_the_plan, pin)]
    assert f"resuming {place} pass" in site.launch("train", "config.yaml", patches=patches).wait()
    assert {each.kind for each in site.records[len(before) :]} <= {"pass", "provisional"}  # none given up
    assert site.passes("rows") == expected.get("rows_after_resuming", [70] * 4)
    assert site.passes("lr_factor") == expected.get("lr_factors_after_resuming", [1] * 4)
    assert site.state()["item/shows"].tolist() == expected["shows_after_resuming"]
    assert predictor.refresh()
    # Another CPU rounds otherwise, and Adam's first steps magnify that.
    np.testing.assert_allclose(
        predictor.predict(site.partition(3)), expected["scores_after_resuming"], atol=5e-3
    )


def test_a_warm_start_from_a_stored_output_takes_over_all_weights(site, expected):
    # Without stats the scores stay. With them, the counts have aged by a pass.
    np.testing.assert_allclose(
        warm_start(site), expected.get("scores_after_a_warm_start", expected["scores"]), atol=1e-5
    )


def traits(output):
    """What an output's last record depends on. Read without the product, which is what is being tested."""
    lines = (output / "donefile.txt").read_text().splitlines()
    records = [json.loads(line.split("\t")[5]) for line in lines]
    last = records[-1]

    def chain(ref):
        manifest = json.loads((output / ref["path"] / "manifest.json").read_text())
        return [*(chain(manifest["parent"]) if manifest["parent"] else []), manifest]

    dumps, checkpoints = chain(last["dump"]), chain(last["provisional"] or last["checkpoint"])
    keys = safetensors.numpy.load_file(next((output / last["dump"]["path"]).glob("keys-*")))
    config, base_files = dumps[-1]["config"], {file["name"] for file in dumps[0]["files"]}
    has_model_file = ".py:" in config["model"]["name"]
    rollbacks = [each for each in records if each["kind"] == "rollback"]
    return {
        "a chain of increments": len(checkpoints) > 2,
        "a delta": len(dumps) > 1,
        "deleted keys": any(file["role"] == "deleted" for each in checkpoints for file in each["files"]),
        "float16": keys["weights"].dtype == np.float16,
        "a provisional checkpoint": last["provisional"],
        "a best checkpoint": last["best"],
        "a rollback by hand": any(not each["rollbacks"] for each in rollbacks) and last["skips"],
        "a rollback by the guard": any(each["rollbacks"] for each in rollbacks) and last["skips"],
        "two labels": len(config["data"]["label"]) == 2,
        "a model file with a program": has_model_file and "program.json" in base_files,
        "a model file that is served from its source": has_model_file and "program.json" not in base_files,
    }


@pytest.mark.parametrize("folder", FORMATS, ids=lambda path: path.name)
def test_the_fixtures_of_a_format_cover_each_kind_of_stored_thing_and_are_small(folder):
    found = [traits(fixture / "output") for fixture in folder.iterdir()]
    assert [trait for trait in found[0] if not any(each[trait] for each in found)] == []
    assert sum(path.stat().st_size for path in folder.rglob("*") if path.is_file()) < 2_000_000


def test_records_and_manifests_are_written_byte_for_byte_as_in_the_present_formats_fixtures(tmp_path):
    for fixture in Path(__file__).with_name(f"format-{record.VERSION}").iterdir():
        stored, copy = Output(fixture / "output"), Output(tmp_path / fixture.name)
        records = list(Donefile(stored).newest_first())[::-1]
        lines = [record.format_line(each, "/srv/ctr/output") for each in records]
        assert lines == stored.read("donefile.txt").splitlines()
        for ref in set(records[-1].refs):
            assert snapshot.write_manifest(copy, snapshot.read_manifest(stored, ref)) == ref  # same digest
