"""`train.precision: auto`. Without native bf16 torch emulates it, so these tests run on any processor."""

import numpy as np
import pytest
import torch

from ps_trainer.models.build import build_model
from ps_trainer.models.network import Network
from tests.models.in_process import configure, learn, network_of, random_inputs, write_model_file

WIDE = {"hidden": [128, 128]}
ROWS = 256
FRAGILE = """
class Net(nn.Module):
    def __init__(self, schema):
        super().__init__()
        self.first, self.second = nn.Linear(schema.width, 128), nn.Linear(128, 128)
        self.out = nn.Linear(128, 1)

    def forward(self, batch):
        hidden = self.second(self.first(batch.embeddings))
        hidden.detach().numpy()  # NumPy has no bfloat16
        return torch.logit(torch.sigmoid(self.out(hidden) + 7))  # in bf16 the sigmoid is 1
"""


@pytest.fixture(autouse=True)
def processor(monkeypatch):
    capabilities = {"avx512_bf16": True}
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: capabilities)
    return capabilities


def error_of_auto(name="wide_deep", args=WIDE, rows=ROWS, **train):
    """The relative difference between the gradients under the default and under fp32."""
    configs = [
        configure(name, args, {"batch_size": ROWS, **train, **each}) for each in ({}, {"precision": "fp32"})
    ]
    found, exact = (learn(network_of(each), random_inputs(each, rows)).dense for each in configs)
    return float((found - exact).norm() / exact.norm())


@pytest.mark.parametrize("replay", [True, False])
@pytest.mark.parametrize("capability", ["avx512_bf16", "amx_bf16", "bf16"])
def test_large_layers_multiply_in_bf16_where_the_processor_has_it(processor, capability, replay):
    processor.clear()
    assert error_of_auto(replay=replay) == 0
    processor[capability] = True
    assert 1e-5 < error_of_auto(replay=replay) < 0.05


def test_small_layers_and_odd_batches_stay_in_float32():
    assert error_of_auto(args={"hidden": [32, 32]}) == 0
    assert error_of_auto(rows=ROWS + 1) == 0
    assert error_of_auto(rows=2 * ROWS) > 0


def test_scores_are_those_of_float32():
    configs = [
        configure("wide_deep", WIDE, {"batch_size": ROWS, "precision": each}) for each in ("auto", "fp32")
    ]
    rows, *sparse = inputs = random_inputs(configs[0], ROWS)
    auto, exact = map(network_of, configs)
    learn(auto, inputs)
    exact.state.load_buffers(auto.state.buffers())
    np.testing.assert_array_equal(auto.score(rows.dense, *sparse), exact.score(rows.dense, *sparse))


def test_a_model_that_autocast_would_break_trains(tmp_path):
    name = write_model_file(tmp_path, FRAGILE)
    assert 0 < error_of_auto(name, {}) < 0.05
    with pytest.raises(TypeError, match="BFloat16"):
        error_of_auto(name, {}, precision="bf16")


RAW = """
class Net(nn.Module):
    def __init__(self, schema):
        super().__init__()
        self.first, self.out = nn.Linear(schema.stats_size + 2, 512), torch.jit.script(nn.Linear(512, 1))

    def forward(self, batch):
        return self.out(self.first(torch.cat([batch.dense, batch.stats], 1)) / 100)
"""


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
@pytest.mark.parametrize(("offset", "is_exact"), [(0, False), (40.7, True), (2024, True)])
def test_raw_values_that_bf16_would_blur_keep_a_batch_in_float32(tmp_path, offset, is_exact):
    name, sparse = write_model_file(tmp_path, RAW), ["a", "b", "c", "d"]
    configs = [
        configure(name, {}, {"batch_size": ROWS, "precision": each}, sparse=sparse)
        for each in ("auto", "fp32")
    ]
    inputs = random_inputs(configs[0], ROWS)
    inputs[0].dense[:, 1] = offset + inputs[0].dense[:, 1] / 10
    found, exact = (learn(network_of(each), inputs).scores for each in configs)
    assert np.array_equal(found, exact) == is_exact


@pytest.mark.skipif(not torch.cuda.device_count(), reason="needs a CUDA GPU")
@pytest.mark.parametrize(("width", "is_exact"), [(1024, True), (2048, False)])
def test_a_gpu_uses_bf16_only_for_very_large_layers(width, is_exact):
    found = []
    for precision in ("auto", "fp32"):
        config = configure(
            "wide_deep", {"hidden": [width, width]}, {"batch_size": 2048, "precision": precision}
        )
        network = Network(config, build_model(config.spec), torch.device("cuda", 0))
        found.append(learn(network, random_inputs(config, 2048)).dense)
    assert found[0].equal(found[1]) == is_exact
    assert (found[0] - found[1]).norm() < 0.05 * found[1].norm()
