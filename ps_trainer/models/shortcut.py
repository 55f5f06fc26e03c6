"""The forward and backward pass of `wide_deep` in NumPy, for a worker with one CPU thread.

With a small net, torch's dispatch and autograd cost as much as the matrix products. The module
stays the definition of the model: this works on its tensors, and is tested to give what autograd does.
"""

from itertools import accumulate

import numpy as np
import torch
from torch import nn

from ps_trainer.config import Config
from ps_trainer.models.builtin.wide_deep import WideDeep
from ps_trainer.models.layers import Standardize


class Shortcut:
    def __init__(self, model: WideDeep) -> None:
        """The model's parameters must be in their final place, since these are views of them."""
        layers = [layer for layer in model.modules() if isinstance(layer, nn.Linear)]
        self._layers = [(layer.weight.detach().numpy(), layer.bias.detach().numpy()) for layer in layers]
        self._ends = list(accumulate(weight.size + bias.size for weight, bias in self._layers))
        self._selector = model.wide.selector.numpy()
        self._moments = model.standardize.moments.numpy()
        self._batches = model.standardize.batches.numpy()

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

    def forward(self, raw: np.ndarray, embeddings: np.ndarray) -> tuple[np.ndarray, list[np.ndarray]]:
        """The logits, and what `backward` needs: the dense values, the embeddings, each hidden layer."""
        dense = self._standardize(raw)
        weight, bias = self._layers[0]
        values = embeddings @ weight[:, dense.shape[1] :].T
        values += dense @ weight[:, : dense.shape[1]].T
        values += bias
        inputs = [dense, embeddings]
        for weight, bias in self._layers[1:]:
            inputs.append(np.maximum(values, np.zeros_like(values[0]), out=values))  # a scalar 0 is slower
            values = values @ weight.T
            values += bias
        values[:, 0] += embeddings @ self._selector
        return values, inputs

    def backward(self, inputs: list[np.ndarray], slopes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The gradients of the flat weights and of the embeddings, from those of the logits."""
        dense, embeddings, *hidden = inputs
        flat = np.empty(self._ends[-1], np.float32)
        ones = np.ones(len(slopes), np.float32)
        gradient = slopes
        for index in range(len(hidden), 0, -1):
            of_weight, of_bias = self._parts(flat, index)
            np.matmul(gradient.T, hidden[index - 1], out=of_weight)
            np.matmul(ones, gradient, out=of_bias)
            gradient = np.dot(gradient, self._layers[index][0])
            gradient *= hidden[index - 1] > 0

        of_weight, of_bias = self._parts(flat, 0)
        np.matmul(gradient.T, dense, out=of_weight[:, : dense.shape[1]])
        np.matmul(gradient.T, embeddings, out=of_weight[:, dense.shape[1] :])
        np.matmul(ones, gradient, out=of_bias)
        # The first-order term rides along as one more unit, which saves a pass over the result.
        weight = np.concatenate([self._layers[0][0][:, dense.shape[1] :], self._selector[None]])
        return flat, np.concatenate([gradient, slopes], axis=1) @ weight

    def _parts(self, flat: np.ndarray, index: int) -> tuple[np.ndarray, np.ndarray]:
        """Where a layer's weight and bias lie in a flat vector."""
        (weight, bias), end = self._layers[index], self._ends[index]
        middle = end - bias.size
        return flat[middle - weight.size : middle].reshape(weight.shape), flat[middle:end]

    def _standardize(self, raw: np.ndarray) -> np.ndarray:
        """`Standardize` in training mode. It works on columns, since NumPy's inner loops should be long."""
        columns = raw.T.astype(np.float64, order="C")
        values = np.copysign(np.log1p(np.abs(columns)), columns, out=columns)
        mean, square = self._moments[:, :, None]
        variance = np.maximum(square - Standardize.SHRINK * mean * mean, Standardize.LEAST_VARIANCE)
        scaled = ((values - mean) * variance**-0.5).astype(np.float32)
        scaled.clip(-Standardize.LIMIT, Standardize.LIMIT, out=scaled)

        self._batches[()] = batches = min(self._batches.item() + 1, Standardize.MEMORY)
        observed = np.array([values.sum(1), np.vecdot(values, values)])
        self._moments *= 1 - 1 / batches
        self._moments += observed / (len(raw) * batches)
        return scaled.T
