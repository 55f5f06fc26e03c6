"""Files, overrides, the environment and paths."""

import pytest
import yaml

from ps_trainer import Config, UserError
from ps_trainer.config import load


def test_only_five_keys_are_required(loaded):
    config = loaded()
    assert (config.passes.minutes, config.dataset.label_names, config.train.strategy) == (
        60,
        ("click",),
        "async",
    )


def test_overrides_are_read_as_yaml_and_the_later_counts(loaded):
    config = loaded(
        "cluster.workers=3", "data.ready_marker=null", "model.args.hidden=[8, 4]", "cluster.workers=4"
    )
    assert (config.cluster.workers, config.data.ready_marker) == (4, None)
    assert config.model.args == {"hidden": [8, 4]}


def test_overrides_reach_into_shorthands_and_lists(loaded):
    more = "train: {optimizer: sgd, loss: focal}\nstages: [{start: 20240102}]"
    config = loaded(
        "train.optimizer.lr=1e-2",
        "train.loss.gamma=1",
        "stages[0].dense_lr=3",
        "data.sparse.1.dim=4",
        more=more,
    )
    assert (config.train.optimizer.name, config.train.optimizer.lr) == ("sgd", 0.01)
    assert (config.train.loss[0].name, config.train.loss[0].gamma) == ("focal", 1)
    assert (config.stages[0].dense_lr, config.tables["item"].dim, config.tables["user"].dim) == (3, 4, 9)


def test_an_override_leaves_the_other_end_of_an_alias_alone(loaded):
    more = "train: {optimizer: &both {name: adam, lr: 0.5}}\nembedding: {optimizer: *both}"
    config = loaded("train.optimizer.lr=0.1", more=more)
    assert (config.train.optimizer.lr, config.embedding.optimizer.lr) == (0.1, 0.5)


def test_an_override_may_start_with_what_yaml_reserves(loaded, tmp_path):
    config = loaded("data.path=%Y%m%d/hour=%H", "train.freeze=*.bias")
    assert (config.data.path, config.train.freeze) == ((f"{tmp_path}/%Y%m%d/hour=%H",), ("*.bias",))


def test_numbers_and_names_are_read_as_they_were_meant(loaded):
    more = "model: {args: {drop: 1e-3, code: 007, at: 12:30, bias: no}}\nembedding: {max_keys: 1e6}"
    config = loaded("data.sparse=[007, 010, 12, 1_2, 12e45678]", "seed=010", more=more)
    assert config.model.args == {"drop": 0.001, "code": "007", "at": "12:30", "bias": False}
    assert [each.table_name for each in config.data.sparse] == ["007", "010", "12", "1_2", "12e45678"]
    assert (config.embedding.max_keys, config.seed) == (1_000_000, 10)


def test_one_item_a_name_or_nothing_stands_for_a_list_or_a_group(loaded):
    train = "train: {strategy: half-async, optimizer: sgd, loss: focal, freeze: deep.*}"
    more = f"{train}\nmodel: fm\nguard:\nstages:"
    config = loaded(more=more)
    assert (config.train.strategy, config.train.optimizer.name) == ("half_async", "sgd")
    assert (config.train.loss[0].name, config.train.freeze, config.model.name) == ("focal", ("deep.*",), "fm")
    assert (config.guard.action, config.stages) == ("hold", ())


def test_python_takes_what_plain_pyyaml_makes_of_a_file():
    text = """
    output: /out
    passes: {days: {20240101..20240102}}
    data: {path: /data, label: y, dense: x}
    train: {optimizer: {lr: 1e-3}}
    stages: {start: 2024-01-02, path: /live}
    """
    config = Config(**yaml.safe_load(text))
    assert (config.passes.days, config.train.optimizer.lr) == ("20240101..20240102", 0.001)
    assert (config.stages[0].start, config.stages[0].path) == ("2024-01-02", ("/live",))


def test_the_environment_is_read_as_text_and_reaches_no_shell(loaded, monkeypatch, tmp_path):
    monkeypatch.setenv("RUN", "a: [b] $(touch x) ${RUN}")
    monkeypatch.setenv("COUNT", "5")
    config = loaded(
        "output=runs/${RUN}", "cluster.workers=${COUNT}", "model.args.n=${COUNT}", "data.label=$${X}"
    )
    assert config.output == f"{tmp_path}/runs/a: [b] $(touch x) ${{RUN}}"
    assert (config.cluster.workers, config.model.args, config.dataset.label_names) == (5, {"n": 5}, ("${X}",))
    assert load(config) == config


