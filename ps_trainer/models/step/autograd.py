"""A forward and a backward pass through torch's autograd, which works for any model and batch."""

from contextlib import nullcontext
from dataclasses import dataclass
from itertools import compress
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from ps_trainer.models import precision
from ps_trainer.models.contract import Batch
from ps_trainer.models.objectives.base import Objective, Outputs

_HALF_TYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


class Inputs(NamedTuple):
    dense: Tensor
    embeddings: Tensor
    lengths: Tensor
    stats: Tensor
    targets: Tensor


class BackwardResult(NamedTuple):
    dense: Tensor  # the gradients of all parameters, one after another; zeros where not used
    used: np.ndarray  # bool by parameter: whether it is trainable and took part
    embeddings: Tensor


@dataclass
class Autograd:
    model: nn.Module
    parameters: list[nn.Parameter]
    objective: Objective
    precision: str
    trainable: tuple[bool, ...]
    phase: str

    def forward(self, inputs: Inputs) -> Outputs:
        self._embeddings = inputs.embeddings.detach().requires_grad_()
        # The dense values are copied, since a model may change them in place and the caller reuses them.
        dense, schema = inputs.dense.clone(), self.objective.schema
        batch = Batch(schema, dense, self._embeddings, inputs.lengths, inputs.stats, self.phase)
        getattr(self.model, precision.NAME).is_on = self.precision == "auto"
        half = _HALF_TYPES.get(self.precision)
        with torch.autocast(dense.device.type, half) if half else nullcontext():
            output = self.objective.run(self.model, batch)
        logits, self._root = self.objective.outputs(self.model, output, inputs.targets)
        return Outputs(logits.detach(), self._root.detach())

    def backward(self, root_gradient: Tensor) -> BackwardResult:
        """Backpropagates from the root of the last `forward`."""
        leaves = [self._embeddings, *compress(self.parameters, self.trainable)]
        found: tuple[Tensor | None, ...] = (None,) * len(leaves)
        if self._root.requires_grad:
            # The backward pass starts from a scalar: passing `grad_outputs` makes torch import sympy.
            found = torch.autograd.grad((self._root * root_gradient).sum(), leaves, allow_unused=True)
        of_trainable = iter(found[1:])
        gradients = [next(of_trainable) if trainable else None for trainable in self.trainable]
        flat = [
            root_gradient.new_zeros(parameter.numel()) if gradient is None else gradient.to_dense().ravel()
            for parameter, gradient in zip(self.parameters, gradients, strict=True)
        ]
        return BackwardResult(
            torch.cat(flat) if flat else root_gradient.new_zeros(0),
            np.array([each is not None for each in gradients], bool),
            torch.zeros_like(self._embeddings) if found[0] is None else found[0].contiguous(),
        )
