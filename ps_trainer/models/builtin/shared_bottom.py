"""Several labels, such as click and purchase: one net that all share, and a small one for each."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from ps_trainer.models.contract import Batch, Schema
from ps_trainer.models.layers import Standardize, StatsTerms, Tower, perceptron


class SharedBottom(nn.Module):
    replayable = True

    def __init__(
        self, schema: Schema, hidden: Sequence[int] = (64,), head: Sequence[int] = (32,), dropout: float = 0.0
    ) -> None:
        super().__init__()
        self.standardize = Standardize(schema.dense_size)
        self.bottom = Tower(schema.dense_size, schema.pooled_width, hidden, dropout)
        sizes = [hidden[-1], *head]
        self.heads = nn.ModuleList(
            nn.Sequential(*perceptron(sizes, dropout), nn.Linear(sizes[-1], 1)) for _ in schema.labels
        )
        self.stats = StatsTerms(schema, hidden[0])

    def forward(self, batch: Batch) -> Tensor:
        recent, shift = self.stats(batch)
        shared = self.bottom(self.standardize(batch.dense), batch.pooled, shift)
        return torch.cat([head(shared) for head in self.heads], dim=1) + recent
