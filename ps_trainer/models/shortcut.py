"""The forward and backward pass of `wide_deep` without torch, for a worker with one CPU thread.

With a small net, torch's dispatch and autograd cost more than the matrix products. The module
stays the definition of the model: this works on its tensors, and is tested to give what autograd does.
"""

from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from torch import nn

from ps_trainer.config import Config
from ps_trainer.models import shortcut_kernels as kernels
from ps_trainer.models.builtin.wide_deep import WideDeep
from ps_trainer.models.layers import Standardize

_STANDARDIZE = Standardize.SHRINK, Standardize.LEAST_VARIANCE, Standardize.LIMIT


class Forward(NamedTuple):
    logits: np.ndarray
    inputs: list[np.ndarray]  # of each layer
    observed: np.ndarray  # the batch's own moments


class Shortcut:
    def __init__(self, model: WideDeep) -> None:
        """The model's parameters must be in their final place, since these are views of them."""
        layers = [layer for layer in model.modules() if isinstance(layer, nn.Linear)]
        self._layers = [(layer.weight.detach().numpy(), layer.bias.detach().numpy()) for layer in layers]
        self._ends = list(accumulate(weight.size + bias.size for weight, bias in self._layers))
        self._first_order = np.flatnonzero(model.wide.selector.numpy())
        self._moments = model.standardize.moments.numpy()
        self._batches = model.standardize.batches.numpy().reshape(1)
        self._sparse_weight = self._layers[0][0][:, self._moments.shape[1] :]

    @classmethod
    def of(cls, model: nn.Module, config: Config) -> "Shortcut | None":
        """None where autograd is needed, or would be faster: NumPy is kept to one thread."""
        if (
            type(model) is WideDeep
            and model.head.weight.is_cpu
            and torch.get_num_threads() == 1
            and config.train.precision == "fp32"
            and not config.model.args.get("dropout")
            and not any(feature.sequence for feature in config.data.sparse)
        ):
            return cls(model)
        return None

    def forward(self, raw: np.ndarray, embeddings: np.ndarray) -> Forward:
        """Changes nothing in the model."""
        values, logits, observed = kernels.enter(
            raw, embeddings, self._first_order, self._moments, *_STANDARDIZE
        )
        inputs = [values]
        for weight, bias in self._layers[:-1]:
            inputs.append(inputs[-1] @ weight.T)
            kernels.activate(inputs[-1], bias)
        kernels.add_head(logits, inputs[-1], *self._layers[-1])
        return Forward(logits, inputs, observed)

    def backward(self, inputs: list[np.ndarray], slopes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The gradients of the flat weights and of the embeddings, from those of the logits."""
        flat, head = np.empty(self._ends[-1], np.float32), len(self._layers) - 1
        gradient = kernels.back_through_head(
            slopes, inputs[head], self._layers[head][0], *self._parts(flat, head)
        )
        for index in reversed(range(head)):
            of_weight, of_bias = self._parts(flat, index)
            kernels.back_through_activation(gradient, inputs[index + 1], of_bias)
            np.matmul(gradient.T, inputs[index], out=of_weight)
            gradient = gradient @ (self._layers[index][0] if index else self._sparse_weight)
        kernels.back_through_first_order(gradient, slopes, self._first_order)
        return flat, gradient

    def observe(self, forward: Forward) -> bool:
        """Moves the model's moments by those of the batch, unless they are not finite."""
        return kernels.observe(self._moments, self._batches, forward.observed, Standardize.MEMORY)

    def _parts(self, flat: np.ndarray, index: int) -> tuple[np.ndarray, np.ndarray]:
        """Where a layer's weight and bias lie in a flat vector."""
        (weight, bias), end = self._layers[index], self._ends[index]
        middle = end - bias.size
        return flat[middle - weight.size : middle].reshape(weight.shape), flat[middle:end]
