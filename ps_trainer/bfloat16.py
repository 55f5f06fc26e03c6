"""Packs floats as bfloat16, at half the size. Unlike float16, it does not round tiny updates to zero."""

import numpy as np
import torch


def narrow(values: np.ndarray) -> np.ndarray:
    """The bits as uint16, since NumPy has no bfloat16."""
    return torch.from_numpy(values).bfloat16().view(torch.uint16).numpy()


def widen(bits: np.ndarray) -> np.ndarray:
    return np.left_shift(bits, 16, dtype=np.uint32).view(np.float32)
