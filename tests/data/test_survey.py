"""What `check` advises about a sample of the data."""

import random

import pytest

from ps_trainer.data.files import list_named
from ps_trainer.data.splits import cut
from ps_trainer.data.survey import Survey
from tests.data.reading import settings


def warnings(folder, cell, **keys):
    draws, data = random.Random(1), settings(sparse=[{"name": "history", **keys}])
    rows = "".join(f"{draws.randint(0, 1)},{cell(draws)}\n" for _ in range(300))
    (folder / "rows").write_text("y,history\n" + rows)
    survey = Survey(data)
    survey.read(cut(list_named(str(folder / "rows"), data), data))
    return list(survey.warnings())


def history(draws):
    return "|".join(f"i{draws.randrange(500)}" for _ in range(3))


@pytest.mark.parametrize("keys", [{}, {"brackets": True}, {"sequence": 5}])
def test_a_list_that_is_read_as_one_id_gets_its_separator_named(tmp_path, keys):
    (warning,) = warnings(tmp_path, history, **keys)
    assert '`separator: "|"`' in warning and "data.keep" not in warning


def test_other_features_get_no_such_advice(tmp_path):
    assert not warnings(tmp_path, history, separator="|")
    assert not warnings(tmp_path, lambda draws: draws.choice(["New York", "Los Angeles"]))
    (warning,) = warnings(tmp_path, lambda draws: f"r{draws.getrandbits(40)}")
    assert "data.keep" in warning
