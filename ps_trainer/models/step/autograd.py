"""A forward and a backward pass through torch's autograd, which works for any model and batch."""

from contextlib import nullcontext
from dataclasses import dataclass
from itertools import compress
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from ps_trainer.errors import UserError
from ps_trainer.models.contract import Batch, Schema, Towers
from ps_trainer.models.loss.labels import not_by_row

_HALF_TYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


class Inputs(NamedTuple):
    dense: Tensor
    embeddings: Tensor
    lengths: Tensor
    stats: Tensor
    labels: Tensor  # for a model's own loss


class Outputs(NamedTuple):
    logits: Tensor  # float32 [rows, labels]
    # Where the backward pass starts: the logits, or both towers' vectors side by side, or what a model's own
    # loss gives, which is [rows, any] or their mean.
    root: Tensor


class Derivatives(NamedTuple):
    dense: Tensor  # by all parameters, one after another; zeros where not used
    used: np.ndarray  # bool by parameter: whether it is trainable and took part
    embeddings: Tensor


@dataclass
class Autograd:
    model: nn.Module
    parameters: list[nn.Parameter]
    schema: Schema
    precision: str
    trainable: tuple[bool, ...]
    phase: str

    def forward(self, inputs: Inputs) -> Outputs:
        self._embeddings = inputs.embeddings.detach().requires_grad_()
        # The dense values are copied, since a model may change them in place and the caller reuses them.
        batch = Batch(
            self.schema, inputs.dense.clone(), self._embeddings, inputs.lengths, inputs.stats, self.phase
        )
        half, rows = _HALF_TYPES.get(self.precision), len(inputs.dense)
        with torch.autocast(inputs.dense.device.type, half) if half else nullcontext():
            output = self.model.vectors(batch) if isinstance(self.model, Towers) else self.model(batch)
        if isinstance(self.model, Towers):
            self._root = output.float()
            logits = torch.mul(*self._root.detach().chunk(2, dim=1)).sum(1, keepdim=True)
        else:
            self._root = logits = to_logits(output, rows, self.schema)
            if callable(own_loss := getattr(self.model, "loss", None)):
                self._root = _row_losses(own_loss(output.float(), inputs.labels.view(output.shape)), rows)
        return Outputs(logits.detach(), self._root.detach())

    def backward(self, slopes: Tensor) -> Derivatives:
        """The derivatives of the sum of `root * slopes`, for the last `forward`."""
        leaves = [self._embeddings, *compress(self.parameters, self.trainable)]
        found: tuple[Tensor | None, ...] = (None,) * len(leaves)
        if self._root.requires_grad:
            # The backward pass starts from a scalar: passing `grad_outputs` makes torch import sympy.
            found = torch.autograd.grad((self._root * slopes).sum(), leaves, allow_unused=True)
        of_trainable = iter(found[1:])
        gradients = [next(of_trainable) if trainable else None for trainable in self.trainable]
        flat = [
            slopes.new_zeros(parameter.numel()) if gradient is None else gradient.to_dense().ravel()
            for parameter, gradient in zip(self.parameters, gradients, strict=True)
        ]
        return Derivatives(
            torch.cat(flat) if flat else slopes.new_zeros(0),
            np.array([each is not None for each in gradients], bool),
            torch.zeros_like(self._embeddings) if found[0] is None else found[0].contiguous(),
        )


def to_logits(output: object, rows: int, schema: Schema) -> Tensor:
    """What a model returned, as float32 [rows, labels]."""
    shape = (rows, len(schema.labels))
    if isinstance(output, Tensor):
        if output.shape == shape:
            return output.float()
        if shape[1] == 1 and (output.shape == (rows,) or (rows == 1 and output.ndim == 0)):  # squeezed
            return output.float().reshape(shape)
    returned = f"shape {list(output.shape)}" if isinstance(output, Tensor) else f"a {type(output).__name__}"
    raise UserError(
        f"model.name: forward returned {returned} for {rows} rows. It must return a tensor of shape "
        f"{list(shape)}: for each row, one logit for each of data.label ({', '.join(schema.labels)})"
    )


def _row_losses(losses: object, rows: int) -> Tensor:
    if not isinstance(losses, Tensor) or losses.shape[:1] not in ((), (rows,)):
        raise not_by_row()
    return losses.reshape(rows, -1) if losses.ndim else losses
