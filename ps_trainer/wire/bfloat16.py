"""Floats at half their size on the wire. bfloat16 keeps the range of a float32, which tiny changes need."""

import numpy as np
import torch


def narrow(values: np.ndarray) -> np.ndarray:
    """The bits as uint16, since NumPy has no bfloat16."""
    return torch.from_numpy(values).bfloat16().view(torch.uint16).numpy()


def widen(bits: np.ndarray) -> np.ndarray:
    return np.left_shift(bits, 16, dtype=np.uint32).view(np.float32)
