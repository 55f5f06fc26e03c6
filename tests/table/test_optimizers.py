"""One suite for all sparse optimizers, each beside a plain statement of its formula."""

from typing import get_args

import numpy as np
import pytest

from ps_trainer.config.embedding import SparseOptimizer
from ps_trainer.table.keys import Sums
from ps_trainer.table.shard import Tables
from tests.table.driving import make_config, make_keys

LR, START, EPS, BETAS, L1, L2 = 0.05, 0.2, 1e-6, (0.8, 0.99), 0.7, 0.4
COUNT = 50
KEYS, ONES, RATES = make_keys(range(COUNT)), np.ones(COUNT, np.float32), np.full(2, LR, np.float32)


def sgd(weights, gradients):
    return weights - LR * gradients.sum(axis=0)


def adagrad(weights, gradients):
    sums = START + np.cumsum((gradients**2).mean(axis=1, keepdims=True), axis=0)
    return weights - (LR * gradients / (np.sqrt(sums) + EPS)).sum(axis=0)


def adagrad_elementwise(weights, gradients):
    sums = START + np.cumsum(gradients**2, axis=0)
    return weights - (LR * gradients / (np.sqrt(sums) + EPS)).sum(axis=0)


def adam(weights, gradients):
    mean = square = 0
    for step, gradient in enumerate(gradients, 1):
        mean = BETAS[0] * mean + (1 - BETAS[0]) * gradient
        square = BETAS[1] * square + (1 - BETAS[1]) * gradient**2
        weights = weights - LR * mean / (1 - BETAS[0] ** step) / (
            np.sqrt(square / (1 - BETAS[1] ** step)) + EPS
        )
    return weights


def ftrl(weights, gradients):
    """McMahan et al. 2013, with n from `initial_sum` in place of beta, and z at the initial weights."""
    n = np.full_like(weights, START)
    z = -np.sqrt(n) / LR * weights
    for gradient in gradients:
        z = z + gradient - (np.sqrt(n + gradient**2) - np.sqrt(n)) / LR * weights
        n = n + gradient**2
        weights = np.where(np.abs(z) <= L1, 0, -(z - np.sign(z) * L1) / (np.sqrt(n) / LR + L2))
    return weights


FORMULAS = {formula.__name__: formula for formula in (sgd, adagrad, adagrad_elementwise, adam, ftrl)}
every_optimizer = pytest.mark.parametrize("name", get_args(SparseOptimizer.model_fields["name"].annotation))


def make_table(name, **settings):
    optimizer = {"name": name, "initial_sum": START, "eps": EPS, "betas": BETAS, "l1": L1, "l2": L2}
    table = Tables.of(make_config(optimizer=optimizer, init_range=0.1, **settings))[0]
    table.add(
        KEYS,
        table.find(KEYS),
        Sums(np.zeros((COUNT, table.dim + table.state_size), "f4"), ONES, ONES),
        RATES,
        0,
    )
    return table


@every_optimizer
@pytest.mark.parametrize("dim", [4, 9])
def test_pushes_follow_the_formula(name, dim):
    rng, table = np.random.default_rng(0), make_table(name, dim=dim)
    rows = table.find(KEYS)
    initial = table.gather(rows).astype(np.float64)
    gradients, seen = rng.normal(size=(20, COUNT, dim)).astype(np.float32), rng.random((20, COUNT)) < 0.6
    for gradient, shows in zip(gradients, seen.astype(np.float32), strict=True):
        table.push(KEYS, rows, Sums(gradient, shows, shows), RATES, 0)
    expected = [FORMULAS[name](initial[key], gradients[seen[:, key], key]) for key in range(COUNT)]
    np.testing.assert_allclose(table.gather(rows), expected, atol=2e-6)
    assert (table.gather(rows) == 0).any() == (name == "ftrl")


@every_optimizer
def test_weights_stay_within_the_bounds(name):
    table = make_table(name, bounds=(-0.125, 0.25))
    gradients = np.tile(np.array([5, -5, 5] * 3, np.float32), (COUNT, 1))
    for _ in range(40):
        table.push(KEYS, table.find(KEYS), Sums(gradients, ONES, ONES), RATES, 0)
    assert np.unique(table.gather(table.find(KEYS))).tolist() == [-0.125, 0.25]


@every_optimizer
def test_local_steps_and_their_difference_equal_pushes(name):
    pushed, added = make_table(name), make_table(name)
    rows, which = pushed.find(KEYS), np.arange(0, COUNT, 2, dtype=np.int32)
    shows = np.isin(np.arange(COUNT), which).astype(np.float32)
    local = added.gather(rows, with_state=True)
    for gradient in np.random.default_rng(0).normal(size=(3, COUNT, 9)).astype(np.float32):
        pushed.push(KEYS, rows, Sums(gradient, shows, shows), RATES, 0)
        added.optimizer.step(
            local, np.where(shows > 0, np.arange(COUNT, dtype=np.int32), -1), gradient, RATES[KEYS.tables]
        )
    np.testing.assert_array_equal(local, pushed.gather(rows, with_state=True))
    added.add(KEYS, rows, Sums(local - added.gather(rows, with_state=True), shows, shows), RATES, 0)
    np.testing.assert_allclose(added.gather(rows, with_state=True), local, atol=1e-6)


@every_optimizer
def test_no_difference_leaves_a_state_that_the_next_step_cannot_use(name):
    table = make_table(name)
    rows = table.find(KEYS)
    table.add(KEYS, rows, Sums(np.full((COUNT, 9 + table.state_size), -99, np.float32), ONES, ONES), RATES, 0)
    assert (table.gather(rows) == -10).all()
    table.push(KEYS, rows, Sums(np.ones((COUNT, 9), np.float32), ONES, ONES), RATES, 0)
    assert np.isfinite(table.gather(rows, with_state=True)).all()
