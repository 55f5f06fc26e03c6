"""Outputs that earlier versions wrote, beside what those versions made of them. They are never rewritten."""

import csv
import json
import re
import shutil
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
import safetensors.numpy
from pydantic import ValidationError

from ps_trainer import Config, Predictor
from ps_trainer.store import record, upgrade
from ps_trainer.store.snapshot import read_manifest
from tests.compatibility.make_fixture import warm_start

FORMATS = sorted(Path(__file__).parent.glob("format-*"))
FIXTURES = [fixture for folder in FORMATS for fixture in sorted(folder.iterdir())]


def name_of(fixture):
    return f"{fixture.parent.name}-{fixture.name}"


@pytest.fixture(params=FIXTURES, ids=name_of)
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


def test_ids_are_erased_from_a_stored_output_and_the_others_stay(site, expected):
    header, first, *others = (site.folder / "expected-items.csv").read_text().splitlines()
    (site.folder / "ids.txt").write_text(first.partition(",")[0])
    assert "Ids that had a key: 1." in site.command("erase", "output", "--feature", "item", "ids.txt")
    assert "is intact" in site.command("verify", "output") and Predictor(site.folder / "output").dump
    site.command("export", "output", "--feature", "item", "--out", "items.csv")
    assert (site.folder / "items.csv").read_text().splitlines() == [header, *others]


def test_a_stored_retrieval_model_gives_the_vectors_that_it_gave(site):
    shutil.copytree(FORMATS[1] / "two-towers", site.folder, dirs_exist_ok=True)
    site.command("embed", "output", site.partition(3), "--tower", "result", "--out", "vectors.csv")
    found, expected = (
        [
            np.array(row["embedding"].split(), float)
            for row in csv.DictReader((site.folder / name).read_text().splitlines())
        ]
        for name in ("vectors.csv", "expected-vectors.csv")
    )
    np.testing.assert_allclose(found, expected, atol=1e-5)


def old_defaults(site):
    """The changelog's steps for a job that is to go on exactly as it did."""
    steps = ["data.shuffle=false", "train.rehearse=false", "train.average_steps=1", "embedding.pairs=[]"]
    steps.append("train.optimizer.lr=0.001")
    version = int(re.search(rb'"version":(\d+)', (site.folder / "output/donefile.txt").read_bytes())[1])
    if version > 1:
        return steps if version == 2 else []
    return [
        *steps,
        "embedding.stats=[]",
        "embedding.optimizer.lr=0.15",
        "embedding.optimizer.initial_sum=0.3",
    ]


def resume(site, expected, *overrides):
    """Returns the scores of a predictor that has followed the output from before."""
    predictor = Predictor(site.folder / "output")
    console = site.command("train", "config.yaml", *overrides)
    assert "resuming" in console and "start fresh" not in console
    assert site.passes("rows") == expected.get("rows_after_resuming", [70] * 4)
    assert site.state()["item/shows"].tolist() == expected["shows_after_resuming"]
    assert predictor.refresh()
    return predictor.predict(site.partition(3))


def test_a_stored_output_resumes_as_it_would_have(site, expected):
    scores = resume(site, expected, *old_defaults(site))
    assert site.passes("lr_factor") == expected.get("lr_factors_after_resuming", [1] * 4)
    # Another CPU rounds otherwise, and Adam's first steps magnify that.
    np.testing.assert_allclose(scores, expected["scores_after_resuming"], atol=5e-3, rtol=1e-3)


@pytest.mark.parametrize("expected", sorted(FORMATS[0].iterdir()), ids=lambda path: path.name, indirect=True)
def test_an_output_from_before_stats_takes_them_up_with_its_config_unchanged(site, expected):
    scores = resume(site, expected, "data.shuffle=false")  # admission depends on the order of the rows
    np.testing.assert_allclose(scores, expected["scores_after_resuming"], atol=0.1)
    assert site.state()["item/stats"].any()


@pytest.mark.parametrize("minutes", [360, 10])  # with short passes, the default half-lives change too
def test_an_output_takes_up_the_new_ways_of_learning_with_no_jump_in_its_scores(site, minutes):
    shutil.copytree(FORMATS[1] / "built-in", site.folder, dirs_exist_ok=True)
    site.command("rollback", "output", "--to", site.records[-1].checkpoint.pass_)
    before, rows = Predictor(site.folder / "output"), site.folder / "rows.csv"
    shutil.copy(next(site.partition(3).glob("*.csv")), rows)
    settings = f"passes.minutes={minutes}", f"data.partition_minutes={minutes}", "data.path=later/%Y%m%d%H%M"
    (folder := site.folder / "later/202401020000").mkdir(parents=True)
    shutil.copy(rows, folder)
    (folder / "_SUCCESS").touch()
    days = f"passes.days=20240102..20240102{minutes // 60:02}{minutes % 60:02}"
    console = site.command("train", "config.yaml", *settings, days, "passes.save_predictions=true")
    assert "start fresh" not in console and "nothing is published" not in console
    spec = read_manifest(site.output, site.records[-1].dump).spec
    assert spec.ages and spec.pairs and spec.stats[0] == max(2, 30 / minutes)
    scored = pq.read_table(site.folder / "output/predictions/20240102")["score"]
    np.testing.assert_allclose(np.sort(scored), np.sort(before.predict(rows)), atol=1e-5)


