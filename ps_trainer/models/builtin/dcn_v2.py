"""DCN-V2 in its parallel form: layers of explicit feature crosses beside a net."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from ps_trainer.models.contract import Batch, Schema
from ps_trainer.models.layers import FirstOrder, Standardize, StatsTerms, Tower
from ps_trainer.models.linear import Linear


class DCNv2(nn.Module):
    replayable = True

    def __init__(
        self, schema: Schema, cross_layers: int = 2, hidden: Sequence[int] = (64,), dropout: float = 0.0
    ) -> None:
        super().__init__()
        size = schema.dense_size + schema.pooled_width
        self.standardize = Standardize(schema.dense_size)
        self.wide = FirstOrder(schema)
        self.cross = nn.ModuleList(Linear(size, size) for _ in range(cross_layers))
        self.deep = Tower(schema.dense_size, schema.pooled_width, hidden, dropout)
        self.head = nn.Linear(size + hidden[-1], 1)
        self.stats = StatsTerms(schema, hidden[0])

    def forward(self, batch: Batch) -> Tensor:
        dense = self.standardize(batch.dense)
        crossed = features = torch.cat([dense, batch.pooled], dim=1)
        for layer in self.cross:
            crossed = crossed + features * layer(crossed)
        recent, shift = self.stats(batch)
        deep = self.deep(dense, batch.pooled, shift)
        return self.wide(batch) + self.head(torch.cat([crossed, deep], dim=1)) + recent
