"""A config that extends another."""

from pathlib import Path

import pytest

from ps_trainer import UserError
from ps_trainer.config import load, parse_overrides
from ps_trainer.join.settings import load as load_join
from tests.config.conftest import SMALLEST


@pytest.fixture
def extended(tmp_path, monkeypatch):
    """Loads ideas/top.yaml, which extends shared/middle.yaml, which extends shared/first/base.yaml."""
    monkeypatch.chdir(tmp_path)

    def run(*overrides, base="", middle="", top="", first=SMALLEST):
        files = {
            "shared/first/base.yaml": first + base,
            "shared/middle.yaml": f"extends: first/base.yaml\n{middle}",
            "ideas/top.yaml": f"extends: ../shared/middle.yaml\n{top}",
        }
        for name, text in files.items():
            Path(name).parent.mkdir(parents=True, exist_ok=True)
            Path(name).write_text(text)
        return load("ideas/top.yaml", parse_overrides(overrides))

    return run


def test_groups_are_merged_lists_are_replaced_and_the_later_counts(extended):
    config = extended(
        "cluster.workers=5",
        base="seed: 1\ncluster: {workers: 3, servers: 2}\ntrain: {optimizer: {name: sgd, lr: 0.5}}",
        middle="seed: 2\ncluster: {workers: 4}\ndata: {sparse: [city]}",
        top="train: {optimizer: {lr: 0.1}}",
    )
    assert (config.seed, config.cluster.workers, config.cluster.servers) == (2, 5, 2)
    assert (config.train.optimizer.name, config.train.optimizer.lr) == ("sgd", 0.1)
    assert (list(config.tables), config.dataset.label_names) == (["city"], ("click",))


def test_a_name_takes_further_keys_but_replaces_a_whole_group(extended):
    config = extended(
        base="model: dcn_v2\ntrain: {optimizer: {name: sgd, lr: 0.5}}",
        middle="model: {args: {hidden: [8], layers: 2}}",
        top="model: {args: {hidden: [4]}}\ntrain: {optimizer: adam}",
    )
    assert (config.model.name, config.model.args) == ("dcn_v2", {"hidden": [4], "layers": 2})
    assert config.train.optimizer.lr != 0.5


def test_an_empty_group_changes_nothing_and_null_unsets_a_key(extended):
    config = extended(base="guard: {min_auc: 0.6}\nwarm_start: old", top="guard:\nwarm_start: null")
    assert (config.guard.min_auc, config.warm_start) == (0.6, None)


def test_a_shorthand_that_looks_like_a_group_is_replaced_whole(extended):
    config = extended(
        middle="passes: {days: {20240101..20240102}}\ndata: {sparse: {name: user, dim: 4}}",
        top="passes: {days: {20240105..20240106}}\ndata: {sparse: {name: item}}",
    )
    assert (config.passes.days, config.tables["item"].dim) == ("20240105..20240106", 9)


def test_a_relative_path_starts_at_the_file_that_holds_it(extended, tmp_path):
    config = extended(
        "data.sparse.1.init_from=mine.parquet",
        "stages.path=live/%Y%m%d/%H",
        base="model: net.py:Net\nstages: [{start: 20240102, path: other/%Y%m%d/%H}]",
        middle="data: {sparse: [{name: a, init_from: a.parquet}, {name: b, init_from: b.parquet}]}",
        top="output: out\nmodel: {args: {size: 1}}",
    )
    assert (config.output, config.model.name) == (
        f"{tmp_path}/ideas/out",
        f"{tmp_path}/shared/first/net.py:Net",
    )
    assert config.data.path == (f"{tmp_path}/shared/first/data/%Y%m%d/%H",)
    assert config.stages[0].path == (f"{tmp_path}/ideas/live/%Y%m%d/%H",)
    found = [each.init_from for each in config.data.sparse]
    assert found == [f"{tmp_path}/shared/a.parquet", f"{tmp_path}/ideas/mine.parquet"]


def test_each_mistake_names_the_file_that_holds_it(extended, tmp_path):
    with pytest.raises(UserError) as caught:
        extended(
            base="seed: -1\ntrain: {batch_size: x}\ncluster: {workers: 0}",
            middle="train: {strategi: sync}\ncluster: {workers: 2}",
            top="dump: {dtype: int8}\nextend: x",
        )
    assert {tuple(line.split(": ")[:2]) for line in str(caught.value).splitlines()} == {
        (f"{tmp_path}/shared/first/base.yaml", "seed"),
        (f"{tmp_path}/shared/first/base.yaml", "train.batch_size"),
        (f"{tmp_path}/shared/middle.yaml", "train.strategi"),
        ("ideas/top.yaml", "dump.dtype"),
        ("ideas/top.yaml", "extend"),
    }
    assert "did you mean extends?" in str(caught.value)


def test_a_variable_is_needed_only_if_its_key_is_not_replaced(extended):
    assert extended(base="seed: ${NO_SUCH_NAME}", top="seed: 3").seed == 3
    with pytest.raises(UserError, match=r"base\.yaml: seed: the environment variable NO_SUCH_NAME"):
        extended(base="seed: ${NO_SUCH_NAME}")


def test_an_override_or_a_variable_may_name_the_file(extended, tmp_path, monkeypatch):
    monkeypatch.setenv("SHARED", f"{tmp_path}/shared")
    assert extended("extends=${SHARED}/first/base.yaml", base="seed: 1", middle="seed: 2").seed == 1


@pytest.mark.parametrize(
    ("first", "message"),
    [
        (
            "extends: ../../ideas/top.yaml",
            r"base\.yaml: extends: leads in a circle \(ideas/top\.yaml extends ",
        ),
        ("extends: ./base.yaml", "leads in a circle"),
        ("extends: gone.yaml", r"base\.yaml: extends: \S*first/gone\.yaml does not exist"),
        ("extends: [a.yaml, b.yaml]", r"base\.yaml: extends: must be the path of one local file"),
        (
            "extends: s3://key:secret@bucket/a.yaml",
            r"must be the path of one local file, such as base\.yaml$",
        ),
        ("seed: 1\nseed: 2", r"base\.yaml line 2: "),
        ("seed: 1", r"ideas/top\.yaml: output: is required"),
    ],
)
def test_a_broken_chain_is_refused(extended, first, message):
    with pytest.raises(UserError, match=message):
        extended(first=first)


def test_the_config_of_join_may_extend_another(tmp_path):
    (tmp_path / "shared").mkdir()
    (tmp_path / "shared/base.yaml").write_text("""
        days: 20240101+
        impressions: {path: shown/%Y%m%d/%H, time: time}
        labels: [{name: click, path: clicks/%Y%m%d/%H, time: time, keys: [request], window: 10m}]
    """)
    (tmp_path / "events.yaml").write_text("extends: shared/base.yaml\nout: rows\nimpressions: {time: at}")
    config = load_join(tmp_path / "events.yaml")
    assert (config.out, config.impressions.time) == (f"{tmp_path}/rows", "at")
    assert config.impressions.path == f"{tmp_path}/shared/shown/%Y%m%d/%H"
    assert config.labels[0].path == f"{tmp_path}/shared/clicks/%Y%m%d/%H"