def test_a_warm_start_from_a_stored_output_takes_over_all_weights(site, expected):
    """Format 2 aged the stats in that job's empty pass, so its own scores after it are no reference."""
    scores = warm_start(site)
    if (checkpoint := site.records[-1].checkpoint).pass_ == site.records[-1].dump.pass_:
        np.testing.assert_allclose(scores, expected["scores"], atol=1e-5)
    site.command("rollback", "output", "--to", checkpoint.pass_)
    np.testing.assert_allclose(
        scores, Predictor(site.folder / "output").predict(site.partition(3)), atol=1e-6
    )


def with_removed_key(settings):
    """The settings as a release would have stored them that had one more key in every section."""
    if isinstance(settings, list):
        return list(map(with_removed_key, settings))
    if not isinstance(settings, dict):
        return settings
    own = {key: value if key == "args" else with_removed_key(value) for key, value in settings.items()}
    return own | {"removed_key": 1}


@pytest.mark.parametrize("expected", [each / "rolled-back" for each in FORMATS], ids=name_of, indirect=True)
def test_a_config_key_can_be_removed_with_no_effect_on_stored_outputs(site, expected, monkeypatch):
    upgrade_manifest, versions = upgrade.manifest, set()
    first_line = (site.folder / "output/donefile.txt").read_bytes().splitlines()[0]

    def as_if_written_with_the_key(stored):
        key = "config" if "config" in stored else "settings"
        if stored[key]:
            stored[key] = with_removed_key(stored[key])
            versions.add(stored["version"])
            with pytest.raises(ValidationError, match="removed_key"):
                Config.model_validate(stored[key])
        return upgrade_manifest(stored)

    monkeypatch.setattr(upgrade, "manifest", as_if_written_with_the_key)
    test_a_stored_output_verifies_predicts_and_exports(site, expected)
    resume(site, expected)
    site.command("rollback", "output", "--to", "20240101/4")
    assert "is intact" in site.command("verify", "output")
    site.command("compare", "output", "output")
    warm_start(site)
    assert len(versions) == 1 + (b'"version":3' not in first_line)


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
    config, state = checkpoints[-1].get("config") or checkpoints[-1]["settings"], checkpoints[-1]["state"]
    base_files, files = ({file["name"] for file in each["files"]} for each in (dumps[0], checkpoints[-1]))
    has_model_file = ".py:" in config["model"]["name"]
    rollbacks = [each for each in records if each["kind"] == "rollback"]
    found = {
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
    if last["version"] >= 2:
        progress = state.get("unfinished") or state.get("progress") or {}
        found |= {
            "stats": "stats" in keys,
            "16-bit tables": config["embedding"].get("dtype") == "float16",
            "a checkpoint in a later phase": progress.get("later_phases") or progress.get("later"),
            "labels of several kinds": any(
                isinstance(label, dict) and label["given"] for label in config["data"]["label"]
            ),
            "two towers": config["model"]["name"] == "two_tower",
            "collective": config["train"]["strategy"] == "collective",
            "a chain of deltas": len(dumps) > 2,
        }
    if last["version"] >= 3:
        found |= {
            "pairs": dumps[-1]["spec"]["pairs"],
            "rows for rehearsal": "recent.safetensors" in files,
            "an added column": "added.safetensors" in files,
            "an erasure": last["kind"] == "erase",
        }
    return found


@pytest.mark.parametrize("folder", FORMATS, ids=lambda path: path.name)
def test_the_fixtures_of_a_format_cover_each_kind_of_stored_thing_and_are_small(folder):
    found = [traits(fixture / "output") for fixture in folder.iterdir()]
    assert [trait for trait in found[0] if not any(each[trait] for each in found)] == []
    assert sum(path.stat().st_size for path in folder.rglob("*") if path.is_file()) < 4_500_000


@pytest.mark.parametrize("fixture", FIXTURES, ids=name_of)
def test_records_are_written_as_they_always_were(fixture):
    """Other programs read the donefile. Only its version, and so its checksum, may differ."""
    lines = (fixture / "output/donefile.txt").read_bytes().splitlines()
    written = [record.format_line(record.parse_line(line), "/srv/ctr/output") for line in lines]
    plain = partial(re.sub, rb'"version":\d+|\w+$', b"")
    assert list(map(plain, written)) == list(map(plain, lines))
