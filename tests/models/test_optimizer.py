"""The dense optimizers and the rate schedule agree with torch's."""

from itertools import pairwise

import numpy as np
import pytest
import torch

from ps_trainer.config.training import DenseOptimizer, RateSchedule
from ps_trainer.models.optimizer import FlatOptimizer, rate_factor

TORCH = {
    "sgd": torch.optim.SGD,
    "adagrad": torch.optim.Adagrad,
    "adam": torch.optim.Adam,
    "adamw": torch.optim.AdamW,
}
CASES = [
    *((name, {}) for name in TORCH),
    ("sgd", {"momentum": 0.9, "weight_decay": 0.1}),
    ("adagrad", {"eps": 0.1, "weight_decay": 0.1}),
    ("adam", {"betas": (0.5, 0.9), "eps": 0.01, "weight_decay": 0.1}),
    ("adamw", {"weight_decay": 0.0}),
]


@pytest.mark.parametrize(("name", "options"), CASES)
def test_shards_and_tensors_take_the_steps_of_torch_and_skip_unused_parameters(name, options):
    random = np.random.default_rng(0)
    offsets = np.array([0, 40, 40, 43, 100])
    weights = random.normal(size=100).astype(np.float32)
    parameters = [torch.tensor(weights[start:stop]) for start, stop in pairwise(offsets)]
    reference = TORCH[name](parameters, lr=0.05, **options)
    settings = DenseOptimizer(name=name, **options)
    shards = {part: FlatOptimizer(settings, offsets, *part) for part in pairwise([0, 17, 17, 41, 100])}
    whole, tensor = FlatOptimizer(settings, offsets, 0, 100), torch.tensor(weights)
    state = torch.tensor(whole.state)
    for _ in range(30):
        gradient, used = random.normal(size=100).astype(np.float32), random.random(4) < 0.7
        for parameter, part, is_used in zip(parameters, pairwise(offsets), used, strict=True):
            parameter.grad = torch.tensor(gradient[slice(*part)]) if is_used else None
        reference.step()
        for (start, stop), shard in shards.items():
            shard.step(weights[start:stop], gradient[start:stop], used, 0.05)
        whole.step_tensors(tensor, torch.tensor(gradient), state, used, 0.05)
    np.testing.assert_allclose(weights, torch.cat(parameters), atol=2e-6, rtol=1e-5)
    np.testing.assert_allclose(tensor, weights, atol=2e-6, rtol=1e-5)
    np.testing.assert_allclose(
        state, np.hstack([each.state for each in shards.values()]), atol=2e-6, rtol=1e-5
    )
    np.testing.assert_array_equal(whole.steps, shards[0, 17].steps)


def test_state_and_steps_are_all_that_a_resume_needs():
    first, second = (FlatOptimizer(DenseOptimizer(), np.array([0, 9]), 0, 9) for _ in range(2))
    weights, gradient, used = np.ones(9, np.float32), np.arange(9, dtype=np.float32), np.array([True])
    first.step(weights, gradient, used, 0.1)
    second.state, second.steps, resumed = first.state.copy(), first.steps.copy(), weights.copy()
    first.step(weights, -gradient, used, 0.1)
    second.step(resumed, -gradient, used, 0.1)
    np.testing.assert_array_equal(resumed, weights)


def test_idle_state_decays_to_zero_and_not_into_denormals():
    optimizer = FlatOptimizer(DenseOptimizer(), np.array([0, 1]), 0, 1)
    for step in range(1000):
        optimizer.step(np.ones(1, np.float32), np.float32([step == 0]), np.array([True]), 0.1)
    assert optimizer.state[0, 0] == 0


def test_the_rate_warms_up_and_then_follows_a_cosine_with_restarts():
    schedule = RateSchedule(warmup_steps=4, cosine_steps=10, min_factor=0.1)
    assert [rate_factor(schedule, step) for step in range(4)] == [0.25, 0.5, 0.75, 1]
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1)
    reference = torch.optim.lr_scheduler.CosineAnnealingWarmRestarts(optimizer, T_0=10, eta_min=0.1)
    for step in range(4, 30):
        assert rate_factor(schedule, step) == pytest.approx(reference.get_last_lr()[0])
        optimizer.step()
        reference.step()
    assert rate_factor(RateSchedule(), 10**9) == 1
