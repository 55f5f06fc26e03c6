"""A replayed batch gets what autograd would give it. Only a model that declares it is replayed."""

import inspect

import numpy as np
import pytest

from ps_trainer.models.builtin import BUILT_IN
from tests.jobs import faults
from tests.models.in_process import (
    HISTORY,
    OF_ONE_LABEL,
    configure,
    learn,
    network_of,
    options_of,
    random_inputs,
    write_model_file,
)

ROWS = 24
NET = """
import itertools
import torch.nn.functional as F

class Net(nn.Module):
    replayable = True

    def __init__(self, schema):
        super().__init__()
        self.first, self.out = nn.Linear(schema.width, 8), nn.Linear(8, 1)
        self.norm, self.layer_norm = nn.BatchNorm1d(8), nn.LayerNorm(8)
        self.conv = nn.Conv1d(1, 1, 3, padding=1)
        self.gru, self.lstm, self.table = nn.GRU(4, 4), nn.LSTM(4, 4), nn.Embedding(5, 8)
        self.attention, self.sparse = nn.MultiheadAttention(4, 2), nn.Embedding(5, 8, sparse=True)
        self.calls, self.plain, self.dropout = itertools.count(1), torch.zeros(1), nn.Dropout()
        self.register_buffer("seen", torch.zeros(1))

    def forward(self, batch):
        x = self.first(batch.embeddings)
        pairs, ids = x.view(-1, 2, 4).transpose(0, 1), (batch.dense[:, 0].abs() * 9).long() % 5
        {line}
        return self.out(x)
"""
REPLAYED = {
    "dropout": "x = F.dropout(x.relu_(), 0.5) + torch.randn_like(x)",
    "batch norm": "x = self.norm(x)",
    "layer norm": "x = F.gelu(self.layer_norm(x)).softmax(1)",
    "convolution": "x = self.conv(x[:, None])[:, 0]",
    "gru": "x = self.gru(pairs)[0].transpose(0, 1).flatten(1)",
    "lstm": "x = self.lstm(pairs)[0].transpose(0, 1).flatten(1)",
    "attention": "x = self.attention(pairs, pairs, pairs, need_weights=False)[0].transpose(0, 1).flatten(1)",
    "indexing": "x = (x + self.table(ids))[:, torch.arange(8).flip(0)].sort(1)[0] * x.max(1, True)[0]",
    "changed constants": "x = x * torch.tensor([2.0]).add_(batch.dense.mean()) + torch.zeros(8).add_(1)",
    "changed shapes": "y = x * 2; y.unsqueeze_(0); y.squeeze_(0); y[:, :2] = batch.dense.mul_(2); x = y",
    "a buffer": "self.seen.add_(batch.dense.sum()); x = x * self.seen.sin()",
}
REFUSED = {
    "branch": ("x = x if batch.dense.sum() > 0 else -x", "branches on a tensor's values"),
    "mask": ("x = x + x[x > 0].sum()", "a shape that follows from them"),
    "counter": ("x = x * next(self.calls)", "other results than its recording"),
    "sparse": ("x = x + self.sparse(ids)", "uses sparse tensors"),
}


SMALL = """
{top}

class Net(nn.Linear):
    {declaration}

    def __init__(self, schema):
        super().__init__(schema.width, 1)

    def forward(self, batch):
        return super().forward(batch.embeddings) * {factor}
"""
COUNTER = """
def counter():
    calls = 0
    def count():
        nonlocal calls
        calls += 1
        return calls
    return count

count = counter()
"""


def assert_same_as_autograd(name, rows=ROWS, train=None, error=1e-5, **data):
    """Returns the network that may replay."""
    configs = [
        configure(name, train={"batch_size": rows, "replay": on, **(train or {})}, **data)
        for on in (True, False)
    ]
    ours, plain = map(network_of, configs)
    for seed, count in enumerate([rows, rows, 5, rows]):
        inputs = random_inputs(configs[0], count, seed)
        freeze = ("out.*", "head.*") if seed == 3 else ()
        for network in (ours, plain):
            network.state.weights += 0.01
        found, expected = (learn(network, inputs, seed, freeze) for network in (ours, plain))
        for one, other in zip(found[:4], expected[:4], strict=True):
            np.testing.assert_allclose(one, other, atol=error, rtol=error)
        np.testing.assert_allclose(ours.state.buffers(), plain.state.buffers(), atol=1e-6)
    return ours


