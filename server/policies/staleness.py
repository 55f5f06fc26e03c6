"""Lowers the learning rates of a stale push.

Every push that is under way corrects the same error in the weights that it pulled. With many workers these
corrections add up and overshoot, and the model oscillates. That concerns the dense net, and the keys that all
those pushes hold many rows of. Other keys keep their full rate.
"""

import os

import numpy as np

_HARMLESS_PUSHES = float(os.environ.get("C", 4))  # about the staleness of two workers
_HARMLESS_ROWS = float(os.environ.get("F", 200))  # of one key, in all the pushes that are under way


def dense_factor(stale_pushes: int) -> float:
    return min(1.0, _HARMLESS_PUSHES / max(stale_pushes, 1))


def key_factors(stale_pushes: int, shows: np.ndarray) -> np.ndarray:
    """`shows` are each key's rows in this push, which the other pushes are taken to have too."""
    by_rows = np.float32(_HARMLESS_ROWS / max(stale_pushes, 1)) / np.maximum(shows, 1)
    return by_rows.clip(np.float32(dense_factor(stale_pushes)), np.float32(1))
