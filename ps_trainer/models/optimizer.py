"""The dense optimizers, with the rules of `torch.optim`, and the learning rate schedule.

Each rule is one function of plain arithmetic. Numba compiles it for the single weights of a NumPy array, and
on a GPU the same function runs on whole tensors.
"""

import math
from collections.abc import Callable
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import torch
from numba.extending import register_jitable

from ps_trainer.config.training import DenseOptimizer, RateSchedule
from ps_trainer.kernels import inlined, kernel

_SGD, _ADAGRAD, _ADAM, _ADAMW = range(4)
_RULES = {"sgd": _SGD, "adagrad": _ADAGRAD, "adam": _ADAM, "adamw": _ADAMW}

# The state of a weight whose gradient stays zero would decay into denormals, which are very slow on a CPU.
_TINY = np.float32(1e-30)

# Makes a function callable both from Python and from a kernel.
_also_compiled = register_jitable(error_model="numpy")


class FlatOptimizer:
    """Updates [start, stop) of the flat weights, in which parameter i is [offsets[i], offsets[i + 1])."""

    def __init__(self, settings: DenseOptimizer, offsets: np.ndarray, start: int, stop: int) -> None:
        name = settings.name
        self._rule = _RULES[name]
        self._edges = (np.clip(offsets, start, stop) - start).astype(np.int64)
        betas = (settings.momentum, 0.0) if name == "sgd" else settings.betas
        eps = settings.eps or (1e-10 if name == "adagrad" else 1e-8)
        default_decay = 0.01 if name == "adamw" else 0.0
        decay = default_decay if settings.weight_decay is None else settings.weight_decay
        self._options = (*betas, eps, decay)
        self.state = np.zeros((2 if self._rule >= _ADAM else 1, stop - start), np.float32)
        self.steps = np.zeros(len(offsets) - 1, np.int64)  # of every parameter, within the slice or not

    def step(self, weights: np.ndarray, gradient: np.ndarray, used: np.ndarray, lr: float) -> None:
        """Skips the parameters that are not `used`, as torch skips those with no gradient."""
        if not len(weights) == len(gradient) == self.state.shape[1] or len(used) != len(self.steps):
            raise ValueError("the weights, the gradient and the optimizer's state differ in size")
        self.state = np.ascontiguousarray(self.state)
        options = (float(lr), *self._options)
        _step(self._rule, weights, gradient, self.state, self.steps, used, self._edges, options)

    def step_tensors(
        self, weights: torch.Tensor, gradient: torch.Tensor, state: torch.Tensor, used: np.ndarray, lr: float
    ) -> None:
        """Does what `step` does on any device. The caller keeps `state` there, in place of `self.state`."""
        rules: dict[int, Callable] = {_SGD: _sgd, _ADAGRAD: _adagrad, _ADAM: _adam, _ADAMW: _adam}
        self.steps += used
        # Neighbouring parameters with equal step counts are updated together. Usually that is all of them.
        for steps, group in groupby(range(len(used)), (self.steps * used).item):
            if steps:
                numbers = list(group)
                part = slice(self._edges[numbers[0]], self._edges[numbers[-1] + 1])
                factors = _Factors(*map(float, _factors(self._rule, (lr, *self._options), steps)))
                new = rules[self._rule](factors, torch.sqrt, weights[part], gradient[part], *state[:, part])
                for row, values in zip((weights, *state), new, strict=True):
                    row[part] = values


def rate_factor(schedule: RateSchedule, step: int) -> float:
    """The factor on all learning rates for the update that follows `step` earlier ones."""
    if step < schedule.warmup_steps:
        return (step + 1) / schedule.warmup_steps
    if schedule.cosine_steps is None:
        return 1.0
    phase = (step - schedule.warmup_steps) % schedule.cosine_steps / schedule.cosine_steps
    return schedule.min_factor + (1 - schedule.min_factor) * (1 + math.cos(math.pi * phase)) / 2


class _Factors(NamedTuple):
    """The scalars of one update. They are float32, which keeps a kernel's arithmetic in float32."""

    lr: Any  # under Adam, with the bias correction of the mean
    eps: Any
    penalty: Any  # the weight decay that is added to the gradient
    kept: Any  # the factor on the weights that is AdamW's weight decay
    beta1: Any  # under SGD, the momentum
    beta2: Any
    one_minus_beta1: Any
    one_minus_beta2: Any
    correction: Any  # Adam's bias correction of the root mean square


@_also_compiled
def _factors(rule: int, options: tuple[float, ...], steps: int) -> _Factors:
    lr, beta1, beta2, eps, decay = options
    return _Factors(
        np.float32(lr / (1 - beta1 ** float(steps)) if rule >= _ADAM else lr),
        np.float32(eps),
        np.float32(0 if rule == _ADAMW else decay),
        np.float32(1 - lr * decay if rule == _ADAMW else 1),
        np.float32(beta1),
        np.float32(beta2),
        np.float32(1 - beta1),
        np.float32(1 - beta2),
        np.float32(1 / np.sqrt(1 - beta2 ** float(steps))),
    )


# Each rule takes a weight, its gradient and its state, and returns the new weight and state.


@_also_compiled
def _sgd(f: _Factors, sqrt: Callable, weight: Any, gradient: Any, velocity: Any) -> tuple:
    velocity = f.beta1 * velocity + gradient + f.penalty * weight
    return weight - f.lr * velocity, velocity


@_also_compiled
def _adagrad(f: _Factors, sqrt: Callable, weight: Any, gradient: Any, squares: Any) -> tuple:
    gradient = gradient + f.penalty * weight
    squares = squares + gradient * gradient
    return weight - f.lr * gradient / (sqrt(squares) + f.eps), squares


@_also_compiled
def _adam(f: _Factors, sqrt: Callable, weight: Any, gradient: Any, mean: Any, square: Any) -> tuple:
    gradient = gradient + f.penalty * weight
    mean = f.beta1 * mean + f.one_minus_beta1 * gradient
    square = f.beta2 * square + f.one_minus_beta2 * gradient * gradient
    return f.kept * weight - f.lr * mean / (sqrt(square) * f.correction + f.eps), mean, square


@inlined
def _flushed(value: np.float32) -> np.float32:
    return np.float32(0) if abs(value) < _TINY else value


@kernel
def _step(
    rule: int,
    all_weights: np.ndarray,
    all_gradients: np.ndarray,
    state: np.ndarray,
    steps: np.ndarray,
    used: np.ndarray,
    edges: np.ndarray,
    options: tuple[float, ...],
) -> None:
    for parameter in range(len(steps)):
        if not used[parameter]:
            continue
        steps[parameter] += 1
        f, part = _factors(rule, options, steps[parameter]), slice(edges[parameter], edges[parameter + 1])
        weights, gradients = all_weights[part], all_gradients[part]
        first, second = state[0][part], state[-1][part]
        if rule == _SGD:  # a loop for each rule, so that each is vectorised
            for i in range(len(weights)):
                weights[i], velocity = _sgd(f, np.sqrt, weights[i], gradients[i], first[i])
                first[i] = _flushed(velocity)
        elif rule == _ADAGRAD:
            for i in range(len(weights)):
                weights[i], first[i] = _adagrad(f, np.sqrt, weights[i], gradients[i], first[i])
        else:
            for i in range(len(weights)):
                weights[i], mean, square = _adam(f, np.sqrt, weights[i], gradients[i], first[i], second[i])
                first[i], second[i] = _flushed(mean), _flushed(square)