def is_replayed(network):
    return bool(network._replays) and all(network._replays.values()) and network.why_no_replay is None


@pytest.mark.parametrize("name", OF_ONE_LABEL)
def test_a_built_in_model_is_replayed(name):
    assert is_replayed(assert_same_as_autograd(name, sparse=["user", "item", HISTORY]))


@pytest.mark.parametrize(
    "train", [{"precision": "bf16"}, {"precision": "fp16"}, {"loss": "squared"}], ids=str
)
def test_half_precision_and_scaled_labels_are_replayed(train):
    assert is_replayed(assert_same_as_autograd("wide_deep", train=train))


def test_large_products_through_numpy_are_those_of_torch():
    many = [f"id{number}" for number in range(20)]
    network = assert_same_as_autograd("wide_deep", rows=256, error=1e-4, sparse=many)
    replay, _ = network._replays.values()
    assert np.matmul in [getattr(call, "func", None) for call in replay._backward_calls]


@pytest.mark.parametrize("kind", REPLAYED)
def test_a_users_layers_are_replayed(tmp_path, kind):
    network = assert_same_as_autograd(write_model_file(tmp_path, NET.format(line=REPLAYED[kind])))
    assert is_replayed(network), network.why_no_replay
    follows_the_batch = kind in ("dropout", "batch norm", "changed constants", "a buffer")
    assert network.may_join(2, options_of(network)) != follows_the_batch


def test_a_layer_of_zeros_does_not_hide_that_rows_are_mixed(tmp_path):
    network = network_of(configure(write_model_file(tmp_path, NET.format(line=REPLAYED["batch norm"]))))
    network.state.weights.zero_()
    assert not network.may_join(2, options_of(network))
    assert not network.state.weights.any()


@pytest.mark.parametrize("reduction", ["none", "mean"])
def test_a_models_own_loss_is_replayed(tmp_path, reduction):
    loss = f"    def loss(self, x, y):\n        return F.mse_loss(x, y, reduction='{reduction}')"
    assert is_replayed(assert_same_as_autograd(write_model_file(tmp_path, NET.format(line="") + loss)))


@pytest.mark.parametrize("kind", REFUSED)
def test_a_model_whose_recording_fails_runs_step_by_step_and_the_trial_leaves_no_trace(tmp_path, kind):
    line, reason = REFUSED[kind]
    name = write_model_file(tmp_path, NET.format(line=line))
    assert reason in assert_same_as_autograd(name).why_no_replay


@pytest.mark.parametrize("top", [COUNTER, "from sibling import count"], ids=["closure", "sibling"])
def test_a_users_model_runs_its_own_python_by_default(tmp_path, top):
    """The factor is constant for five calls, so a recording would pass the comparison with autograd."""
    (tmp_path / "sibling.py").write_text(COUNTER)
    code = SMALL.format(top=top, declaration="", factor="max(count() - 4, 1)")
    config = configure(write_model_file(tmp_path, code))
    network, inputs = network_of(config), random_inputs(config, config.train.batch_size)
    (rows, embeddings, *_), (*weights, bias) = (
        inputs,
        network.state.weights[:-2].tolist(),
    )  # without the gates
    for factor in (1, 1, 1, 1, 1, 2, 3):
        scores = 1 / (1 + np.exp(-factor * (embeddings @ weights + bias)))
        expected = factor * np.outer(scores - rows.labels[:, 0], weights)
        np.testing.assert_allclose(learn(network, inputs).embeddings, expected, atol=1e-5)
    assert not network.may_join(2, options_of(network))
    assert network.why_no_replay is None


def test_every_built_in_model_declares_replay_itself():
    assert all(vars(model).get("replayable") for model in BUILT_IN.values())


SUBCLASS = "from ps_trainer.models.builtin.wide_deep import WideDeep\nclass Net(WideDeep):\n    "


