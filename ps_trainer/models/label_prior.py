"""Starts a new model's scores at each label's rate, which its own bias would take many steps to reach."""

import numpy as np
import torch
from torch import Tensor, nn

from ps_trainer.models.scores import sigmoid

NAME = "label_prior"  # of the submodule

_ENOUGH = 100  # rows of each class, after which a label's offset stays as it is


class LabelPrior(nn.Module):
    """An offset on each logit. It is fitted to the first batches of training, and the net learns the rest."""

    offset: Tensor
    counts: Tensor  # by label: the rows of each class so far, and then their weights
    is_open: Tensor  # by label: whether the offset is still being fitted

    def __init__(self, is_open: list[bool]) -> None:
        super().__init__()
        self.register_buffer("offset", torch.zeros(len(is_open)))
        self.register_buffer("counts", torch.zeros(4, len(is_open), dtype=torch.float64))
        self.register_buffer("is_open", torch.tensor(is_open))

    def fit(self, logits: np.ndarray, labels: np.ndarray, weights: np.ndarray | None) -> None:
        """Moves the offsets, so that these logits would score the rate of all rows so far, on average."""
        weights = np.ones((len(labels), 1)) if weights is None else weights[:, None]
        is_known = ~np.isnan(labels) & np.isfinite(logits)
        positive, negative = np.where(is_known, labels, 0), np.where(is_known, 1 - labels, 0)
        sums = [each.sum(0) for each in (positive, negative, positive * weights, negative * weights)]
        is_open = self.is_open.numpy(force=True)
        counts = self.counts.numpy(force=True) + np.where(is_open, sums, 0)
        weights, logits = is_known * weights, np.where(is_known, logits, 0)
        row = counts[2:].sum(0) / counts[:2].sum(0)  # the weight of an average row
        rate = (counts[2] + row / 2) / (counts[2:].sum(0) + row)
        low, high = np.full(len(rate), -30.0), np.full(len(rate), 30.0)
        for _ in range(20):  # a bisection, since Newton's method diverges from far-off logits
            shift = (low + high) / 2
            is_low = (weights * sigmoid(logits + shift)).sum(0) < rate * weights.sum(0)
            low, high = np.where(is_low, shift, low), np.where(is_low, high, shift)
        self.offset += torch.tensor(np.where(is_open & (weights.sum(0) > 0), shift, 0)).to(self.offset)
        self.counts.copy_(torch.tensor(counts))
        self.is_open.copy_(torch.tensor(is_open & (counts[:2].min(0) < _ENOUGH)))


def attach(model: nn.Module, is_open: list[bool]) -> None:
    model.add_module(NAME, LabelPrior(is_open))
    model.register_forward_hook(_with_offset)


def _with_offset(model: nn.Module, _: object, output: object) -> object:
    """An output of the wrong type or shape is left for the caller to refuse."""
    offset = model.get_submodule(NAME).get_buffer("offset")
    if isinstance(output, Tensor) and (len(offset) == 1 or output.shape[-1:] == offset.shape):
        return output.float() + (offset if output.ndim else offset[0])
    return output
