"""Lowers the learning rates of a stale push. `stale` is the number of updates since its weights were pulled.

All the pushes that are under way correct the same errors. With many workers those corrections add up and
overshoot, and the model oscillates or diverges. That concerns the dense net, and the keys that have many rows
in every push. Rare keys keep their full rate, or they would hardly learn.
"""

import numpy as np

_HARMLESS_PUSHES = 4  # a little more than the usual staleness with two workers
_HARMLESS_ROWS = 200  # of one key, in all the pushes that are under way


def dense_factor(stale: int) -> float:
    return 1.0 if stale <= _HARMLESS_PUSHES else _HARMLESS_PUSHES / stale


def key_factors(stale: int, shows: np.ndarray) -> np.ndarray | None:
    """`shows` are each key's rows in this push, which the others are taken to have too. None means all 1."""
    if stale <= _HARMLESS_PUSHES:
        return None
    return (_HARMLESS_ROWS / stale / np.maximum(shows, 1)).clip(dense_factor(stale), 1)
