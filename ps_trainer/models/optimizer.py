"""The dense optimizers of torch, on a slice of the flat weights, and the schedule of their rate."""

import math

import numpy as np
from numba import float32, njit

from ps_trainer.config.training import DenseOptimizer, RateSchedule

_SGD, _ADAGRAD, _ADAM, _ADAMW = range(4)
_RULES = {"sgd": _SGD, "adagrad": _ADAGRAD, "adam": _ADAM, "adamw": _ADAMW}

# The state of a weight whose gradient stays zero would decay into denormals, which are very slow.
_TINY = np.float32(1e-30)


class FlatOptimizer:
    """Updates [start, stop) of the flat weights, in which parameter i is [offsets[i], offsets[i + 1])."""

    def __init__(self, settings: DenseOptimizer, offsets: np.ndarray, start: int, stop: int) -> None:
        name = settings.name
        self._rule = _RULES[name]
        self._edges = (np.clip(offsets, start, stop) - start).astype(np.int64)
        self._betas = (settings.momentum, 0.0) if name == "sgd" else settings.betas
        self.eps = settings.eps or (1e-10 if name == "adagrad" else 1e-8)
        default_decay = 0.01 if name == "adamw" else 0.0
        self.decay = default_decay if settings.weight_decay is None else settings.weight_decay
        self.state = np.zeros((2 if self._rule >= _ADAM else 1, stop - start), np.float32)
        self.steps = np.zeros(len(offsets) - 1, np.int64)  # of every parameter, within the slice or not

    def step(self, weights: np.ndarray, gradient: np.ndarray, used: np.ndarray, lr: float) -> None:
        """Skips the parameters that are not `used`, as torch skips those with no gradient."""
        if not len(weights) == len(gradient) == self.state.shape[1] or len(used) != len(self.steps):
            raise ValueError("the weights, the gradient and the optimizer's state differ in size")
        self.state = np.ascontiguousarray(self.state)
        numbers = (float(lr), *self._betas, self.eps, self.decay)
        _step(self._rule, weights, gradient, self.state, self.steps, used, self._edges, numbers)


def rate_factor(schedule: RateSchedule, step: int) -> float:
    """The factor on all learning rates for the update that follows `step` earlier ones."""
    if step < schedule.warmup_steps:
        return (step + 1) / schedule.warmup_steps
    if schedule.cosine_steps is None:
        return 1.0
    phase = (step - schedule.warmup_steps) % schedule.cosine_steps / schedule.cosine_steps
    return schedule.min_factor + (1 - schedule.min_factor) * (1 + math.cos(math.pi * phase)) / 2


@njit(nogil=True, cache=True, error_model="numpy")
def _step(
    rule: int,
    all_weights: np.ndarray,
    all_gradients: np.ndarray,
    state: np.ndarray,
    steps: np.ndarray,
    used: np.ndarray,
    edges: np.ndarray,
    numbers: tuple[float, ...],
) -> None:
    lr, beta1, beta2, eps, decay = numbers
    penalty = float32(0 if rule == _ADAMW else decay)
    for parameter in range(len(steps)):
        if not used[parameter]:
            continue
        steps[parameter] += 1
        part = slice(edges[parameter], edges[parameter + 1])
        weights, gradients = all_weights[part], all_gradients[part]
        first, second = state[0][part], state[-1][part]
        if rule == _SGD:
            for i in range(len(weights)):
                velocity = float32(beta1) * first[i] + gradients[i] + penalty * weights[i]
                first[i] = _flushed(velocity)
                weights[i] -= float32(lr) * velocity
        elif rule == _ADAGRAD:
            for i in range(len(weights)):
                gradient = gradients[i] + penalty * weights[i]
                first[i] += gradient * gradient
                weights[i] -= float32(lr) * gradient / (np.sqrt(first[i]) + float32(eps))
        else:
            kept = float32(1 - lr * decay if rule == _ADAMW else 1)
            size = float32(lr / (1 - beta1 ** float(steps[parameter])))
            correction = float32(1 / np.sqrt(1 - beta2 ** float(steps[parameter])))
            for i in range(len(weights)):
                gradient = gradients[i] + penalty * weights[i]
                mean = float32(beta1) * first[i] + float32(1 - beta1) * gradient
                square = float32(beta2) * second[i] + float32(1 - beta2) * gradient * gradient
                first[i], second[i] = _flushed(mean), _flushed(square)
                weights[i] = kept * weights[i] - size * mean / (np.sqrt(square) * correction + float32(eps))


@njit(inline="always")
def _flushed(value: np.float32) -> np.float32:
    return float32(0) if abs(value) < _TINY else value