@pytest.mark.parametrize(
    ("code", "replay", "replayed"),
    [
        (SUBCLASS + "pass", True, False),
        (SUBCLASS + "replayable = True", True, True),
        (SUBCLASS + "replayable = True", False, False),
        (inspect.getsource(inspect.getmodule(BUILT_IN["wide_deep"])) + "Net = WideDeep", True, True),
    ],
    ids=["subclass", "declared subclass", "turned off", "copied file"],
)
def test_the_declaration_is_copied_but_not_inherited(tmp_path, code, replay, replayed):
    config = configure(write_model_file(tmp_path, code), train={"batch_size": ROWS, "replay": replay})
    learn(network := network_of(config), random_inputs(config, ROWS))
    assert is_replayed(network) == replayed


def test_the_job_and_check_say_once_why_a_declared_model_is_not_replayed(site):
    code = SMALL.format(top=COUNTER, declaration="replayable = True", factor="count()")
    site.settings["model.name"] = write_model_file(site.folder, code)
    site.write_days(1, 100)
    for console in (site.command("check", site.write_config()), site.train()):
        assert " ".join(console.split()).count("which is slower, since it gives other results") == 1


@pytest.mark.parametrize(
    ("line", "joins"),
    [
        ("x = self.dropout(x)", True),
        ("x = x / len(x)", False),
        ("x = x + x.roll(len(x) // 2, 0)", False),
        ("x = x / batch.dense.max()", False),
        ("x.register_hook(lambda gradient: gradient / gradient.norm())", False),
        ("self.plain += 1", False),
        ("x = self.norm(x)", False),
        ("self.seen += 1", False),
        ("self.steps = getattr(self, 'steps', 0) + 1", False),
        ("x = x + torch.zeros(512, 1)[: len(x)]", False),
    ],
)
def test_a_model_that_declares_nothing_is_given_joined_batches_unless_it_would_notice(tmp_path, line, joins):
    code = NET.format(line=line).replace("replayable = True", "")
    network = network_of(configure(write_model_file(tmp_path, code)))
    weights, buffers = network.state.weights.clone(), network.state.buffers()
    assert network.may_join(4, options_of(network)) == joins
    assert not any(network._replays.values())
    assert network.state.weights.equal(weights) and (network.state.buffers() == buffers).all()


@pytest.mark.parametrize("name", OF_ONE_LABEL)
def test_a_built_in_model_is_given_joined_batches(name):
    network = network_of(configure(name, train={"replay": False}, sparse=["user", "item", HISTORY]))
    assert network.may_join(4, options_of(network))


def test_wide_rows_are_not_joined():
    network = network_of(configure(sparse=["user", "item", HISTORY | {"sequence": 60}]))
    assert network.may_join(2, options_of(network))
    assert not network.may_join(4, options_of(network))


@pytest.mark.parametrize("declaration", ["replayable = True", ""])
def test_joined_batches_learn_what_single_ones_do_and_a_bad_one_is_left_out_alone(
    sites, tmp_path, declaration
):
    def spoil(columns):
        columns["price"][40] = -1

    code = SMALL.format(top="", declaration=declaration, factor="(batch.dense + 1).log()")
    name, states, sizes = write_model_file(tmp_path, code), [], []

    def note_sizes():
        def around(original, network, rows, *args, **kwargs):
            sizes.append(len(rows))
            return original(network, rows, *args, **kwargs)

        faults.wrap("ps_trainer.models.network:Network.learn", around)

    def keep_apart():
        faults.patcher.setattr("worker.strategies.gradients._JOINED", ())

    for patches in ([keep_apart], [note_sizes]):
        site = sites()
        site.settings |= {"model.name": name, "cluster.workers": 1}
        site.settings |= {"train.strategy": "half_async", "train.merge_steps": 5}
        site.write_pass(0, 10 * 32 + 5, edit=spoil)
        site.write_days(1)
        site.train(*patches)
        assert site.passes("left_out")[0] == {"non_finite": 32}
        states.append(site.state())
    assert sizes == [128, 32, 32, 32, 32, 32, 128, 32, 5]
    for key, array in states[0].items():
        np.testing.assert_allclose(states[1][key], array, atol=1e-4, rtol=1e-4, err_msg=key)
