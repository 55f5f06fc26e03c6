"""The layers that the built-in models share."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from ps_trainer.models.contract import Batch, Schema
from ps_trainer.models.linear import Linear


class Standardize(nn.Module):
    """Brings raw numbers of any scale to about mean 0 and deviation 1.

    A batch is scaled by the moments of earlier batches, and then updates them linearly. So the row-weighted
    mean of several workers' buffers equals what one worker would get from the joined batches.
    """

    MEMORY = 1000  # batches that the moments average over
    LIMIT = 5.0  # standard deviations
    SHRINK = 1 - 1e-13  # keeps a constant column's variance above its rounding error
    LEAST_VARIANCE = 1e-80

    moments: Tensor
    batches: Tensor

    def __init__(self, size: int) -> None:
        super().__init__()
        # The mean and the mean square. In float32 their difference would lose a small variance.
        self.register_buffer("moments", torch.tensor([[0.0] * size, [1.0] * size], dtype=torch.float64))
        self.register_buffer("batches", torch.zeros((), dtype=torch.float64))

    def forward(self, raw: Tensor) -> Tensor:
        raw = raw.double()
        values = raw.abs().log1p().copysign(raw)  # shortens heavy tails, and barely changes small values
        mean, square = self.moments.unbind()
        variance = torch.addcmul(square, mean, mean, value=-self.SHRINK).clamp(min=self.LEAST_VARIANCE)
        scaled = ((values - mean) * variance.rsqrt()).float().clamp(-self.LIMIT, self.LIMIT)
        if self.training:
            moments = torch.stack([values, values * values]).mean(1).detach()
            self.batches.add_(1).clamp_(max=self.MEMORY)
            self.moments.lerp_(moments, self.batches.reciprocal())
        return scaled


class FirstOrder(nn.Module):
    """The sum of the first component of every feature's embedding, as [rows, 1].

    Frozen pretrained vectors are left out: their first component is no weight, and cannot become one.
    """

    def __init__(self, schema: Schema) -> None:
        super().__init__()
        self.firsts = _ColumnSum(
            [
                column == 0 and (dim == 1 or name not in schema.frozen)
                for name, dim in schema.sparse_dims.items()
                for column in range(dim)
            ]
        )

    def forward(self, batch: Batch) -> Tensor:
        return self.firsts(batch.pooled)


class _ColumnSum(nn.Module):
    """The choice of columns is saved with the weights, so freezing a table later changes no score."""

    chosen: Tensor

    def __init__(self, chosen: list[bool]) -> None:
        super().__init__()
        self.register_buffer("chosen", torch.tensor(chosen, dtype=torch.float32))

    def forward(self, input: Tensor) -> Tensor:
        return (input @ self.chosen).unsqueeze(1)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *others: Any) -> None:
        """Weights that do not hold the choice leave it as the schema made it."""
        super()._load_from_state_dict({f"{prefix}chosen": self.chosen} | state_dict, prefix, *others)


class SecondOrder(nn.Module):
    """The sum of the dot products of all pairs of embeddings, less their first components, as [rows, 1]."""

    def forward(self, batch: Batch) -> Tensor:
        fields = batch.fields
        # An embedding's gradient is the sum of the other embeddings. Detaching that sum saves autograd work.
        others = fields.detach().sum(1, keepdim=True) - fields.detach()
        others[:, :, 0] = 0
        twice = (fields * others).flatten(1).sum(1, keepdim=True)
        return twice - twice.detach() / 2


class Tower(nn.Module):
    """Layers with ReLU over the dense values and all embeddings; gives [rows, hidden[-1]]."""

    def __init__(self, dense_size: int, sparse_size: int, hidden: Sequence[int], dropout: float = 0) -> None:
        super().__init__()
        if not isinstance(hidden, list | tuple) or not hidden or min(hidden) < 1:
            raise ValueError("hidden must be a list of layer sizes, such as [64]")
        first, *rest = perceptron([dense_size + sparse_size, *hidden], dropout)
        self.first, self.rest = first, nn.Sequential(*rest)

    def forward(self, dense: Tensor, sparse: Tensor, shift: Tensor | None = None) -> Tensor:
        """`shift` is added to the first layer's output, before its ReLU."""
        first = self.first(torch.cat([dense, sparse], dim=1))
        return self.rest(first if shift is None else first + shift)


class Gate(nn.Module):
    """Mixes the outputs of some experts, with weights that it computes from its input."""

    def __init__(self, size: int, experts: int) -> None:
        super().__init__()
        if experts < 1:
            raise ValueError("each label needs at least one expert")
        self.shares = Linear(size, experts)

    def forward(self, input: Tensor, outputs: list[Tensor]) -> Tensor:
        return (self.shares(input).softmax(1).unsqueeze(2) * torch.stack(outputs, dim=1)).sum(1)


class StatsTerms(nn.Module):
    """Two linear functions of `batch.stats`: a term for the logits, and a `shift` for a `Tower`.

    `hidden` is the size of the tower's first layer. The weights start at zero and are separate from the
    tower's, so turning stats on changes no score at first. Build this layer last, so that the other layers
    get the same initial weights with and without stats.
    """

    FULL_SCALE_FEATURES = 10  # with more features the terms are scaled down, or their steps would overshoot

    scale: Tensor

    def __init__(self, schema: Schema, hidden: int = 0) -> None:
        super().__init__()
        self.sizes = [len(schema.labels), hidden]
        if schema.stats_size:
            self.linear = Linear(schema.stats_size, sum(self.sizes), bias=False)
            nn.init.zeros_(self.linear.weight)
            scale = min(1, self.FULL_SCALE_FEATURES / len(schema.sparse_dims)) ** 0.5
            self.register_buffer("scale", torch.tensor(scale))

    def forward(self, batch: Batch) -> tuple[Tensor | float, Tensor | None]:
        if not batch.schema.stats_size:
            return 0.0, None
        logits, shift = (self.linear(batch.stats) * self.scale).split(self.sizes, dim=1)
        return logits, shift


def zero_linear(size: int) -> nn.Linear:
    """A linear term with one output that starts at zero, since random weights would only be unlearned."""
    layer = Linear(size, 1)
    for parameter in layer.parameters():
        nn.init.zeros_(parameter)
    return layer


def perceptron(sizes: Sequence[int], dropout: float = 0) -> nn.Sequential:
    """A linear layer and a ReLU from each size to the next."""
    layers: list[nn.Module] = []
    for before, after in pairwise(sizes):
        # The dropout is there at a rate of 0 too, so that the rate does not change the parameters' names.
        layers += [Linear(before, after), nn.ReLU(inplace=True), nn.Dropout(dropout)]
    return nn.Sequential(*layers)
