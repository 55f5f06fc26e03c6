"""A network's gradients are those of plain torch, in every precision."""

import numpy as np
import pytest
import torch
from torch.nn.functional import binary_cross_entropy_with_logits as cross_entropy

from ps_trainer.models.build import build_model
from ps_trainer.models.contract import Batch, Schema
from ps_trainer.models.network import Network
from tests.models.in_process import configure, learn, network_of, random_inputs


def logloss(logits, labels, **options):
    return cross_entropy(logits, labels, reduction="none", **options)


def focal(logits, labels, gamma, positive_weight):
    missed = (labels - logits.sigmoid()).abs()
    return missed**gamma * logloss(logits, labels, pos_weight=torch.tensor(positive_weight))


LOSSES = {
    "logloss": ("logloss", logloss),
    "weighted and smoothed": (
        {"name": "logloss", "positive_weight": 3, "smoothing": 0.2},
        lambda logits, labels: logloss(logits, labels * 0.8 + 0.1, pos_weight=torch.tensor(3.0)),
    ),
    "focal": ({"name": "focal", "gamma": 1.5, "positive_weight": 2}, lambda *both: focal(*both, 1.5, 2.0)),
    "sum": (
        [{"name": "logloss", "weight": 0.5}, {"name": "focal", "weight": 3}],
        lambda *both: 0.5 * logloss(*both) + 3 * focal(*both, 2, 1.0),
    ),
    "squared": ("squared", lambda outputs, labels: (outputs - labels) ** 2),
}


def assert_agrees_with_plain_torch(config, loss, count=50):
    network, model = network_of(config), build_model(config.spec, scale_labels=False)
    for seed in range(3):  # the later batches are scaled by the moments of the earlier ones
        rows, embeddings, lengths, stats = inputs = random_inputs(config, count, seed)
        rows.dense *= 1000
        rows.weights = np.linspace(0, 2, count, dtype=np.float32)
        gradients = learn(network, inputs)

        leaf = torch.tensor(embeddings, requires_grad=True)
        tensors = torch.tensor(rows.dense), leaf, torch.tensor(lengths), torch.tensor(stats)
        logits = model(Batch(Schema.of(config.spec), *tensors, ""))
        total = (loss(logits, torch.tensor(rows.labels)).sum(1) * torch.tensor(rows.weights)).sum()
        sparse, *dense = torch.autograd.grad(total, [leaf, *model.parameters()], materialize_grads=True)
        scores = logits if config.spec.data.regressions[0] else logits.sigmoid()
        np.testing.assert_allclose(gradients.scores, scores.detach(), atol=1e-6)
        np.testing.assert_allclose(gradients.embeddings, sparse, atol=1e-5)
        np.testing.assert_allclose(gradients.dense, torch.cat([each.ravel() for each in dense]), 1e-4, 1e-4)
        for name, value in network.state.state_dict().items():
            if name != "label_scale.batches":  # only the network updates the label scale
                np.testing.assert_allclose(value, model.state_dict()[name], rtol=1e-12)


@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize(("name", "label"), [("wide_deep", "click"), ("shared_bottom", ["click", "buy"])])
def test_each_loss_has_the_gradient_of_its_formula(name, label, loss):
    setting, formula = LOSSES[loss]
    assert_agrees_with_plain_torch(
        configure(name, train={"loss": setting, "scale_labels": False}, label=label), formula
    )


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("fault", ["dense", "embedding", "weight"])
def test_a_batch_that_is_not_finite_is_dropped_and_leaves_no_trace(fault):
    config = configure()
    network = network_of(config)
    learn(network, random_inputs(config, 9))
    before = network.state.buffers()
    rows, embeddings, *_ = inputs = random_inputs(config, 9, seed=1)
    rows.weights = np.ones(9, np.float32)
    array, value = {
        "dense": (rows.dense, np.inf),
        "embedding": (embeddings, np.nan),
        "weight": (rows.weights, 1e30),
    }[fault]
    array.flat[3] = value
    assert learn(network, inputs) is None
    np.testing.assert_array_equal(network.state.buffers(), before)


def test_dropout_follows_the_seed_and_is_off_in_scoring():
    config = configure(args={"dropout": 0.5}, dense=[])
    network = network_of(config)
    rows, embeddings, lengths, stats = inputs = random_inputs(config, 20)
    first, other, again = (learn(network, inputs, seed).dense for seed in (2**63 + 1, 2, 2**63 + 1))
    assert np.array_equal(first, again)
    assert not np.array_equal(first, other)
    without = network_of(configure(dense=[])).score(rows.dense, embeddings, lengths, stats)
    np.testing.assert_array_equal(network.score(rows.dense, embeddings, lengths, stats), without)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize("name", ["wide_deep", "dlrm"])
def test_half_precision_comes_close_in_training_and_is_not_used_in_scoring(name, precision):
    exact, half = network_of(configure(name)), network_of(configure(name, train={"precision": precision}))
    rows, embeddings, lengths, stats = inputs = random_inputs(configure(name), 64)
    expected, found = learn(exact, inputs), learn(half, inputs)
    assert found.dense.numpy().dtype == found.embeddings.dtype == found.scores.dtype == np.float32
    assert 0 < np.linalg.norm(found.dense - expected.dense) < 0.1 * np.linalg.norm(expected.dense)
    np.testing.assert_allclose(
        *(each.score(rows.dense, embeddings, lengths, stats) for each in (exact, half)), atol=1e-6
    )


@pytest.mark.parametrize("weight", [1e-7, 1e5])
def test_fp16_scales_the_loss_past_underflow_and_overflow(weight):
    exact, half = network_of(configure()), network_of(configure(train={"precision": "fp16"}))
    inputs = random_inputs(configure(), 64)
    inputs[0].weights = np.full(64, weight, np.float32)
    expected, found = learn(exact, inputs).dense, learn(half, inputs).dense
    assert np.linalg.norm(found - expected) < 0.1 * np.linalg.norm(expected)
    np.testing.assert_allclose(half.state.buffers(), exact.state.buffers())  # moved once, however many tries


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
@pytest.mark.parametrize(("precision", "error"), [("fp32", 1e-4), ("bf16", 0.1), ("fp16", 0.1)])
def test_a_gpu_gives_the_gradients_of_the_cpu(precision, error):
    config = configure(train={"precision": precision})
    on_cpu, on_gpu = (
        network_of(configure()),
        Network(config, build_model(config.spec), torch.device("cuda", 0)),
    )
    learn(on_cpu, random_inputs(config, 64, seed=1))
    on_gpu.state.load(on_cpu.state.weights.numpy(), on_cpu.state.buffers())
    expected, found = (learn(each, random_inputs(config, 64)).dense.cpu() for each in (on_cpu, on_gpu))
    assert np.linalg.norm(found - expected) < error * np.linalg.norm(expected)
    np.testing.assert_allclose(on_gpu.state.buffers(), on_cpu.state.buffers())
