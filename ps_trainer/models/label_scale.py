"""Lets a regression learn labels of any scale: the net is trained on standardised labels."""

import numpy as np
import torch
from torch import Tensor, nn

NAME = "label_scale"  # of the submodule


class LabelScale(nn.Module):
    """The labels' running moments. Their update is linear, so several workers' values can be averaged."""

    MEMORY = 1000  # batches that the moments average over
    SHRINK = 1 - 1e-13  # keeps a constant label's variance above its rounding error
    LEAST_VARIANCE = 1e-60

    moments: Tensor
    batches: Tensor
    is_scaled: Tensor

    def __init__(self, is_scaled: list[bool]) -> None:
        """A label that is not scaled keeps the mean 0 and the deviation 1, which leave it as it is."""
        super().__init__()
        labels = len(is_scaled)
        self.register_buffer("is_scaled", torch.tensor(is_scaled))
        self.register_buffer("moments", torch.tensor([[0.0] * labels, [1.0] * labels], dtype=torch.float64))
        self.register_buffer("batches", torch.zeros((), dtype=torch.float64))

    def forward(self, output: Tensor) -> Tensor:
        """Converts the net's output to the labels' own units."""
        mean, deviation = self.mean_and_deviation()
        return (mean + deviation * output).float()

    def standardize(self, labels: Tensor) -> np.ndarray:
        """Updates the moments before using them, so that even the first batch is standardised."""
        values = labels.double()
        self.batches.add_(1).clamp_(max=self.MEMORY)
        own = torch.stack([values, values * values]).nanmean(1)  # NaN if no row's label is known
        self.moments.lerp_(own.where(self.is_scaled & ~own.isnan(), self.moments), self.batches.reciprocal())
        mean, deviation = self.mean_and_deviation()
        return ((values - mean) / deviation).float().numpy(force=True)

    def mean_and_deviation(self) -> tuple[Tensor, Tensor]:
        mean, square = self.moments.unbind()
        variance = torch.addcmul(square, mean, mean, value=-self.SHRINK)
        return mean.where(self.is_scaled, 0), variance.clamp(min=self.LEAST_VARIANCE).sqrt().where(
            self.is_scaled, 1
        )


def attach(model: nn.Module, is_scaled: list[bool]) -> None:
    """Adds a `LabelScale` to the model, which then gives scores in the labels' units outside of training."""
    model.add_module(NAME, LabelScale(is_scaled))
    model.register_forward_hook(_in_label_units)


def _in_label_units(model: nn.Module, _: object, output: Tensor) -> Tensor:
    return output if model.training else model.get_submodule(NAME)(output)
