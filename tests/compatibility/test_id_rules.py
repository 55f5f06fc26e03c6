"""A new output reads ids by value, and an older one keeps the rule that it was trained with."""

import shutil
from pathlib import Path

import pytest

from ps_trainer import Predictor
from tests.data.reading import plain_id


def spell_items(columns):
    columns["item"] = [("True", "01234")[row % 2] for row in columns["row"]]


def scores_alike(output):
    rows = [{"price": 0.5, "user": 1, "tags": None, "item": item} for item in ("01234", 1234)]
    first, second = (Predictor(output).predict([row]) for row in rows)  # a row's place changes its rounding
    return bool(first == second)


def test_a_new_output_reads_ids_by_value(site):
    site.write_days(1, 40, edits=dict.fromkeys(range(4), spell_items))
    site.train()
    assert site.state()["item/id"].tolist() == [1, 1234]
    assert scores_alike(site.folder / "output")


@pytest.mark.parametrize("output", ["output", "warm"])
def test_an_older_output_keeps_its_rule_on_resume_and_in_a_warm_start(site, output):
    shutil.copytree(Path(__file__).parent / "format-2/built-in", site.folder, dirs_exist_ok=True)
    site.write_pass(4, 60, edit=spell_items)
    for index in range(5, 8):
        site.write_pass(index)
    warm = ["output=warm", "warm_start=output", "passes.days=20240102+1"]
    changes = warm if output == "warm" else ["passes.days=20240101+2"]
    console = site.command("train", "config.yaml", "embedding.max_keys=1000", *changes)
    assert "redefined" not in console and "loses its keys" not in console
    site.settings["output"] = output
    ids = set(site.state()["item/id"].tolist())
    assert {plain_id("True"), plain_id("01234")} <= ids and 1234 not in ids
    assert not scores_alike(site.folder / output)
