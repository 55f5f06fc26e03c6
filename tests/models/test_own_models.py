"""A user's model may do what torch allows, and a mistake in it gets a message that names the fix."""

import sys

import numpy as np
import pytest
import torch

import server
from ps_trainer.errors import UserError
from ps_trainer.models.build import build_model
from tests.models.in_process import configure, learn, network_of, random_inputs, write_model_file

EVERYTHING = """
    class Net(nn.Module):
        def __init__(self, schema):
            super().__init__()
            self.norm = nn.BatchNorm1d(schema.dense_size)
            self.user = nn.Linear(schema.sparse_dims["user"], 2, bias=False)
            self.item = nn.Linear(schema.sparse_dims["item"], 2, bias=False)
            self.item.weight = self.user.weight
            self.fixed = nn.Parameter(torch.ones(2), requires_grad=False)
            self.unused = nn.Parameter(torch.ones(3))
            self.head = nn.LazyLinear(1, bias=False)
            self.register_buffer("seen", torch.zeros(()))
            self.register_buffer("multiplier", torch.tensor(2**62 + 1))
            self.register_buffer("mask", torch.tensor([0, -torch.inf]))

        def forward(self, batch):
            if self.training:
                self.seen = self.seen + len(batch.dense)
            match = self.user(batch.sparse["user"]) * self.item(batch.sparse["item"])
            return self.head(self.norm(batch.dense) * self.fixed + match).squeeze()
"""

LINEAR = """
    class Net(nn.Module):
        def __init__(self, schema):
            super().__init__()
            self.layer = nn.Linear(schema.width, 1)

        def forward(self, batch):
            logits = self.layer(batch.embeddings)
            return {output}
"""


UNSCALED = {"loss": "squared", "scale_labels": False}


def linear(folder, output="logits", loss=None, **settings):
    method = f"\n        def loss(self, logits, labels):\n            return {loss}\n" if loss else ""
    return configure(write_model_file(folder, LINEAR.format(output=output) + method), **settings)


def used_names(network, gradients):
    return [name for name, used in zip(network.state.names, gradients.used, strict=True) if used]


def test_only_trainable_parameters_that_took_part_get_a_gradient(tmp_path):
    config = configure(write_model_file(tmp_path, EVERYTHING))
    network, inputs = network_of(config), random_inputs(config, 8)
    gradients = learn(network, inputs)
    assert used_names(network, gradients) == ["norm.weight", "norm.bias", "user.weight", "head.weight"]
    np.testing.assert_array_equal(gradients.dense != 0, gradients.used.repeat(np.diff(network.state.offsets)))
    assert used_names(network, learn(network, inputs, freeze=("norm.*", "item.*"))) == ["head.weight"]
    frozen = learn(network, inputs, freeze=("*",))
    assert not frozen.dense.any()
    np.testing.assert_array_equal(frozen.embeddings, gradients.embeddings)


def test_the_flat_vectors_and_the_state_dict_each_carry_the_whole_model(tmp_path):
    config = configure(write_model_file(tmp_path, EVERYTHING))
    trained, copy = network_of(config), network_of(config)
    rows, embeddings, lengths, stats = inputs = random_inputs(config, 8)
    trained.state.weights -= 0.1 * learn(trained, inputs).dense
    copy.state.load(trained.state.weights.numpy(), trained.state.buffers())

    state = copy.state.state_dict()
    assert (state["seen"], state["norm.num_batches_tracked"], state["multiplier"]) == (8, 1, 2**62 + 1)
    np.testing.assert_equal(state, trained.state.state_dict())
    np.testing.assert_array_equal(state["user.weight"], state["item.weight"])
    np.testing.assert_array_equal(
        *(each.score(rows.dense, embeddings, lengths, stats) for each in (trained, copy))
    )
    build_model(config.spec).load_state_dict({name: torch.tensor(array) for name, array in state.items()})


def test_batch_norm_survives_a_batch_of_one_row(tmp_path):
    config = configure(write_model_file(tmp_path, EVERYTHING))
    network = network_of(config)
    for count in (1, 5, 1, 5):
        assert learn(network, random_inputs(config, count)).scores.shape == (count, 1)
    assert network.state.state_dict()["norm.num_batches_tracked"] == 2


def test_a_model_needs_no_parameters(tmp_path):
    code = """
        class Net(nn.Module):
            def __init__(self, schema):
                super().__init__()

            def forward(self, batch):
                return (batch.sparse["user"] * batch.sparse["item"]).sum(1)
    """
    config = configure(write_model_file(tmp_path, code))
    gradients = learn(network_of(config), random_inputs(config, 3))
    assert not gradients.used.any()
    assert gradients.embeddings.all()


