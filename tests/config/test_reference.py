"""The reference page and the editor's schema say what the settings do."""

import json
import re
from pathlib import Path

import pytest
import yaml
from jsonschema import Draft202012Validator

from docs import reference
from ps_trainer import Config
from ps_trainer.config.text import read_file
from ps_trainer.spec import PAIR_TABLE

ROOT = Path(__file__).parents[2]
SHORTHANDS = """
output: ${RUNS}/ctr
passes: {days: {20240101..20240107}, minutes: "${MINUTES}"}
data:
  path: data/%Y%m%d/%H
  label: click
  dense: I1..I13
  sparse: [user, 12, {name: item, dim: 4, optimizer: adam}, {name: tag, embedding: {optimizer: {lr: 1}}}]
model: fm
train: {strategy: half-async, optimizer: sgd, loss: [focal, {weight: 2}], freeze: deep.*}
stages: [{start: 20240102, path: live}]
guard:
"""


@pytest.fixture(scope="module")
def schema():
    document = json.loads(reference.editor_schema())
    Draft202012Validator.check_schema(document)
    return Draft202012Validator(document)


def test_the_page_and_the_schema_are_current():
    assert (ROOT / "docs/config.md").read_text("utf-8") == reference.page(), "run `make reference`"
    assert (ROOT / "docs/config.schema.json").read_text("utf-8") == reference.editor_schema()
    join_page = reference.page(reference.JoinConfig, reference.JOIN_INTRODUCTION)
    assert (ROOT / "docs/reference/join.md").read_text("utf-8") == join_page


def test_every_key_is_explained():
    assert not [line for line in reference.page().splitlines() if line.endswith("|  |")]


def test_the_example_on_the_page_is_valid():
    example = re.search(r"```yaml\n(.*?)```", reference.page(), re.DOTALL)[1]
    assert list(Config(**yaml.safe_load(example)).tables) == ["user", "item", PAIR_TABLE]


def test_the_schema_accepts_shorthands_full_configs_and_the_examples(schema, loaded):
    schema.validate(yaml.safe_load(SHORTHANDS))
    schema.validate(loaded().public())
    for path in ROOT.glob("configs/*.yaml"):
        schema.validate(read_file(path))


@pytest.mark.parametrize(
    ("right", "wrong"),
    [("dim: 4", "dims: 4"), ("dim: 4", "dim: 0"), ("sgd", "sdg"), ("  path: data/%Y%m%d/%H\n", "")],
)
def test_the_schema_refuses_mistakes(schema, right, wrong):
    assert not schema.is_valid(yaml.safe_load(SHORTHANDS.replace(right, wrong)))


def test_the_schema_requires_nothing_of_a_file_that_extends_another(schema):
    variant = {"passes": {"minutes": 1}, "data": {"partition_minutes": 1}}
    assert schema.is_valid(variant | {"extends": "base.yaml"})
    assert not schema.is_valid(variant | {"output": "out"})
    assert not schema.is_valid({"extends": ["one.yaml", "two.yaml"]})
