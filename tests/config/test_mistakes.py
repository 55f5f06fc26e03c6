"""A wrong config gets a message with the key and the fix, and with no secret."""

import json

import pytest

from ps_trainer import Config
from ps_trainer.config import parse_overrides


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        (["cluster.wokers=4"], "cluster.wokers: unknown key; did you mean cluster.workers?"),
        (["batch_size=4"], "did you mean train.batch_size?"),
        (["Output=x"], "did you mean output?"),
        (["dump.zzz=1"], "the keys here are min_score, dtype"),
        (["data.sparse.0.dims=4"], "did you mean data.sparse[0].dim?"),
        (["data.sparse.0.dim=0"], "data.sparse[user].dim: is 0, but must be greater than or equal to 1"),
        (["data.sparse.0.embedding.max_keys=9"], "set embedding.max_keys instead"),
        (["data.sparse.5.dim=4"], '"5" is no position in a list of 2'),
        (["cluster.workers"], 'the override "cluster.workers" is not KEY=VALUE'),
        (["cluster.workers=many"], 'cluster.workers: is "many", but must be a whole number'),
        (["cluster.workers=yes"], "cluster.workers: must be a number"),
        (["data.label="], "data.label: is required"),
        (["guard.rate_band=[2]"], "guard.rate_band: has too few items"),
        (["data.label=no"], "data.label[0].name: is false, but must be text; put it in quotes"),
        (["train.strategy=asnyc"], "did you mean async?"),
        (["train.optimizer.lr=.inf"], "train.optimizer.lr: is inf, but must be a finite number"),
        (["train.optimizer.betas=[0.9, 1]"], "train.optimizer.betas[1]: is 1, but must be less than 1"),
        (["output=${NEVER_SET}"], "output: the environment variable NEVER_SET is not set"),
        (["output=${A:-b}"], "only a plain ${NAME}"),
        (["passes.minutes=7"], "passes.minutes: 7 does not divide a day"),
        (["passes.minutes=30"], "data.partition_minutes: 60 does not divide passes.minutes, 30"),
        (["passes.days=202401011330+1"], "passes.days: starts in the middle of a partition"),
        (["passes.timezone=new york"], "did you mean America/New_York?"),
        (["passes.timezone=../x"], "is not the name of a time zone"),
        (["stages=[{start: 20240103}, {start: 20240102/5}]"], "stages[1].start: 20240102/5 is not after"),
        (["stages=[{start: 20240103/25}]"], "count from 1 to 24"),
        (
            ["train.strategy=geo", "data.sparse.1.optimizer=ftrl"],
            'geo cannot train the table "item" with ftrl',
        ),
        (["train.strategy=geo", "train.accumulate=2"], "set train.push_num instead"),
        (["train.strategy=half-async", "train.accumulate=2"], "set train.merge_steps instead"),
        (["train.loss=[squared, focal]"], "train.loss: squared takes"),
        (["train.loss=squared", "guard.min_auc=0.6"], "guard.min_auc: needs labels of two classes"),
        (["train.loss=squared", "holdout={path: x, patience: 2}"], "use rmse"),
        (["guard.rate_band=[2, 0.5]"], "guard.rate_band: must be a lower and then a higher"),
        (["holdout.keep_best=true"], "set holdout.path"),
        (
            ["data.sparse=[{name: a, dim: 4}, {name: b, table: a, dim: 8}]"],
            'share the table "a" but differ in dim',
        ),
    ],
)
def test_a_mistake_is_one_line_with_the_key_and_the_fix(refused, overrides, expected):
    (line,) = refused(*overrides).splitlines()
    assert expected in line


def test_all_wrong_keys_are_reported_at_once(refused):
    assert len(refused("seed=-1", "train.batchsize=3", "passes.days=soon").splitlines()) == 3


@pytest.mark.parametrize(
    "more",
    [
        "storage_options: hunter22",
        "storage_options: {secret: hunter22",
        "storage_options:\n  secret: *hunter22",
        "storage_options:\n  secret: !hunter22",
        "storage_options:\n  secret: hunter22: x",
        "storage_option: {secret: hunter22}",
        "secret: hunter22",
        "seed: s3://me:hunter22@bucket/x",
        "seed: ${TOKEN}",
        "train:\n  strategy: ${TOKEN}",
        "stages:\n- start: ${TOKEN}",
    ],
)
def test_no_message_echoes_a_secret(refused, monkeypatch, more):
    monkeypatch.setenv("TOKEN", "hunter22")
    assert "hunter22" not in refused(more=more)


def test_the_public_form_is_a_valid_config_without_secrets(loaded):
    config = loaded(
        "output=s3://me:hunter22@bucket/run",
        "data.path=https://host/%Y%m%d%H?token=hunter22",
        "storage_options.secret=hunter22",
        "data.storage_options.secret=hunter22",
    )
    assert "hunter22" not in json.dumps(config.public())
    assert Config(**config.public()).output == "s3://bucket/run"


def test_an_ipv6_address_needs_quotes_in_a_file_but_not_in_an_override(refused):
    assert "put an IPv6 address in quotes" in refused(more="cluster:\n  address: [fd00::1]:29400\n")
    assert parse_overrides(["cluster.address=[::1]:29400"]) == {"cluster.address": "[::1]:29400"}