def test_an_overridden_key_needs_no_variable(loaded):
    assert loaded("seed=3", more="seed: ${NEVER_SET}").seed == 3


def test_relative_paths_start_at_the_config_and_its_percent_sign_stays_text(loaded, tmp_path):
    folder = tmp_path / "100%d"
    more = "warm_start: ../old\nholdout: {path: held}\nstages: [{start: 20240102, path: live/%H}]"
    config = loaded("model.name=net.py:Net", "data.reader=io/read.py:rows", more=more, folder=folder)
    assert (config.output, config.warm_start) == (f"{folder}/out", f"{tmp_path}/old")
    assert (config.model.name, config.data.reader) == (f"{folder}/net.py:Net", f"{folder}/io/read.py:rows")
    assert config.holdout.path == f"{folder}/held"
    assert config.data.path == (f"{tmp_path}/100%%d/data/%Y%m%d/%H",)
    assert config.stages[0].path == (f"{tmp_path}/100%%d/live/%H",)
    assert load(config) == config


def test_a_command_finds_its_script_beside_the_config(loaded, tmp_path):
    for name in "parse.py", "python":
        (tmp_path / name).touch()
    config = loaded("data.command=[python, parse.py, ., s/a/b/]")
    assert config.data.command == ("python", f"{tmp_path}/parse.py", ".", "s/a/b/")


def test_urls_modules_and_the_home_folder_are_not_anchored(loaded, monkeypatch):
    monkeypatch.setenv("HOME", "/home/a%d")
    config = loaded(
        "output=s3://bucket/run", "model.name=my.nets:Net", "data.path=~/logs/%H", "warm_start=~/old"
    )
    assert (config.output, config.model.name) == ("s3://bucket/run", "my.nets:Net")
    assert (config.data.path, config.warm_start) == (("/home/a%%d/logs/%H",), "/home/a%d/old")


def test_a_config_takes_overrides_and_comes_back_from_json(loaded):
    config = load(loaded("data.sparse.0.dim=4", more="stages: [{start: 20240102/3}]"), {"cluster.workers": 7})
    assert config.cluster.workers == 7
    assert Config.model_validate_json(config.model_dump_json()) == config


def test_no_break_spaces_and_capitals_from_a_web_page_do_no_harm(loaded):
    assert loaded(more="train:\n\xa0\xa0strategy:\xa0SYNC").train.strategy == "sync"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_from_windows_gives_the_same_config(loaded, tmp_path, encoding):
    clean, path = loaded(), tmp_path / "job.yaml"
    path.write_bytes(path.read_text().replace("\n", "\r\n").encode(encoding))
    assert load(path) == clean


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (None, "cannot read the config (No such file or directory)"),
        (b"", "holds no settings"),
        (b"a,b\n1,2\n", "holds no settings"),
        (b"seed: 1\noutput: caf\xe9\n", "line 2: is not UTF-8"),
        (b"data:\n\tlabel: y\n", "indent with spaces"),
        (b"data:\n  path: %Y/%H\n", "in quotes"),
        (b"data: {path: ${ROOT}/%H}\n", "put a value with ${NAME} in quotes"),
        (b"seed: 1\nseed: 2\n", 'line 2: the key "seed" was already set on line 1'),
        (b"seed: !!python/object/apply:os.getpid []\n", "could not determine a constructor"),
        (b"seed: 1\n", "output: is required"),
    ],
)
def test_a_broken_file_is_explained(tmp_path, content, expected):
    if content is not None:
        (tmp_path / "job.yaml").write_bytes(content)
    with pytest.raises(UserError) as caught:
        load(tmp_path / "job.yaml")
    assert "job.yaml" in str(caught.value)
    assert expected in str(caught.value)


def test_the_secret_file_is_found_beside_the_config(loaded, tmp_path):
    config = loaded("cluster.transport=zmq", "cluster.secret_file=job.secret")
    assert config.cluster.secret_file == str(tmp_path / "job.secret")
