"""What `Shortcut` does between its matrix products. In NumPy each of these would be many slow calls."""

from typing import Any

import numpy as np
from numba import float32, njit

# Sums may be reordered, so that they run as vectors. NaN and infinity keep their meaning.
_kernel: Any = njit(nogil=True, cache=True, error_model="numpy", fastmath={"reassoc"})
_exact_kernel: Any = njit(nogil=True, cache=True, error_model="numpy")


@_exact_kernel
def enter(
    raw: np.ndarray,
    embeddings: np.ndarray,
    first_order: np.ndarray,
    moments: np.ndarray,
    shrink: float,
    least_variance: float,
    limit: float,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The first layer's input, as `Standardize` scales it; the first-order term; and the batch's moments."""
    rows, size = raw.shape
    inputs = np.empty((rows, size + embeddings.shape[1]), np.float32)
    logits, observed = np.empty((rows, 1), np.float32), np.zeros((2, size))
    for column in range(size):
        mean, total, squares = moments[0, column], 0.0, 0.0
        factor = max(moments[1, column] - shrink * mean * mean, least_variance) ** -0.5
        for row in range(rows):
            value = np.copysign(_log1p(abs(np.float64(raw[row, column]))), raw[row, column])
            total, squares = total + value, squares + value * value
            inputs[row, column] = min(max((value - mean) * factor, -limit), limit)
        observed[0, column], observed[1, column] = total / rows, squares / rows
    for row in range(rows):
        target, term = inputs[row, size:], float32(0)
        for column in range(len(target)):
            target[column] = embeddings[row, column]
        for at in range(len(first_order)):
            term += target[np.uintp(first_order[at])]
        logits[row, 0] = term
    return inputs, logits, observed


@njit(inline="always")
def _log1p(value: float) -> float:
    """Makes up for what the sum rounds away. The C library's own takes three times as long."""
    rounded = 1 + value
    return np.log(rounded) + (value - (rounded - 1)) / rounded


@_exact_kernel
def observe(moments: np.ndarray, batches: np.ndarray, observed: np.ndarray, memory: int) -> bool:
    if not np.isfinite(observed.sum()):
        return False
    batches[0] = min(batches[0] + 1, memory)
    for power in range(2):
        for column in range(moments.shape[1]):
            moments[power, column] += (observed[power, column] - moments[power, column]) / batches[0]
    return True


@_kernel
def activate(values: np.ndarray, bias: np.ndarray) -> None:
    for row in range(len(values)):
        for unit in range(len(bias)):
            value = values[row, unit] + bias[unit]
            values[row, unit] = float32(0) if value < 0 else value  # unlike `max`, this keeps a NaN


@_kernel
def add_head(logits: np.ndarray, hidden: np.ndarray, weight: np.ndarray, bias: np.ndarray) -> None:
    for row in range(len(hidden)):
        total = bias[0]
        for unit in range(hidden.shape[1]):
            total += hidden[row, unit] * weight[0, unit]
        logits[row, 0] += total


@_kernel
def back_through_head(
    slopes: np.ndarray, hidden: np.ndarray, weight: np.ndarray, of_weight: np.ndarray, of_bias: np.ndarray
) -> np.ndarray:
    gradient = np.empty_like(hidden)
    of_weight[:], of_bias[0] = 0, slopes.sum()
    for row in range(len(hidden)):
        slope = slopes[row, 0]
        for unit in range(hidden.shape[1]):
            of_weight[0, unit] += slope * hidden[row, unit]
            gradient[row, unit] = slope * weight[0, unit]
    return gradient


@_kernel
def back_through_activation(gradient: np.ndarray, activated: np.ndarray, of_bias: np.ndarray) -> None:
    of_bias[:] = 0
    for row in range(len(gradient)):
        for unit in range(len(of_bias)):
            gradient[row, unit] *= float32(activated[row, unit] > 0)
            of_bias[unit] += gradient[row, unit]


@_kernel
def back_through_first_order(gradient: np.ndarray, slopes: np.ndarray, first_order: np.ndarray) -> None:
    for row in range(len(gradient)):
        for at in range(len(first_order)):
            gradient[row, np.uintp(first_order[at])] += slopes[row, 0]


def warm_up() -> None:
    matrix, vector, first_order = np.ones((1, 1), np.float32), np.ones(1, np.float32), np.zeros(1, np.intp)
    *_, moments = enter(matrix, matrix, first_order, np.ones((2, 1)), 1.0, 1.0, 1.0)
    observe(moments, np.ones(1), moments, 1)
    activate(matrix, vector)
    add_head(matrix, matrix, matrix, vector)
    back_through_head(matrix, matrix, matrix, matrix, vector)
    back_through_activation(matrix, matrix, vector)
    back_through_first_order(matrix, matrix, first_order)
