"""The files of a snapshot reproduce the model's scores, without the user's code and without a pickle."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from ps_trainer.clock import Pass
from ps_trainer.errors import UserError
from ps_trainer.models.build import build_model
from ps_trainer.models.builtin import BUILT_IN
from ps_trainer.models.network import Network
from ps_trainer.store import models
from ps_trainer.store.models import (
    describe_model,
    load_scorer,
    model_fingerprint,
    read_model_files,
    write_model,
)
from ps_trainer.store.output import Output
from ps_trainer.store.snapshot import Manifest
from tests.models.in_process import CHAIN, HISTORY, configure, learn, random_inputs, write_model_file
from tests.models.test_own_models import EVERYTHING

WITH_SIBLINGS = """
    from parts.scale import FACTOR

    class Net(nn.Module):
        def __init__(self, schema):
            super().__init__()
            self.layer = nn.Linear(schema.width, 1)
            self.shift = torch.tensor([0.25])

        def forward(self, batch):
            logits = self.layer(batch.embeddings) * FACTOR + self.shift
            return {output}
"""


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache"


def with_siblings(folder, output="logits", factor=3):
    (folder / "parts").mkdir(parents=True)
    (folder / "parts" / "scale.py").write_text(f"FACTOR = {factor}")
    return configure(write_model_file(folder, WITH_SIBLINGS.format(output=output)))


def publish(config, folder):
    """Traces a new model, trains it, and gives it with its files as they are read back."""
    model = build_model(config.spec)
    files = describe_model(config.spec, model)
    assert model.training
    network = Network(config, model)
    network.state.weights -= 0.01 * learn(network, random_inputs(config, 20)).dense
    output = Output(str(folder / "output"))
    written = tuple(write_model(output, "dump", files))
    manifest = Manifest("dump", Pass(0, 60, 60), config.spec, None, written)
    files = files._replace(own_file=None)
    assert read_model_files(output, manifest) == files
    return network, files


def assert_scores_alike(config, network, files):
    score = load_scorer(files, config.spec, network.state.state_dict())
    requests = [random_inputs(config, count, seed=count) for count in (0, 1, 2, 300)]
    requests = [(rows.dense, *sparse) for rows, *sparse in requests]
    with ThreadPoolExecutor(4) as pool:
        for request, scores in zip(requests, pool.map(score, *zip(*requests, strict=True)), strict=True):
            np.testing.assert_allclose(scores, network.score(*request), atol=1e-6)


@pytest.mark.parametrize("name", BUILT_IN)
def test_a_built_in_model_scores_alike_by_its_class_and_by_its_program(tmp_path, monkeypatch, caplog, name):
    settings = {
        "din": {"sparse": ["item", HISTORY]},
        "shared_bottom": {"label": ["click", "buy"], "dense": []},
        "fm": {"sparse": []},
        "esmm": {"label": CHAIN},
        "mmoe": {"args": {"experts": 2}},
        "ple": {
            "label": ["click", {"name": "seconds", "loss": "squared"}],
            "args": {"levels": [4], "shared": 1},
        },
        "dcn_v2": {"args": {"cross_layers": 1}},
        "two_tower": {"args": {"towers": {"user": ["user", "age"], "item": ["item"]}}},
    }
    config = configure(name, **settings.get(name, {}))
    network, files = publish(config, tmp_path)
    assert_scores_alike(config, network, files)
    monkeypatch.delattr(models, "build_model")
    assert_scores_alike(config, network, files._replace(fingerprint="of another release"))
    assert "ps_trainer" not in caplog.text


def test_a_program_needs_none_of_the_users_code(tmp_path):
    config = configure(write_model_file(tmp_path, EVERYTHING))
    network, files = publish(config, tmp_path)
    (tmp_path / "model.py").unlink()
    assert_scores_alike(config, network, files)
    assert json.loads(files.program.graph)["graph_module"]
    assert str(tmp_path).encode() not in files.program.graph


@pytest.mark.parametrize(
    "output", ["logits if logits.sum() > 0 else -logits", "logits * (2 if batch.dense.shape[0] == 1 else 1)"]
)
def test_a_model_that_cannot_be_exported_is_told_so_and_served_from_its_source(
    tmp_path, caplog, capfd, output
):
    config = with_siblings(tmp_path / "code", output)
    network, files = publish(config, tmp_path)
    shutil.rmtree(tmp_path / "code")
    assert files.program is None
    assert sorted(files.source) == ["model.py", "parts/scale.py"]
    assert "cannot be exported" in caplog.text
    assert capfd.readouterr() == ("", "")
    assert_scores_alike(config, network, files)


def test_towers_keep_their_source_beside_the_program_and_say_so(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(models, "trace", lambda *_: "a program")
    name = write_model_file(tmp_path, "from ps_trainer.models.builtin.two_tower import TwoTower as Net")
    spec = configure(name, args={"towers": {"user": ["user", "age"], "item": ["item"]}}).spec
    assert list(describe_model(spec, build_model(spec)).source) == ["model.py"]
    assert "holds a copy of model.py, since serving runs the model's towers" in caplog.text


def test_unchanged_code_stands_in_for_a_program_that_this_torch_cannot_load(tmp_path, caplog):
    config = with_siblings(tmp_path / "code")
    network, files = publish(config, tmp_path)
    assert not files.source and "ps_trainer" not in caplog.text
    graph = json.loads(files.program.graph) | {"schema_version": {"major": 1, "minor": 0}}
    files = files._replace(program=files.program._replace(graph=json.dumps(graph).encode()))
    assert_scores_alike(config, network, files)
    assert "cannot load the model's program" in caplog.text
    (model := tmp_path / "code/model.py").write_text(model.read_text().replace("0.25", "0.5"))
    for _ in ("edited", "gone"):
        with pytest.raises(UserError, match="the dump holds no source"):
            assert_scores_alike(config, network, files)
        model.unlink(missing_ok=True)


def test_the_fingerprint_follows_code_arguments_and_inputs_but_not_the_folder(tmp_path):
    original = with_siblings(tmp_path / "a")
    assert model_fingerprint(with_siblings(tmp_path / "b").spec) == model_fingerprint(original.spec)
    others = [with_siblings(tmp_path / "c", factor=4), with_siblings(tmp_path / "d", "-logits")]
    others += [configure(), configure("deepfm"), configure(args={"hidden": [8]}), configure(sparse=["user"])]
    assert len({model_fingerprint(config.spec) for config in [original, *others]}) == 7


def test_a_built_in_model_is_traced_again_only_if_the_cache_fails(cache, monkeypatch):
    config = configure("lr")
    program, traces = describe_model(config.spec, build_model(config.spec)).program, []
    monkeypatch.setattr(models, "trace", lambda *_: traces.append(1) or program)

    def traces_after_describing(config):
        assert describe_model(config.spec, build_model(config.spec)).program == program
        return len(traces)

    assert traces_after_describing(configure("lr", sparse=["other", "names"])) == 0
    [file] = cache.glob("*/*/*")
    file.write_bytes(file.read_bytes()[:-1])
    assert traces_after_describing(config) == 1
    assert traces_after_describing(config) == 1
    monkeypatch.setenv("XDG_CACHE_HOME", str(file))  # no folder can be made under a file
    assert traces_after_describing(config) == 2
