"""The sparse optimizers. Each is a rule that updates one key, and the state that a new key starts with.

A rule gets a key's values, which are its weights followed by its state, and the key's gradient.
"""

from typing import NamedTuple

import numpy as np

from ps_trainer.config.embedding import USUAL_BOUNDS, TableSettings
from ps_trainer.kernels import inlined, kernel
from ps_trainer.table.intrinsics import AHEAD, add_scaled, as_constant, clip, prefetch

_ZERO, _ONE = np.float32(0), np.float32(1)
_SGD, _ADAGRAD, _ADAGRAD_ELEMENTWISE, _ADAM, _FTRL = range(5)


class Constants(NamedTuple):
    """A table's optimizer settings and bounds, in the form that kernels take."""

    eps: np.float32
    beta1: np.float64
    beta2: np.float64
    l1: np.float32
    l2: np.float32
    low: np.float32
    high: np.float32


@inlined
def _bounded(weight: np.float32, c: Constants) -> np.float32:
    weight = c.low if weight < c.low else weight  # unlike `max`, this keeps a NaN
    return c.high if weight > c.high else weight


@inlined
def _sgd(
    values: np.ndarray, gradient: np.ndarray, dim: tuple[int, ...], lr: np.float32, c: Constants
) -> None:
    add_scaled(values, 0, gradient, 0, -lr, dim)
    clip(values, 0, c.low, c.high, dim)


@inlined
def _adagrad(
    values: np.ndarray, gradient: np.ndarray, dim: tuple[int, ...], lr: np.float32, c: Constants
) -> None:
    size, squares = len(dim), _ZERO
    for j in range(size):
        squares += gradient[j] * gradient[j]
    values[size] += squares / np.float32(size)
    _sgd(values, gradient, dim, lr / (np.sqrt(values[size]) + c.eps), c)


@inlined
def _adagrad_elementwise(
    values: np.ndarray, gradient: np.ndarray, dim: int, lr: np.float32, c: Constants
) -> None:
    for j in range(dim):
        values[dim + j] += gradient[j] * gradient[j]
        values[j] = _bounded(values[j] - lr * gradient[j] / (np.sqrt(values[dim + j]) + c.eps), c)


@inlined
def _adam(values: np.ndarray, gradient: np.ndarray, dim: int, lr: np.float32, c: Constants) -> None:
    """Each key counts its own steps, so a rare key's first update is corrected like any other's."""
    values[3 * dim] += _ONE
    rate = lr / np.float32(1 - c.beta1 ** values[3 * dim])
    correction = np.float32(1 - c.beta2 ** values[3 * dim])
    for j in range(dim):
        mean, square = dim + j, 2 * dim + j
        values[mean] += np.float32(1 - c.beta1) * (gradient[j] - values[mean])
        values[square] += np.float32(1 - c.beta2) * (gradient[j] * gradient[j] - values[square])
        values[j] = _bounded(
            values[j] - rate * values[mean] / (np.sqrt(values[square] / correction) + c.eps), c
        )


@inlined
def _ftrl(values: np.ndarray, gradient: np.ndarray, dim: int, lr: np.float32, c: Constants) -> None:
    """FTRL-Proximal, with z kept times the learning rate, so that a new rate does not rescale the weights."""
    for j in range(dim):
        z, old_root = values[dim + j], np.sqrt(values[2 * dim + j])
        if z == 0:  # the first step starts from the weight that the key has, instead of erasing it
            z = -old_root * values[j]
        values[2 * dim + j] += gradient[j] * gradient[j]
        root = np.sqrt(values[2 * dim + j])
        z += lr * gradient[j] - (root - old_root) * values[j]
        values[dim + j] = z
        weight = _ZERO if abs(z) <= lr * c.l1 else (np.copysign(lr * c.l1, z) - z) / (root + lr * c.l2)
        values[j] = _bounded(weight, c)


class Optimizer:
    def __init__(self, settings: TableSettings) -> None:
        dim, chosen = settings.dim, settings.optimizer.with_defaults()
        # Each value of a key's state is described by a pair: its initial value, and its lower bound.
        signed, positive, sum_of_squares = (0.0, -np.inf), (0.0, 0.0), (chosen.initial_sum or 0.0, 0.0)
        self._rule, state = {
            "sgd": (_SGD, []),
            "adagrad": (_ADAGRAD, [sum_of_squares]),
            "adagrad_elementwise": (_ADAGRAD_ELEMENTWISE, [sum_of_squares] * dim),
            "adam": (_ADAM, [signed] * dim + [positive] * (dim + 1)),
            "ftrl": (_FTRL, [signed] * dim + [sum_of_squares] * dim),
        }[chosen.name]
        self.fresh_state = np.array([start for start, _ in state], np.float32)
        self._floors = np.array([floor for _, floor in state], np.float32)
        self._dim = as_constant(dim)
        single = np.array([chosen.eps, chosen.l1, chosen.l2, *(settings.bounds or USUAL_BOUNDS)], np.float32)
        self._constants = Constants(single[0], *np.array(chosen.betas), *single[1:])

    def step(self, values: np.ndarray, rows: np.ndarray, gradients: np.ndarray, rates: np.ndarray) -> None:
        """Updates `values[rows[i]]` by `gradients[i]`, unless the row is absent or `rates[i]` is 0."""
        _step(values, rows, gradients, rates, self._dim, self._rule, self._constants)

    def add(self, values: np.ndarray, rows: np.ndarray, changes: np.ndarray, rates: np.ndarray) -> None:
        """Like `step`, but adds the changes that a worker's local steps made to weights and state."""
        _add(values, rows, changes, rates, self._floors, self._constants)


@kernel
def _step(
    values: np.ndarray,
    rows: np.ndarray,
    gradients: np.ndarray,
    rates: np.ndarray,
    constant_dim: tuple[int, ...],
    rule: int,
    c: Constants,
) -> None:
    dim = len(constant_dim)
    for i in range(len(rows)):
        prefetch(values, rows[min(i + AHEAD, len(rows) - 1)])
        lr = rates[i]
        if rows[i] < 0 or lr == 0:
            continue
        key, gradient = values[np.uint64(rows[i])], gradients[i]
        if rule == _ADAGRAD:
            _adagrad(key, gradient, constant_dim, lr, c)
        elif rule == _ADAGRAD_ELEMENTWISE:
            _adagrad_elementwise(key, gradient, dim, lr, c)
        elif rule == _ADAM:
            _adam(key, gradient, dim, lr, c)
        elif rule == _FTRL:
            _ftrl(key, gradient, dim, lr, c)
        else:
            _sgd(key, gradient, constant_dim, lr, c)


@kernel
def _add(
    values: np.ndarray,
    rows: np.ndarray,
    changes: np.ndarray,
    rates: np.ndarray,
    floors: np.ndarray,
    c: Constants,
) -> None:
    dim = changes.shape[1] - len(floors)
    for i in range(len(rows)):
        if rows[i] < 0 or rates[i] == 0:
            continue
        key = values[rows[i]]
        for j in range(dim):
            key[j] = _bounded(key[j] + changes[i, j], c)
        for j in range(dim, changes.shape[1]):
            # If several workers decayed the same second moment, their summed changes could make it negative.
            if not key[j] + changes[i, j] <= floors[j - dim]:
                key[j] += changes[i, j]
