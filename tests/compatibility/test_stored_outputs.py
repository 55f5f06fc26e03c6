"""Outputs that earlier versions wrote. They are never rewritten."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from ps_trainer import Predictor

FIXTURES = sorted(Path(__file__).parent.glob("format-*/*"))


@pytest.mark.parametrize("fixture", FIXTURES, ids=lambda path: f"{path.parent.name}-{path.name}")
def test_a_stored_output_verifies_serves_and_resumes(site, fixture):
    shutil.copytree(fixture, site.folder, dirs_exist_ok=True)
    expected, output = json.loads((fixture / "expected.json").read_text()), site.folder / "output"
    site.command("verify", "output")
    predictor = Predictor(output)
    np.testing.assert_allclose(predictor.predict(site.partition(3)), expected["scores"], atol=1e-5)

    assert "resuming" in site.command("train", "config.yaml")
    assert site.passes("rows") == [70] * 4
    assert site.state()["item/shows"].tolist() == expected["shows_after_resuming"]
    assert predictor.refresh()
    # Another CPU rounds otherwise, and Adam's first steps magnify that.
    np.testing.assert_allclose(
        predictor.predict(site.partition(3)), expected["scores_after_resuming"], atol=5e-3
    )


def test_there_is_a_fixture_of_the_present_format():
    from ps_trainer.store import record, snapshot

    assert f"format-{max(record.VERSION, snapshot.VERSION)}" in {path.parent.name for path in FIXTURES}
