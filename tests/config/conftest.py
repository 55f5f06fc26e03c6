"""A smallest valid config, to which a test adds what it is about."""

import pytest

from ps_trainer.config import load, parse_overrides
from ps_trainer.errors import UserError

SMALLEST = """\
output: out
passes:
  days: 20240101+7
data:
  path: data/%Y%m%d/%H
  label: click
  sparse: [user, item]
"""


@pytest.fixture
def loaded(tmp_path):
    """Loads the smallest config, with more YAML after it and with command-line overrides."""

    def run(*overrides, more="", folder=tmp_path):
        folder.mkdir(exist_ok=True)
        (folder / "job.yaml").write_text(SMALLEST + more)
        return load(folder / "job.yaml", parse_overrides(overrides))

    return run


@pytest.fixture
def refused(loaded):
    """The message with which `loaded` fails."""

    def run(*overrides, more=""):
        with pytest.raises(UserError) as caught:
            loaded(*overrides, more=more)
        return str(caught.value)

    return run