@pytest.mark.parametrize("reduction", ["none", "mean"])
def test_a_models_own_loss_takes_the_place_of_the_configured_one(tmp_path, reduction):
    own = linear(tmp_path, "logits[:, 0]", f"nn.functional.mse_loss(logits, labels, reduction='{reduction}')")
    inputs = random_inputs(own, 6)
    if reduction == "none":
        inputs[0].weights = np.arange(6, dtype=np.float32)
    found = learn(network_of(own), inputs)
    expected = learn(network_of(linear(tmp_path, train=UNSCALED)), inputs)
    np.testing.assert_allclose(found.dense, expected.dense, atol=1e-5)


def test_a_mean_loss_is_refused_when_rows_have_weights(tmp_path):
    config = linear(tmp_path, loss="(logits - labels).abs().mean()")
    inputs = random_inputs(config, 6)
    inputs[0].weights = np.ones(6, np.float32)
    with pytest.raises(UserError, match="one loss for each row"):
        learn(network_of(config), inputs)


@pytest.mark.parametrize(
    ("output", "returned"),
    [("logits.T", r"shape \[1, 6\]"), ("logits.sum()", r"shape \[\]"), ("logits, logits", "a tuple")],
)
def test_output_of_the_wrong_shape_is_named(tmp_path, output, returned):
    config = linear(tmp_path, output)
    with pytest.raises(UserError, match=rf"forward returned {returned} for 6 rows.* shape \[6, 1\]"):
        learn(network_of(config), random_inputs(config, 6))


def test_an_error_in_the_model_keeps_its_traceback(tmp_path):
    config = linear(tmp_path, "1 / 0")
    with pytest.raises(ZeroDivisionError) as caught:
        learn(network_of(config), random_inputs(config, 6))
    assert caught.traceback[-1].path == tmp_path / "model.py"


def test_weights_depend_only_on_the_seed_and_the_callers_randomness_is_left_alone():
    before = torch.get_rng_state()
    configs = configure(), configure(), configure().model_copy(update={"seed": 1})
    first, again, other = (network_of(config).state.weights for config in configs)
    assert torch.equal(first, again)
    assert not torch.equal(first, other)
    assert torch.equal(torch.get_rng_state(), before)


def test_a_model_imports_its_own_server_and_worker_and_ours_stay(tmp_path):
    (tmp_path / "server.py").write_text("FACTOR = 2")
    (tmp_path / "worker.py").write_text("raise SystemExit('never imported')")
    code = "\n    from server import FACTOR" + LINEAR.format(output="logits * 0 + FACTOR")
    config, path = configure(write_model_file(tmp_path, code), train=UNSCALED), list(sys.path)
    assert learn(network_of(config), random_inputs(config, 2)).scores.tolist() == [[2], [2]]
    assert sys.modules["server"] is server
    assert sys.path == path
    assert sorted(file.name for file in tmp_path.iterdir()) == ["model.py", "server.py", "worker.py"]


def test_an_installed_class_is_found_by_its_module():
    assert (
        type(build_model(configure("ps_trainer.models.builtin.fm:FactorizationMachine").spec)).__name__
        == "FactorizationMachine"
    )


@pytest.mark.parametrize(
    ("name", "args", "message"),
    [
        ("deep_fm", {}, "did you mean deepfm"),
        ("model.py", {}, "file.py:Class"),
        ("/nowhere/model.py:Net", {}, "cannot read /nowhere/model.py"),
        ("no_such.module:Net", {}, "cannot be imported.*Install it"),
        ("../model:Net", {}, "neither a module's name nor a file"),
        ("ps_trainer.models.builtin.dlrm:Dlrm", {}, 'named "Dlrm"; it has .*DLRM'),
        ("wide_deep", {"hiden": [8]}, r"model.args: .*'hiden'.*\(schema, hidden, dropout\)"),
        ("wide_deep", {"hidden": 64}, "model.args: .*list of layer sizes"),
        ("wide_deep", {"hidden": []}, "model.args: .*list of layer sizes"),
        ("wide_deep", {"dropout": 2}, "model.args: .*between 0 and 1"),
    ],
)
def test_a_wrong_name_or_argument_is_explained(name, args, message):
    with pytest.raises(UserError, match=message):
        build_model(configure(name, args).spec)


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("class Net(:", r"model\.py line 3"),
        ("import no_such_library", "No module named 'no_such_library'"),
        (
            LINEAR.format(output="logits").replace(", 1)", ", 1).double()"),
            r'"layer\.weight" .* torch\.float64',
        ),
    ],
)
def test_a_fault_in_the_file_is_explained(tmp_path, code, message):
    with pytest.raises(UserError, match=message):
        build_model(configure(write_model_file(tmp_path, code)).spec)
