"""A model's parameters and buffers as the two flat vectors that servers hold."""

from collections.abc import Iterable
from fnmatch import fnmatchcase
from itertools import accumulate

import numpy as np
import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm


class DenseState:
    """Makes the model's parameters views of one tensor, so that one copy loads them all."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        named = dict(model.named_parameters())
        self.names = list(named)
        self.parameters = list(named.values())
        self.offsets = np.cumsum([0, *(each.numel() for each in self.parameters)], dtype=np.int64)
        device = self.parameters[0].device if self.parameters else "cpu"
        self.weights = torch.empty(int(self.offsets[-1]), device=device)
        self._views = self.split(self.weights)
        for view, parameter in zip(self._views, self.parameters, strict=True):
            view.copy_(parameter.detach())
        self.tie()

        # Buffers are looked up at each use, since a model may assign a new tensor to one.
        saved = model.state_dict().keys()
        paths = [name.rpartition(".") for name, _ in model.named_buffers() if name in saved]
        self._buffers = [(model.get_submodule(owner), key) for owner, _, key in paths]
        sizes = [getattr(module, key).numel() for module, key in self._buffers]
        starts = dict(zip(self._buffers, accumulate(sizes, initial=0), strict=False))
        # In the flat buffers, a BatchNorm's mean and variance come just before its count of batches.
        self._batch_norms = [
            (module, starts[module, "running_mean"], start)
            for (module, key), start in starts.items()
            if isinstance(module, _BatchNorm) and key == "num_batches_tracked"
        ]

    def split(self, flat: torch.Tensor) -> list[torch.Tensor]:
        """Views of a tensor that is laid out as `weights`, in the shapes of the parameters."""
        parts = flat.split([each.numel() for each in self.parameters])
        return [part.view(each.shape) for part, each in zip(parts, self.parameters, strict=True)]

    def tie(self) -> None:
        """Points the parameters at `weights` again, since a model can move them elsewhere.

        On a GPU, a recurrent layer's `flatten_parameters` does so, and the layer would miss all updates.
        """
        for view, parameter in zip(self._views, self.parameters, strict=True):
            if parameter.data_ptr() != view.data_ptr():
                parameter.data = view.detach()

    def load(self, weights: np.ndarray, buffers: np.ndarray) -> None:
        self.load_weights(weights)
        self.load_buffers(buffers)

    def load_weights(self, weights: np.ndarray) -> None:
        self.tie()
        if self.weights.is_cpu:
            np.copyto(self.weights.numpy(), weights)
        else:
            self.weights.copy_(torch.tensor(weights))

    def load_buffers(self, buffers: np.ndarray) -> None:
        start = 0
        for module, key in self._buffers:
            buffer = getattr(module, key)
            current = buffer.numpy(force=True)  # the same memory, on a CPU
            values = buffers[start : start + current.size].reshape(current.shape)
            start += current.size
            if current.dtype.kind == "f":
                np.copyto(current, values)
            else:
                # Buffers travel as float64, which rounds an integer past 2^53, such as a hash multiplier.
                # So a value that differs only by that rounding is left as it is.
                changed = np.abs(values - current) > 1e-14 * np.abs(values)
                np.copyto(current, np.rint(values), casting="unsafe", where=changed)
            if not buffer.is_cpu:
                buffer.copy_(torch.from_numpy(current))

    def buffers(self) -> np.ndarray:
        """A float64 copy of all the buffers that `state_dict` holds."""
        arrays = [getattr(module, key).numpy(force=True) for module, key in self._buffers]
        return np.concatenate([[], *arrays], axis=None, dtype=np.float64)

    def running_stats(self, before: np.ndarray, after: np.ndarray) -> list[tuple[int, int, float]]:
        """Describes how BatchNorm's buffers changed, so that a server can merge several workers' changes.

        A layer has one entry for its moments and one for its count of batches.
        Each entry is a start and a stop in the flat buffers, and the weight of `before` in the moving average
        `after`. Simply adding the workers' changes would overshoot, and could make a variance negative.
        """
        found = []
        for module, start, counter in self._batch_norms:
            earlier, batches = before[counter], after[counter] - before[counter]
            if batches > 0:
                kept = (
                    earlier / after[counter] if module.momentum is None else (1 - module.momentum) ** batches
                )
                found += [(start, counter, float(kept)), (counter, counter + 1, 1.0)]
        return found

    def state_dict(self) -> dict[str, np.ndarray]:
        """A copy of the model's state dict, as NumPy arrays."""
        return {name: tensor.numpy(force=True).copy() for name, tensor in self._model.state_dict().items()}

    def trainable(self, freeze: Iterable[str]) -> np.ndarray:
        """For each parameter: whether it needs a gradient, and no pattern matches any of its names."""
        patterns = tuple(freeze)
        frozen = {
            id(parameter)
            for name, parameter in self._model.named_parameters(remove_duplicate=False)
            if any(fnmatchcase(name, pattern) for pattern in patterns)
        }
        return np.array([each.requires_grad and id(each) not in frozen for each in self.parameters], bool)
