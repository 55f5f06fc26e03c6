"""Describes the values outside of torch's operators that a forward pass could change."""

import pickle
import random
import sys
from contextlib import suppress
from types import ModuleType

import numpy as np
import torch
import xxhash
from torch import Tensor, nn


def python_state(model: nn.Module, saved: set[int]) -> dict[str, object]:
    """By name. The tensors whose ids are `saved` may change in place, since a recording repeats that."""

    def describe(value: object, depth: int = 4) -> object:
        if depth and isinstance(value, dict | list | tuple | set):
            return [
                describe(each, depth - 1) for each in (value.values() if isinstance(value, dict) else value)
            ]
        if isinstance(value, Tensor):
            return id(value), value.data_ptr(), id(value) in saved or _digest(value)
        if not isinstance(value, nn.Module | ModuleType):
            with suppress(Exception):  # what cannot be pickled, such as a file, is taken to be constant
                return xxhash.xxh3_64_intdigest(pickle.dumps(value))
        return id(value)

    state = {"the random numbers": describe([random.getstate(), np.random.get_state()], depth=0)}
    for path, module in model.named_modules(prefix="self"):
        state |= {f"{path}.{name}": describe(value) for name, value in vars(module).items()}
    for kind in {type(module) for module in model.modules()}:
        if not kind.__module__.startswith("torch."):
            shared = vars(kind) | getattr(sys.modules.get(kind.__module__), "__dict__", {})
            state |= {
                f"the global {name}": describe(each) for name, each in shared.items() if name[:2] != "__"
            }
    return state


def _digest(tensor: Tensor) -> int:
    return xxhash.xxh3_64_intdigest(
        tensor.detach().flatten().contiguous().view(torch.uint8).numpy().tobytes()
    )
